"""The events that a selection keeps, for what shows each of them."""

from functools import cached_property

import numpy as np

from tapeline.errors import ArgumentError
from tapeline.events import NONE, Column, nesting
from tapeline.events.nesting import Intervals
from tapeline.model.choosing import described
from tapeline.model.selection import FOREVER, Selection
from tapeline.model.whole import Whole
from tapeline.units import duration


class Selected:
    """A span that reaches into the selected time is kept whole."""

    def __init__(self, whole: Whole, selection: Selection) -> None:
        self._whole, self.selection = whole, selection
        self.is_everything = selection.is_everything

    @cached_property
    def times(self) -> list[Intervals]:
        """By process."""
        return self.selection.times(self._whole.run.loops, len(self._whole.events.processes))

    @cached_property
    def spans(self) -> Column:
        """Whether each span is kept."""
        spans = self._whole.events.spans
        is_kept = np.ones(len(spans), bool)
        for thread, rows in () if self.is_everything else nesting.runs(spans.thread):
            start, end = spans.start_ns[rows], spans.end_ns(rows)
            is_kept[rows] = _reaches(self._times_of(thread), start, end)
            if (queued := self._queued_in_steps(thread, rows)) is not None:
                has_step = self._whole.step_number[rows] != NONE
                queued &= _reaches(self.selection.time_range, start, end)
                is_kept[rows][has_step] = queued[has_step]
        return is_kept

    def moments(self, thread: Column, time_ns: Column) -> Column:
        """Whether each mark, counter value or sample is kept."""
        is_kept = np.ones(len(thread), bool)
        process = self._whole.glossary.process_of_thread[thread]
        for number, times in () if self.is_everything else enumerate(self.times):
            rows = process == number
            is_kept[rows] = times.index_of(time_ns[rows]) != NONE
        return is_kept

    def durations(self, thread: int, rows: slice) -> Column:
        """How much of each of a thread's spans is selected."""
        spans = self._whole.events.spans
        follows_launch = (
            self.selection.steps is not None and self._whole.events.threads[thread].device
        )
        times = self.selection.time_range if follows_launch else self._times_of(thread)
        inside = times.within(Intervals(spans.start_ns[rows], spans.end_ns(rows)))
        return inside * self.spans[rows]

    def require(self, found: object, what: str) -> None:
        """Refuse a selection in which nothing was found."""
        if found or self.is_everything:
            return
        asked, remedy = [described(self._whole.run, self.selection)], "Select more of the trace."
        if self.selection.time is not None:
            end_ns = max((process.end_ns for process in self._whole.events.processes), default=0)
            asked.append(f"time {self.selection.time}")
            remedy = f"The trace lasts {duration(end_ns)}."
        raise ArgumentError(f"There are no {what} in {' and '.join(filter(None, asked))}. {remedy}")

    def _times_of(self, thread: int) -> Intervals:
        return self.times[self._whole.events.threads[thread].process]

    def _queued_in_steps(self, thread: int, rows: slice) -> Column | None:
        """A device lags its host, so its work goes with the step that queued it."""
        owner = self._whole.events.threads[thread]
        if self.selection.steps is None or owner.device is None:
            return None
        if not self.selection.among([owner.process]):
            return None
        units = self._whole.run.skeleton(owner.process).units
        is_chosen = np.concatenate([np.zeros(0, bool), *map(self.selection.steps_of, units.loops)])
        return np.isin(units.step_of(self._whole.unit[rows]), np.flatnonzero(is_chosen))


def _reaches(times: Intervals, start: Column, end: Column) -> Column:
    following = np.append(times.start, FOREVER)[np.searchsorted(times.end, start, "right")]
    return np.less(following, np.maximum(end, start + 1))
