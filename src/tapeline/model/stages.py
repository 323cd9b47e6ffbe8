"""Parts a process's whole run into stages."""

from collections.abc import Iterable

import numpy as np

from tapeline.events import Column
from tapeline.events.nesting import ALWAYS, EVER, NO_INTERVALS, Intervals, at, passed
from tapeline.model.all_steps import AllSteps
from tapeline.model.steps import BY_MODEL_CALLS
from tapeline.model.units import Asides, Loop, Stage, Steps


class Stages:
    """Each moment is of one stage: the first that claims it, or else OTHER."""

    def __init__(self, claims: Iterable[tuple[Stage, Intervals]]) -> None:
        taken, self._times = NO_INTERVALS, dict[Stage, Intervals]()
        for stage, times in claims:
            times = Intervals.merged(*times.without(taken))
            self._times[stage] = times.union(self._times.get(stage, NO_INTERVALS))
            taken = taken.union(times)
        self._times[Stage.OTHER] = ALWAYS.without(taken)
        starts = np.concatenate([times.start for times in self._times.values()])
        stages = np.repeat(list(self._times), [len(times.start) for times in self._times.values()])
        order = np.argsort(starts, kind="stable")
        self.edges, self._stage = starts[order], stages[order].astype(np.uint8)

    def times(self, stage: Stage) -> Intervals:
        return self._times.get(stage, NO_INTERVALS)

    def at(self, times: Column) -> Column:
        return at(self._stage, passed(self.edges, times) - 1)


def stages_of(
    loops: list[Loop],
    asides: Asides,
    saving: Intervals,
    begun_ns: int | None,
    timed: list[tuple[Steps, AllSteps]],
) -> Stages:
    """`begun_ns` is when set-up ended, if the recording has the program's start.

    `timed` has the loops with steps that were only timed.
    """
    claims = [(Stage.CHECKPOINT, saving)] if not loops else []
    first_call = _first_call(loops) if begun_ns is not None else NO_INTERVALS
    for stage in map(Stage, np.unique(asides.stage).tolist()):
        mine = asides.take(asides.stage == stage)
        claims.append((stage, Intervals.merged(mine.start_ns, mine.end_ns)))
    if begun_ns is not None:
        claims += [(Stage.STARTUP, Intervals.of(-EVER, begun_ns)), (Stage.FIRST_CALL, first_call)]
    for loop in loops:
        stage_of_step = np.array([sort.stage for sort in loop.sorts])[loop.sort]
        for stage in map(Stage, np.unique(stage_of_step).tolist()):
            claims.append((stage, Intervals.merged(*loop.steps.take(stage_of_step == stage))))
    for one, steps in timed:
        # Which model a step is of may be unknown, while what all of them are for is not.
        stages = [sort.stage for sort in one.sorts] if isinstance(one, Loop) else []
        usual = Stage.INFERENCE if one.found_by == BY_MODEL_CALLS else Stage.TRAIN
        stage_of_step = np.array([*stages, stages[0] if stages else usual])[steps.sort]
        for stage in map(Stage, np.unique(stage_of_step).tolist()):
            claims.append((stage, Intervals.merged(*steps.times.take(stage_of_step == stage))))
    for loop in loops:
        claims.append((Stage.BETWEEN, Intervals(loop.steps.start[:1], loop.steps.end[-1:])))
    return Stages(claims)


def _first_call(loops: list[Loop]) -> Intervals:
    """The steps of warm-up that the earliest loop begins with. A model's only call is one too."""
    if not loops:
        return NO_INTERVALS
    loop = min(loops, key=lambda one: one.steps.start[0])
    is_first = np.logical_and.accumulate(loop.is_warm_up & (loop.sort == loop.sort[0]))
    is_first[0] |= loop.found_by == BY_MODEL_CALLS
    return Intervals.merged(*loop.steps.take(is_first))
