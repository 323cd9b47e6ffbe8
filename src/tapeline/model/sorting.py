"""Sorts a loop's steps by model and by purpose, and says which are warm-up and what each held."""

from dataclasses import replace

import numpy as np

from tapeline.events import NONE, Column, Events, Points, nesting
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.events.sums import Sums, groups_of
from tapeline.events.traits import PROFILER_STEP_NAME
from tapeline.model.asides import Sorted, named_stage
from tapeline.model.calls import ModelCalls
from tapeline.model.eras import eras_of
from tapeline.model.glossary import Glossary
from tapeline.model.landmarks import Landmark, Landmarks
from tapeline.model.steps import BY_MODEL_CALLS, DECLARED
from tapeline.model.units import Loop, Sort, Stage, Steps

_LEAST_STEPS = 3  # of one model; a program may make a new one for each step
SLOW_AT_FIRST = 1.5  # times the median


class StepSorter:
    """`calls` are those that are part of the steps, on whichever thread made each step's."""

    def __init__(
        self,
        events: Events,
        glossary: Glossary,
        landmarks: Landmarks,
        loop: Steps,
        calls: ModelCalls,
    ) -> None:
        self._events, self._glossary, self._landmarks = events, glossary, landmarks
        step = loop.steps.index_of(calls.start_ns)
        self._loop, self._calls, self._step = loop, calls.take(step != NONE), step[step != NONE]

    def loop(self, beside: Sorted, declared: Points) -> Loop:
        calls, count = self._calls, len(self._loop.numbers)
        asides = Intervals(beside.asides.start_ns, beside.asides.end_ns)
        era = self._eras()
        steps = self._trimmed(era, asides)
        own_ns = steps.end - steps.start - asides.within(steps)
        compiles = self._landmarks.marks(Landmark.COMPILATION).intervals.without(asides)
        has_compiled = compiles.within(steps) > 0
        items = declared_items(steps, declared)

        sort = np.unique(era << 8 | beside.stage_of_step, return_inverse=True)[1]
        calls_of, sorts = nesting.rows_by(sort[self._step]), []
        is_warm_up = np.zeros(count, bool)
        for index, rows in nesting.rows_by(sort).items():
            mine, step = calls.take(calls_of[index]), self._step[calls_of[index]]
            stage = Stage(beside.stage_of_step[rows[0]]) or self._stage(steps.take(rows), mine)
            is_counted = _has_items(mine, step) & ~items[rows].any()
            np.add.at(items, step[is_counted], mine.items[is_counted])
            counts = int(mine.module[is_counted][0]) if is_counted.any() else 0
            sorts.append(Sort(stage, _leading_module(mine), counts))
            is_warm_up[rows] = _warm_up(own_ns[rows], has_compiled[rows], self._cold_steps(rows))
        found = vars(replace(self._loop, steps=steps))
        return Loop(
            **found,
            sorts=sorts,
            sort=sort,
            is_warm_up=is_warm_up,
            items=items,
            is_counted=~is_warm_up,
        )

    def _cold_steps(self, rows: Column) -> range:
        """From how many of these steps are surely cold, to how many may be."""
        process = self._events.processes[self._loop.process]
        # What a ring has kept begins when the program and the recorder have long been warm.
        if process.is_attached or (process.has_dropped_start and not rows[0]):
            return range(0)
        if rows[0] > 0 or self._loop.numbers[0] == 0:
            # After steps that were only timed, or not recorded, the program is warm.
            missed = self._loop.numbers[rows] - rows
            return range(1, np.count_nonzero(missed == missed[0]))
        return range(1)  # the program is warm, but the recorder may be reading its files anew

    def _eras(self) -> Column:
        """They go by the models that are the busiest in most of their steps, and that learn."""
        is_chosen = self._calls.is_trained | ~self._calls.is_trained.any()
        calls, step = self._calls.take(is_chosen), self._step[is_chosen]
        sums = Sums({"step": step, "model": calls.model}, ns=calls.end_ns - calls.start_ns)
        order = np.lexsort((sums["ns"], sums["step"]))
        is_busiest = np.diff(sums["step"][order], append=EVER) > 0
        times_busiest = np.bincount(sums["model"][order], is_busiest)
        leads = (2 * times_busiest > np.bincount(sums["model"]))[sums["model"]]
        era = eras_of(sums["step"][leads], sums["model"][leads], len(self._loop.numbers))
        is_short = np.bincount(era) < _LEAST_STEPS
        return np.cumsum(~np.append(True, is_short[1:] & is_short[:-1])).take(era)

    def _trimmed(self, era: Column, asides: Intervals) -> Intervals:
        """A model's first step starts with its batch or its call, and not with what came before."""
        steps = self._loop.steps
        if self._loop.found_by in (DECLARED, PROFILER_STEP_NAME) or not len(self._calls):
            return steps
        first = np.flatnonzero(np.diff(era, prepend=NONE))
        call = self._step.searchsorted(first).clip(max=len(self._step) - 1)
        first, call_ns = (
            one[self._step[call] == first] for one in (first, self._calls.start_ns[call])
        )
        since = at(asides.end, asides.end.searchsorted(call_ns, "right") - 1, -EVER)
        is_late = (first > 0) | (since > steps.start[first])
        first, call_ns, since = first[is_late], call_ns[is_late], since[is_late]
        fetches = self._landmarks.times(Landmark.FETCH, self._loop.thread).start
        fetch_ns = at(fetches, fetches.searchsorted(call_ns) - 1, -EVER)
        start = steps.start.copy()
        start[first] = np.where(fetch_ns >= np.maximum(since, start[first]), fetch_ns, call_ns)
        return Intervals(start, steps.end)

    def _stage(self, steps: Intervals, calls: ModelCalls) -> Stage:
        for what in (Landmark.BACKWARD_PASS, Landmark.OPTIMIZER_STEP):
            if (steps.index_of(self._landmarks.marks(what).start_ns) != NONE).any():
                return Stage.TRAIN
        if self._loop.found_by not in (DECLARED, PROFILER_STEP_NAME, BY_MODEL_CALLS):
            return Stage.TRAIN
        site = int(np.bincount(calls.site).argmax()) if len(calls) else 0
        return named_stage(self._events, self._glossary, site, set()) or Stage.INFERENCE


def declared_items(steps: Intervals, declared: Points) -> Column:
    """What `tapeline.step()` was told at the end of each."""
    step = steps.index_of(declared.time_ns - 1)
    told = np.nan_to_num(declared.value[step != NONE]).clip(0, 2**40)
    return np.bincount(step[step != NONE], told, len(steps.start)).round().astype(np.int64)


def _has_items(calls: ModelCalls, step: Column) -> Column:
    """The calls whose batches are the step's: one module's, and those that it learns by."""
    is_chosen = calls.items > 0
    is_chosen &= calls.is_trained | ~calls.is_trained[is_chosen].any()
    if not is_chosen.any():
        return is_chosen
    modules, steps = calls.module[is_chosen], step[is_chosen]
    in_steps = np.bincount(modules[groups_of(modules, steps)[0]])
    usual = modules[in_steps[modules] >= 0.9 * in_steps.max()]
    # One that a step calls more often is a cell or a critic. The first is nearest to the input.
    per_step = np.round(np.bincount(modules)[usual] / in_steps[usual])
    module = usual[per_step.argmin()]
    return np.logical_and(is_chosen, calls.module == module)


def _leading_module(calls: ModelCalls) -> int:
    """Of the model that has over half of the time, and learns if any does."""
    calls = calls.take(calls.is_trained | ~calls.is_trained.any())
    if not len(calls):
        return 0
    ns = np.bincount(calls.model, calls.end_ns - calls.start_ns)
    return int(ns.argmax()) if 2 * ns.max() > ns.sum() else 0


def _warm_up(duration: Column, has_compiled: Column, cold: range) -> Column:
    """The first step, the slow ones straight after it, and any that compiled; never all."""
    is_slow = duration > SLOW_AT_FIRST * np.median(duration)
    is_slow[: cold.start], is_slow[cold.stop :] = True, False
    is_warm_up: Column = np.logical_and.accumulate(is_slow) | has_compiled
    if is_warm_up.all():
        is_warm_up[1 if len(duration) > 1 else 0 :] = False
    return is_warm_up
