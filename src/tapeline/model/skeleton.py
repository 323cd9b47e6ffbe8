"""What the first pass has found of one process, which every window of the second then knows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column, Events, Points, Process
from tapeline.events.kinds import Kind
from tapeline.events.nesting import ALWAYS, Intervals
from tapeline.events.traits import Trait
from tapeline.model.glossary import Glossary
from tapeline.model.job.calls import Log, log_of
from tapeline.model.landmarks import Crowd, Landmark, Landmarks, Marks
from tapeline.model.steps import LoopFinder
from tapeline.model.structure import Structure
from tapeline.model.units import Loop, Stretches, Units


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
    ) -> None:
        """`events` is the whole trace, for its lists. `points` are the process's, by time."""
        self.events, self.glossary, self.process = events, glossary, process
        self.landmarks, self._points = landmarks, points
        self._awaiting: dict[int, Intervals] = {}
        finder = LoopFinder(events, glossary, process, landmarks, self.points, read_until)
        self.loops = finder.loops()
        self.units = Units(self.loops, self._stated(Landmark.UNIT), self._stated(Landmark.TURN))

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
        return self.loops[0] if self.loops else None

    def step_at(self, time_ns: int) -> int | None:
        loop = self.main_loop
        if not loop or (step := loop.steps.index_of(np.array([time_ns]))[0]) == NONE:
            return None
        return int(loop.numbers[step])

    def compilations(self, only_again: bool = False) -> Marks:
        found = self.landmarks.marks(Landmark.COMPILATION)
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
    def optimizer_ranges(self) -> Intervals:
        return self.landmarks.marks(Landmark.OPTIMIZER_RANGE).intervals


def unrecorded(process: Process) -> Intervals:
    return Intervals.merged(*np.array(process.gaps, np.int64).reshape(-1, 2).T)


def recorded(process: Process) -> Intervals:
    """At least one interval, which may have no length."""
    found = Intervals.of(process.start_ns, process.end_ns).without(unrecorded(process))
    return found if len(found.start) else Intervals.of(process.start_ns, process.start_ns)
