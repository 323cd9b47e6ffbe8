"""The part of a trace that `steps` and `time` choose."""

import re
from decimal import Decimal
from functools import cached_property

import numpy as np

from tapeline.errors import ArgumentError
from tapeline.events import NONE, Column, nesting
from tapeline.events.nesting import NO_INTERVALS, Intervals
from tapeline.model.steps import Loop
from tapeline.model.tables import Tables
from tapeline.units import duration, plural

FOREVER = 1 << 61
_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_MOMENT = re.compile(rf"(\d+\.?\d*|\.\d+)\s*({'|'.join(_UNITS)})|0", re.ASCII)


class Selection:
    """Windows of time for each process. A span that reaches into one is kept whole."""

    def __init__(self, tables: Tables, steps: str | None, time: str | None) -> None:
        self._tables, self._steps_text, self._time_text = tables, steps, time
        self._steps = None if steps is None else _parse_steps(steps)
        self._time = (-FOREVER, FOREVER) if time is None else _parse_time(time)
        self.is_everything = steps is None and time is None

    @cached_property
    def windows(self) -> list[Intervals]:
        """By process. One with no steps, such as a loader's worker, follows those that have."""
        processes = range(len(self._tables.events.processes))
        if self._steps is None:
            return [self._time_window for _ in processes]
        own, shared = {}, NO_INTERVALS
        for process, loop in self._tables.steps.loops.items():
            start, end = (edge[self._is_chosen(loop)].clip(*self._time) for edge in loop.steps)
            own[process] = Intervals.merged(start[start < end], end[start < end])
            shared = shared.union(own[process])
        return [own.get(process, shared) for process in processes]

    @cached_property
    def spans(self) -> Column:
        """Whether each span is kept."""
        spans = self._tables.events.spans
        is_kept = np.ones(len(spans), bool)
        for thread, rows in () if self.is_everything else nesting.runs(spans.thread):
            start, end = spans.start_ns[rows], spans.end_ns(rows)
            is_kept[rows] = _reaches(self._windows_of(thread), start, end)
            if (queued := self._queued_in_steps(thread, rows)) is not None:
                has_step = self._tables.steps.of_spans[rows] != NONE
                queued &= _reaches(self._time_window, start, end)
                is_kept[rows][has_step] = queued[has_step]
        return is_kept

    def moments(self, thread: Column, time_ns: Column) -> Column:
        """Whether each mark, counter value or sample is kept."""
        is_kept = np.ones(len(thread), bool)
        process = self._tables.structure.process_of_thread[thread]
        for number, windows in () if self.is_everything else enumerate(self.windows):
            rows = process == number
            is_kept[rows] = windows.index_of(time_ns[rows]) != NONE
        return is_kept

    def durations(self, thread: int, rows: slice) -> Column:
        """How much of each of a thread's spans is selected."""
        spans = self._tables.events.spans
        follows_launch = self._steps is not None and self._tables.events.threads[thread].device
        windows = self._time_window if follows_launch else self._windows_of(thread)
        inside = windows.within(Intervals(spans.start_ns[rows], spans.end_ns(rows)))
        return inside * self.spans[rows]

    def require(self, found: object, what: str) -> None:
        """Refuse a selection in which nothing was found, and say what could be selected."""
        if found or self.is_everything:
            return
        asked, extent = [], []
        if self._steps is not None:
            loops = (loop.numbers for loop in self._tables.steps.loops.values())
            if not len(numbers := max(loops, key=len, default=np.zeros(0))):
                raise ArgumentError("The trace has no steps. Select by time instead.")
            asked.append(f"steps {self._steps_text}")
            extent.append(f"has {plural(len(numbers), 'step')}, counted from {numbers[0]}")
        if self._time_text is not None:
            end_ns = max((process.end_ns for process in self._tables.events.processes), default=0)
            asked.append(f"time {self._time_text}")
            extent.append(f"lasts {duration(end_ns)}")
        raise ArgumentError(
            f"There are no {what} in {' and '.join(asked)}. The trace {', and '.join(extent)}."
        )

    @property
    def _time_window(self) -> Intervals:
        return Intervals(np.array(self._time[:1]), np.array(self._time[1:]))

    def _windows_of(self, thread: int) -> Intervals:
        return self.windows[self._tables.events.threads[thread].process]

    def _queued_in_steps(self, thread: int, rows: slice) -> Column | None:
        """A device lags its host, so its work goes with the step that queued it."""
        owner = self._tables.events.threads[thread]
        if self._steps is None or owner.device is None:
            return None
        loop = self._tables.steps.loops.get(owner.process)
        chosen = np.flatnonzero(self._is_chosen(loop) if loop else [])
        return np.isin(self._tables.steps.of_spans[rows], chosen)

    def _is_chosen(self, loop: Loop) -> Column:
        """The slice is of the program's steps up to the last recorded one."""
        chosen = range(loop.numbers.max() + 1)[self._steps or slice(None)]
        return np.array([number in chosen for number in loop.numbers.tolist()])


def _reaches(windows: Intervals, start: Column, end: Column) -> Column:
    following = np.append(windows.start, FOREVER)[np.searchsorted(windows.end, start, "right")]
    return np.less(following, np.maximum(end, start + 1))


def _parse_steps(text: str) -> slice:
    try:
        numbers = [int(part) if part.strip() else None for part in text.split(":")]
    except (ValueError, AttributeError):
        numbers = []
    match numbers:
        case [int(only)]:
            return slice(only, only + 1 or None)
        case [first, last]:
            return slice(first, last)
        case [first, last, stride] if stride != 0:
            return slice(first, last, stride)
    raise ArgumentError(f"Cannot read the steps {text!r}. Give a slice like '10:20', or one step.")


def _parse_time(text: str) -> tuple[int, int]:
    problem = ArgumentError(
        f"Cannot read the time {text!r}. Give a range like '1.5s:2s', in ns, us, ms or s."
    )

    def moment(part: str, default: int) -> int:
        if not part:
            return default
        if not (found := _MOMENT.fullmatch(part)):
            raise problem
        return min(int(Decimal(found[1]) * _UNITS[found[2]]), FOREVER - 1) if found[1] else 0

    if not isinstance(text, str) or text.count(":") != 1:
        raise problem
    first, last = (part.strip() for part in text.split(":"))
    start, end = moment(first, -FOREVER), moment(last, FOREVER)
    if start >= end:
        raise ArgumentError(f"The time {text!r} is empty. Make it end after it starts.")
    return start, end
