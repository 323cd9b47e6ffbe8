"""What the first pass has found of one process, which every window of the second then knows."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from tapeline.events import NONE, Column, Events, Points, Process, Samples, nesting
from tapeline.events.detail import intervals_of, without_timed_gaps
from tapeline.events.kinds import Kind
from tapeline.events.nesting import ALWAYS, EVER, Intervals
from tapeline.events.traits import Trait
from tapeline.model import history
from tapeline.model.all_steps import AllSteps, all_steps_of, flukes_of
from tapeline.model.asides import AsideFinder
from tapeline.model.calls import model_calls
from tapeline.model.glossary import Glossary
from tapeline.model.job.calls import Log, log_of
from tapeline.model.landmarks import Crowd, Landmark, Landmarks, Marks
from tapeline.model.purposes import Purpose
from tapeline.model.sampled import Visits, visits_of
from tapeline.model.saving import with_file_work
from tapeline.model.sorting import StepSorter
from tapeline.model.stages import stages_of
from tapeline.model.steps import DECLARED, LoopFinder
from tapeline.model.structure import Structure
from tapeline.model.timed_asides import SampledAsides
from tapeline.model.units import Asides, Loop, Stage, Steps, Stretches, Units
from tapeline.model.updates import updates_by_hand


class Skeleton:
    """A process's units of work, passes and collectives. It grows with those, not with spans."""

    def __init__(
        self,
        events: Events,
        glossary: Glossary,
        process: Process,
        landmarks: Landmarks,
        points: Points,
        read_until: Callable[[int], Structure],
        samples: Callable[[], Iterable[Samples]],
    ) -> None:
        """`events` is the whole trace, for its lists. `points` are the process's, by time."""
        self.events, self.glossary, self.process = events, glossary, process
        self.landmarks, self._points, self._samples = landmarks, points, samples
        self._awaiting: dict[int, Intervals] = {}
        self._visits: dict[int, dict[Purpose, Visits]] = {}
        self.calls = model_calls(events, glossary, landmarks, self.points(Kind.BATCH))
        found = LoopFinder(events, process, landmarks, self.calls, self.points, read_until).loops()
        dropped = events.history(process.process)
        self._compiled_ns = history.steps_that_compiled(dropped)
        found = history.with_history(
            found,
            dropped,
            events,
            process,
            self.points(Kind.STEP_COUNT),
            np.sort(self.calls.start_ns),
        )
        loops = [self._sorted(one, len(found)) for one in found if len(one.numbers)]
        self._only_timed = [one for one in found if not len(one.numbers)]
        self.loops = sorted((loop for loop, _ in loops), key=lambda loop: -loop.steady.ns)
        self.times = history.unless_selected(process)  # that are selected
        self.has_selection = False
        in_full = Asides.joined([asides for _, asides in loops])
        self._asides = Asides.joined([in_full, *(self._sampled_asides(*one) for one in loops)])
        timed = [(loop, self.all_steps(loop)) for loop in self.all_loops if len(loop.timed)]
        for loop, steps in timed:
            if isinstance(loop, Loop):
                loop.is_counted &= ~flukes_of(steps, loop)
        self.units = self._units(in_full)
        first = self.units.series[0].thread if self.units.series else None
        self.lead = self._busiest_thread() if first is None else first
        saving = self.visits(self.lead)[Purpose.SAVES_CHECKPOINT].likely
        self.stages = stages_of(self.loops, self._asides, saving, self._set_up_until(), timed)
        if not self.loops and self._are_only_timed(ALWAYS):
            self.process = _by_samples(process)

    def _sorted(self, steps: Steps, loops: int) -> tuple[Loop, Asides]:
        known = self.events, self.glossary, self.landmarks, steps
        is_mine = self.calls.thread == steps.thread
        saving = self.visits(steps.thread)[Purpose.SAVES_CHECKPOINT]
        beside = AsideFinder(*known, self.calls.take(is_mine)).sort(self._samples, saving)
        # Where the loop's thread makes no call in a step, another makes it.
        step = steps.steps.index_of(self.calls.start_ns)
        is_regular = ~np.isin(step, step[is_mine]) & (loops == 1)
        is_regular[is_mine] = beside.is_regular
        declared = self.points(Kind.STEP)
        loop = StepSorter(*known, self.calls.take(is_regular)).loop(beside, declared)
        return history.set_apart(loop, self.process), beside.asides

    def _sampled_asides(self, loop: Loop, in_full: Asides) -> Asides:
        if not self.process.timed_gaps:
            return Asides.of()
        times = intervals_of(self.process.timed_gaps).without(in_full.times)
        calls = self.calls.take(self.calls.thread == loop.thread)
        return SampledAsides(self.events, self.glossary, loop, calls, in_full).within(
            times, self._samples
        )

    def _units(self, asides: Asides) -> Units:
        stated = self._stated(Landmark.UNIT), self._stated(Landmark.TURN)
        return Units(self.loops, asides, *stated, self.times)

    def only(self, is_chosen: Callable[[Loop], Column], times: Intervals) -> Self:
        """The same, in which only these steps count: the ordinary ones, if there are any.

        Else those count that a ring has kept for being slow, and else those of warm-up.
        """
        part, chosen = copy.copy(self), [is_chosen(loop) for loop in self.loops]
        oddities = [
            np.where(loop.is_warm_up, 2, history.is_from_history(loop, self.process))
            for loop in self.loops
        ]
        least = min(
            (odd[one].min(initial=2) for one, odd in zip(chosen, oddities, strict=True)), default=0
        )
        part.loops = [
            replace(loop, is_counted=one & (odd == least))
            for one, odd, loop in zip(chosen, oddities, self.loops, strict=True)
        ]
        part.times, part.has_selection = times, True
        if not any(one.any() for one in chosen) and self._are_only_timed(times):
            part.process = _by_samples(self.process)
        part.units = part._units(self.units.asides)
        return part

    def _are_only_timed(self, times: Intervals) -> bool:
        timed_ns = intervals_of(self.process.timed_gaps).both(times).ns
        return bool(self.all_loops) and timed_ns > recorded(self.process).both(times).ns

    def sees_operators(self, thread: int) -> bool:
        return self.process.operator_tids != frozenset() and self.events.sees_operators(thread)

    @property
    def all_loops(self) -> list[Steps]:
        """Also those with no step in full, which `loops` leaves out."""
        return [*self.loops, *self._only_timed]

    def all_steps(self, loop: Steps) -> AllSteps:
        compiling = self.landmarks.marks(Landmark.COMPILATION).intervals
        compiling = compiling.union(
            loop.timed.times.take(np.isin(loop.timed.start_ns, self._compiled_ns))
        )
        dropped = unrecorded(without_timed_gaps(self.process))
        asides = self.all_asides(loop.thread).times
        return all_steps_of(loop, self.points(Kind.STEP), compiling, asides, dropped)

    def all_asides(self, thread: int, stage: Stage | None = None) -> Asides:
        """Also those that only samples show, which are no units."""
        asides = self._asides
        return asides.take((asides.thread == thread) & (stage is None or asides.stage == stage))

    def visits(self, thread: int) -> dict[Purpose, Visits]:
        if thread not in self._visits:
            are = self.glossary.purposes.are
            fetches = are(Purpose.FETCHES_DATA)
            saves = are(Purpose.SAVES_CHECKPOINT) & ~fetches
            keys = {
                Purpose.IMPORTS: are(Purpose.IMPORTS | Purpose.LOADS_WEIGHTS),
                Purpose.FETCHES_DATA: fetches,
                Purpose.SAVES_CHECKPOINT: saves,
            }
            is_sampled = len(self.landmarks.times(Landmark.SAMPLED, thread).start)
            found = visits_of(self._samples() if is_sampled else (), thread, *keys.values())
            self._visits[thread] = visits = dict(zip(keys, found, strict=True))
            if len(visits[Purpose.SAVES_CHECKPOINT]):
                whole = with_file_work(self.events, self._samples, thread, saves, ~fetches)
                visits[Purpose.SAVES_CHECKPOINT] = whole
        return self._visits[thread]

    def _busiest_thread(self) -> int:
        def order(thread: int) -> tuple[int, bool, int]:
            total_ns = self.landmarks.total_ns
            is_main = self.events.is_main(thread)
            return (
                total_ns(Crowd.OUTERMOST_OPERATOR, thread),
                is_main,
                total_ns(Crowd.RUNNING, thread),
            )

        return max(self.lives, key=order, default=NONE)

    @property
    def main_thread(self) -> int:
        return next(filter(self.events.is_main, self.lives), self.lead)

    def _set_up_until(self) -> int | None:
        """The first batch or model call; with neither, the last import before any operator."""
        process = self.process
        if self.events.is_imported or any(since < process.start_ns for since, _ in process.gaps):
            return None
        if self.loops:
            first = min(self.loops, key=lambda loop: loop.steps.start[0])
            if 0 in first.timed.number[:1] and not process.has_dropped_start:
                work_ns = self.landmarks.extents(Crowd.WITH_PHASE, first.thread).first_ns
                return int(work_ns.min(initial=first.timed.end_ns[0]))
            if first.numbers[0] or process.has_dropped_start:
                return None
            start, end = (int(times[0]) for times in first.steps)
            work = np.concatenate(
                [
                    self.landmarks.times(what, first.thread).between(start, end).start
                    for what in (Landmark.FETCH, Landmark.FORWARD_PASS)
                ]
            )
            if first.found_by == DECLARED and len(work):  # such a step 0 begins with the process
                return int(work.min())
            imports = self.visits(self.main_thread)[Purpose.IMPORTS].last_ns
            last_import = imports[imports < end].max(initial=start)
            return int(work.min(initial=max(start, last_import)))
        first_ns = self.landmarks.extents(Crowd.OPERATOR).first_ns.min(initial=EVER)
        visits = self.visits(self.main_thread)[Purpose.IMPORTS]
        ends = visits.end_ns[visits.start_ns < first_ns]
        return int(ends[-1]) if len(ends) else None

    def _stated(self, what: Landmark) -> Stretches:
        marks = self.landmarks.marks(what)
        return Stretches.of(
            unit=marks.link, thread=marks.thread, start_ns=marks.start_ns, end_ns=marks.end_ns
        )

    def points(self, kind: Kind) -> Points:
        """In order of time."""
        return self._points.take(self.events.labels.are(kind)[self._points.label])

    @property
    def main_loop(self) -> Loop | None:
        """For what belongs to the process and not to a thread, such as its memory."""
        return self.units.series[0].loop if self.units.series else None

    def step_at(self, time_ns: int) -> int | None:
        if not (loop := self.main_loop):
            return None
        steps = self.all_steps(loop)
        step = steps.times.index_of(np.array([time_ns]))[0]
        return None if step == NONE or steps.step_count[step] > 1 else int(steps.number[step])

    def compilations(self, only_again: bool = False) -> Marks:
        found = self.landmarks.marks(Landmark.COMPILATION)
        found = found.take(self.times.index_of(found.start_ns) != NONE)
        is_again = self.events.labels.have(Trait.RECOMPILATION)[found.label]
        return found.take(is_again) if only_again else found

    @cached_property
    def log(self) -> Log:
        return log_of(self.events, self.process, self.landmarks.collectives)

    @cached_property
    def leads(self) -> set[int]:
        """The threads that lead a unit of work."""
        return set(np.unique(self.units.thread).tolist())

    @cached_property
    def model_threads(self) -> Column:
        """Those that do a part of training or inference, as autograd's own does."""
        return np.unique(self.landmarks.extents(Crowd.MODEL_WORK).thread)

    @cached_property
    def autograd_threads(self) -> list[int]:
        """The engine has a thread for each device, which does nothing but backward passes."""
        if self.process.process not in self.glossary.processes_with_devices:
            return []
        total_ns = self.landmarks.total_ns
        return [
            thread
            for thread in np.unique(self.landmarks.extents(Crowd.BACKWARD).thread).tolist()
            if not (
                thread in self.leads
                or self.events.is_main(thread)
                or total_ns(Crowd.IN_MODEL, thread)
            )
            and 2 * total_ns(Crowd.BACKWARD, thread) > total_ns(Crowd.OUTERMOST_OPERATOR, thread)
        ]

    def awaiting(self, thread: int) -> Intervals:
        """When it may have been waiting for another thread's work. A batch is not such work."""
        if thread not in self._awaiting:
            times = self.landmarks.times
            is_sampled = len(times(Landmark.SAMPLED, thread).start)
            found = times(Landmark.AWAITING, thread) if is_sampled else ALWAYS
            self._awaiting[thread] = found.without(times(Landmark.FETCH, thread))
        return self._awaiting[thread]

    @cached_property
    def lives(self) -> dict[int, tuple[int, int]]:
        """From each thread's first sign of life to its last."""
        spans, samples = self.landmarks.extents(Crowd.ANY), self.landmarks.marks(Landmark.SAMPLED)
        signs = [
            *zip(*(c.tolist() for c in (spans.thread, spans.first_ns, spans.end_ns)), strict=True)
        ]
        signs += [(one.thread, one.steps.start[0], one.steps.end[-1]) for one in self.loops]
        for thread in np.unique(samples.thread).tolist():
            start, end = self.landmarks.times(Landmark.SAMPLED, thread)
            signs.append((thread, start[0], end[-1]))
        found: dict[int, tuple[int, int]] = {}
        for thread, first, last in signs:
            earliest, latest = found.get(thread, (first, last))
            found[thread] = int(min(first, earliest)), int(max(last, latest))
        return dict(sorted(found.items()))

    @cached_property
    def backward_passes(self) -> Intervals:
        return self.landmarks.marks(Landmark.BACKWARD_PASS).intervals

    @cached_property
    def steps_with_closures(self) -> dict[int, Intervals]:
        """Each thread's optimizer steps in which a pass begins."""
        marks, times = self.landmarks.marks, self.landmarks.times
        steps, found = marks(Landmark.OPTIMIZER_STEP), {}
        steps = steps.take(~np.isin(steps.start_ns, marks(Landmark.OPTIMIZER_IN_BACKWARD).start_ns))
        for thread, rows in nesting.rows_by(steps.thread).items():
            begun = [times(Landmark.BACKWARD_PASS, one).start for one in self.autograd_threads]
            begun += [
                times(one, thread).start for one in (Landmark.FORWARD_PASS, Landmark.BACKWARD_PASS)
            ]
            ranges = steps.take(rows).intervals
            holding = np.setdiff1d(ranges.index_of(np.concatenate(begun)), [NONE])
            found[thread] = ranges.take(holding)
        return found

    @cached_property
    def optimizer_ranges(self) -> Intervals:
        return self.landmarks.marks(Landmark.OPTIMIZER_RANGE).intervals.union(
            self.updates.intervals
        )

    @cached_property
    def updates(self) -> Marks:
        """By hand. They are all on one thread."""
        return updates_by_hand(self.landmarks)


def _by_samples(process: Process) -> Process:
    """For want of a step in full, the account is of the samples, as where there is no engine."""
    return replace(without_timed_gaps(process), event_costs_ns={}, operator_tids=frozenset())


def unrecorded(process: Process) -> Intervals:
    return intervals_of(process.gaps)


def watched(process: Process) -> Intervals:
    """What is recorded in full, and what is only timed."""
    return recorded(without_timed_gaps(process))


def recorded(process: Process) -> Intervals:
    """At least one interval, which may have no length."""
    found = Intervals.of(process.start_ns, process.end_ns).without(unrecorded(process))
    return found if len(found.start) else Intervals.of(process.start_ns, process.start_ns)
