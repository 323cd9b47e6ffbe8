"""The events that a selection keeps, for what shows each of them."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from tapeline.errors import ArgumentError
from tapeline.events import NONE, Column, Spans, nesting
from tapeline.events.nesting import Intervals
from tapeline.model.choosing import described
from tapeline.model.run import Run
from tapeline.model.selection import FOREVER, Selection
from tapeline.model.window import Need, Window
from tapeline.units import duration

Made = TypeVar("Made")


class Selected:
    """A span that reaches into the selected time is kept whole."""

    def __init__(self, run: Run, selection: Selection | None = None) -> None:
        self.run, self.events, self.selection = run, run.events, selection or Selection()
        self.is_everything = self.selection.is_everything
        self.processes = self.selection.among(run.processes)
        self._first_ids = [0]

    @cached_property
    def part(self) -> Run:
        """In which reductions count only what is selected."""
        return self.run if self.is_everything else self.run.only(self.selection)

    @cached_property
    def times(self) -> list[Intervals]:
        """By process."""
        loops = [] if self.selection.steps is None else self.run.all_loops
        return self.selection.times(loops, len(self.events.processes))

    def windows(self, process: int, activity: str) -> Iterator["Shown"]:
        return map(partial(Shown, self), self.run.windows(process, Need.SITES, activity))

    def prepared(self) -> list[int]:
        """The selected processes, once the steps of all have been found side by side."""
        chosen = self.run.only(Selection(processes=self.processes))
        return [skeleton.process.process for skeleton in chosen.skeletons]

    def each(self, make: Callable[["Shown"], Made], activity: str) -> Iterator[Made]:
        """What is made of each window of each selected process. None is held for longer."""
        for process in self.prepared():
            yield from map(make, self.windows(process, activity))

    def first_id(self, process: int) -> int:
        """Spans are numbered through the whole trace, whatever is selected."""
        for earlier in range(len(self._first_ids) - 1, process):
            self._first_ids.append(self._first_ids[-1] + self.events.cursor(earlier).count())
        return self._first_ids[process]

    def moments(self, thread: Column, time_ns: Column) -> Column:
        """Whether each mark, counter value or sample is kept."""
        is_kept = np.ones(len(thread), bool)
        process = self.run.glossary.process_of_thread[thread]
        for number, rows in () if self.is_everything else nesting.rows_by(process).items():
            is_kept[rows] = self.times[number].index_of(time_ns[rows]) != NONE
        return is_kept

    def durations(self, spans: Spans) -> Column:
        """How much of each span is selected, if it is kept."""
        inside = np.zeros(len(spans), np.int64)
        for thread, rows in nesting.runs(spans.thread):
            owner = self.events.threads[thread]
            follows_launch = self.selection.steps is not None and owner.device
            times = self.selection.time_range if follows_launch else self.times[owner.process]
            inside[rows] = times.within(Intervals(spans.start_ns[rows], spans.end_ns(rows)))
        return inside

    def require(self, found: object, what: str) -> None:
        """Refuse a selection in which nothing was found."""
        if found or self.is_everything:
            return
        asked, remedy = [described(self.run, self.selection)], "Select more of the trace."
        if self.selection.time is not None:
            end_ns = max((process.end_ns for process in self.events.processes), default=0)
            asked.append(f"time {self.selection.time}")
            remedy = f"The trace lasts {duration(end_ns)}."
        raise ArgumentError(f"There are no {what} in {' and '.join(filter(None, asked))}. {remedy}")


class Shown:
    """A window, with each span's id and step, and whether it is selected."""

    def __init__(self, selected: Selected, window: Window) -> None:
        self._selected, self.window, self.skeleton = selected, window, window.skeleton
        self.structure, self.spans = window.structure, window.spans
        # All that begin in it, though some may count in no total.
        self.is_new = (window.due_ns >= window.start_ns) & (window.due_ns < window.end_ns)
        self.process = window.skeleton.process.process

    @cached_property
    def id(self) -> Column:
        return np.add(self.window.numbered().row, self._selected.first_id(self.process), dtype="i8")

    @cached_property
    def step(self) -> Column:
        return self.skeleton.units.step_number(self.window.unit)

    @cached_property
    def is_selected(self) -> Column:
        selected, selection = self._selected, self._selected.selection
        if selected.is_everything:
            return np.ones(len(self.spans), bool)
        spans = Intervals(self.spans.start_ns, self.spans.end_ns(slice(None)))
        is_kept = reaches(selected.times[self.process], spans)
        on_device = self.structure.glossary.is_stream[self.spans.thread]
        if selection.steps is not None and on_device.any() and self.process in selected.processes:
            # A device lags its host, so its work goes with the step that queued it.
            rows, units = np.flatnonzero(on_device & (self.step != NONE)), self.skeleton.units
            is_chosen = itertools.chain.from_iterable(map(selection.steps_of, units.loops))
            chosen = np.flatnonzero(np.fromiter(is_chosen, bool))
            is_kept[rows] = np.isin(units.step_of(self.window.unit[rows]), chosen)
            is_kept[rows] &= reaches(selection.time_range, spans.take(rows))
        return is_kept


def reaches(times: Intervals, spans: Intervals) -> Column:
    """Whether each reaches into the times. These spans may overlap, and be in any order."""
    following = np.append(times.start, FOREVER)[np.searchsorted(times.end, spans.start, "right")]
    return np.less(following, np.maximum(spans.end, spans.start + 1))
