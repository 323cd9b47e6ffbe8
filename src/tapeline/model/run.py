"""A loaded trace as something to ask: it reads each process in two passes, window by window."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from tapeline import progress
from tapeline.events import Column, Events, Samples, nesting
from tapeline.events.nesting import EVER
from tapeline.model.blocks import Blocks
from tapeline.model.excerpts import Excerpt, excerpts
from tapeline.model.glossary import Glossary
from tapeline.model.landmarks import Landmarks, landmarks_in
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Structure
from tapeline.model.units import Loop, Steps
from tapeline.model.window import Need, Window

EVENTS_IN_WINDOW = 200_000
# Processes that fit in one window stay in memory between passes, while they are few enough.
_MOST_SPANS_KEPT = 1_000_000

Partial = TypeVar("Partial")
Result = TypeVar("Result")


class Reduction(ABC, Generic[Partial, Result]):
    """A question about one process. However it is cut into windows, the answer is the same.

    A subclass is a frozen dataclass, so that an answer is worked out once for equal questions.
    """

    needs: ClassVar[Need]
    is_local: ClassVar[bool] = False  # so that it takes nothing from windows past the selection

    @abstractmethod
    def reduce(self, window: Window) -> Partial:
        """The little that is kept of a window."""

    def merge(self, earlier: Partial, later: Partial) -> Partial:
        """By default they are added, and those that are tuples item by item."""
        merged: Partial = _added(earlier, later)
        return merged

    @abstractmethod
    def finish(self, partial: Partial, skeleton: Skeleton) -> Result:
        """From all windows merged."""


def _added(earlier: Any, later: Any) -> Any:
    return tuple(map(_added, earlier, later)) if isinstance(earlier, tuple) else earlier + later


def _merge_down(reduction: Reduction[Partial, Any], partials: list[Partial], count: int) -> None:
    while len(partials) > count:
        later = partials.pop()
        partials[-1] = reduction.merge(partials[-1], later)


# Has each process's work done elsewhere, on a `Run` of that process alone, and gives the results.
# It gives none where that would not pay. The last argument says what is being done.
Spread = Callable[["Run", Mapping[int, Callable[["Run"], Any]], str], Iterable[tuple[int, Any]]]


class Run:
    """`cuts` gives the times at which to cut a process. By default, windows are of one size."""

    def __init__(
        self,
        events: Events,
        cuts: Callable[[int], Sequence[int]] | None = None,
        spread: Spread = lambda *_: (),
    ) -> None:
        self._spread = spread
        self.events, self.glossary, self.cuts = events, Glossary(events), cuts
        self.processes: Sequence[int] = range(len(events.processes))
        self._make_skeleton: Callable[[int], Skeleton] | None = None
        self._skeletons: dict[int, Skeleton] = {}
        self._kept: dict[int, Excerpt] = {}
        self._results: dict[tuple[int, object], Any] = {}

    def only(self, selection: Selection) -> Self:
        """The same run, in which reductions and figures per step count only what is selected.

        A process that is left out can still be asked, as a loader's worker is about its batches.
        """
        part = copy.copy(self)
        part.processes = selection.among(self.processes)
        if selection.steps is None and selection.time is None:
            return part
        of_any = Selection(selection.steps, selection.time)
        times = of_any.times(part.all_loops or self.all_loops, len(self.events.processes))

        def skeleton(process: int) -> Skeleton:
            def is_chosen(loop: Loop) -> Column:
                start, end = loop.steps
                return np.equal(times[process].within(loop.steps), end - start) & (end > start)

            return self.skeleton(process).only(is_chosen, times[process])

        part._skeletons, part._make_skeleton, part._results = {}, skeleton, {}
        return part

    def skeleton(self, process: int) -> Skeleton:
        self._spread_first_passes([process])
        if process not in self._skeletons:
            self._skeletons[process] = (self._make_skeleton or self._first_pass)(process)
        return self._skeletons[process]

    def _spread_first_passes(self, processes: Sequence[int]) -> None:
        missing = [one for one in processes if one not in self._skeletons]
        if missing and not self._make_skeleton:
            work = {process: methodcaller("skeleton", process) for process in missing}
            self._skeletons.update(self._spread(self, work, "finding the steps"))

    def _first_pass(self, process: int) -> Skeleton:
        found = self._excerpts(process, self.glossary.has_collectives, "finding the steps")
        parts = list(map(landmarks_in, found))
        return Skeleton(
            self.events,
            self.glossary,
            self.events.processes[process],
            Landmarks.joined(parts),
            self.events.points.take(self._points_of[process]),
            lambda end_ns: self._until(process, end_ns),
            lambda: self.samples(process),
        )

    @property
    def skeletons(self) -> list[Skeleton]:
        self._spread_first_passes(self.processes)
        return [self.skeleton(process) for process in self.processes]

    @property
    def loops(self) -> list[Loop]:
        return [loop for skeleton in self.skeletons for loop in skeleton.loops]

    @property
    def all_loops(self) -> list[Steps]:
        """Also those with no step in full."""
        return [loop for skeleton in self.skeletons for loop in skeleton.all_loops]

    def gather(self, process: int, *reductions: Reduction[Any, Any]) -> None:
        """Answers several questions in one pass, for `result` to give out."""
        self.gather_each({process: reductions})

    def gather_each(self, questions: Mapping[int, Iterable[Reduction[Any, Any]]]) -> None:
        """The same for several processes, side by side where that pays."""
        missing = {
            process: [one for one in dict.fromkeys(some) if (process, one) not in self._results]
            for process, some in questions.items()
        }
        if not (missing := {process: asked for process, asked in missing.items() if asked}):
            return
        self._spread_first_passes(list(missing))
        work = {
            process: methodcaller("_answers", self.skeleton(process), asked)
            for process, asked in missing.items()
        }
        for process, found in self._spread(self, work, "adding up"):
            keys = ((process, one) for one in missing.pop(process))
            self._results.update(zip(keys, found, strict=True))
        for process, asked in missing.items():
            self._gather_here(process, asked)

    def _answers(self, skeleton: Skeleton, asked: list[Reduction[Any, Any]]) -> list[Any]:
        """In a worker."""
        process = skeleton.process.process
        self._skeletons[process] = skeleton
        self._gather_here(process, asked)
        return [self._results[process, one] for one in asked]

    def _gather_here(self, process: int, asked: list[Reduction[Any, Any]]) -> None:
        skeleton, needs = self.skeleton(process), Need.NOTHING
        for one in asked:
            needs |= one.needs
        partials: dict[object, list[Any]] = {one: [] for one in asked}
        is_local = all(one.is_local for one in asked)
        last_ns = skeleton.times.end.max(initial=-EVER) if is_local else EVER
        counts = itertools.count(1)  # `enumerate` would hold on to the last window
        for window in self.windows(process, needs, "adding up"):
            count = next(counts)
            for one in asked:
                window.needs = one.needs
                partials[one].append(one.reduce(window))
                # In pairs of one size, or partials that grow would make this quadratic.
                _merge_down(one, partials[one], count.bit_count())
            if window.end_ns >= last_ns:
                break
            del window  # before the next is read
        for one in asked:
            _merge_down(one, partials[one], 1)
            self._results[process, one] = one.finish(partials[one][0], skeleton)

    def windows(self, process: int, needs: Need, activity: str) -> Iterator[Window]:
        """In order of time. Each is good until the next is asked for."""
        skeleton, alive = self.skeleton(process), Blocks.of()
        for excerpt in self._excerpts(process, Need.SITES in needs, activity):
            window = Window(excerpt, skeleton, alive)
            window.needs = needs
            yield window
            if Need.BLOCKS in needs:
                alive = window.still_alive()
            del window, excerpt  # before the next is read

    def result(self, reduction: Reduction[Any, Result], process: int) -> Result:
        self.gather(process, reduction)
        found: Result = self._results[process, reduction]
        return found

    def results(self, reduction: Reduction[Any, Result]) -> list[Result]:
        """One for each process."""
        self.gather_each(dict.fromkeys(self.processes, (reduction,)))
        return [self.result(reduction, process) for process in self.processes]

    def _excerpts(self, process: int, with_charges: bool, activity: str) -> Iterator[Excerpt]:
        if process in self._kept:
            return iter([self._kept[process]])
        cursor = self.events.cursor(process)
        cuts = self.cuts(process) if self.cuts else cursor.cuts(EVENTS_IN_WINDOW)
        windows = itertools.count()

        def announced(excerpt: Excerpt) -> Excerpt:
            done = process + next(windows) / (len(cuts) + 1)
            progress.announce(activity, done / len(self.events.processes))
            return excerpt

        read = excerpts(self.events, self.glossary, process, cursor, cuts, with_charges)
        found = map(announced, read)
        if cuts or sum(len(one.is_own) for one in self._kept.values()) > _MOST_SPANS_KEPT:
            return found
        return iter([self._kept.setdefault(process, next(found))])

    def samples(self, process: int) -> Iterator[Samples]:
        """Stretch by stretch, without reading any spans."""
        if process in self._kept:
            yield self._kept[process].structure.events.samples
            return
        cursor = self.events.cursor(process)
        cuts = [-EVER, *cursor.cuts(EVENTS_IN_WINDOW), EVER]
        yield from itertools.starmap(cursor.samples, itertools.pairwise(cuts))

    def _until(self, process: int, end_ns: int) -> Structure:
        cursor = self.events.cursor(process)
        found = excerpts(self.events, self.glossary, process, cursor, [end_ns], False)
        return next(found).structure

    @cached_property
    def _points_of(self) -> dict[int, Column]:
        points = self.events.points
        order = np.argsort(points.time_ns, kind="stable")
        rows = nesting.rows_by(self.glossary.process_of_thread[points.thread[order]])
        return {process: order[rows[process]] for process in range(len(self.events.processes))}
