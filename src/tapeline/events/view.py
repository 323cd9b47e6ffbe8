"""A trace's events as others see them: read-only, and on clocks that may have been moved."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    CoreReadings,
    Events,
    Flows,
    LineCounts,
    Points,
    Samples,
    Spans,
)
from tapeline.events.cursor import Cursor, Fetched, Numbered
from tapeline.events.history import History
from tapeline.events.identity import moved
from tapeline.events.nesting import EVER


class View(Events):
    """Reads each set of columns from `base` when it is first asked for. `base` is left as it is."""

    def __init__(self, base: Events, shifts_ns: Sequence[int] = ()) -> None:
        """`shifts_ns` has what to add to each process's times."""
        self._base, self._shifts = base, np.array(shifts_ns or [0] * len(base.processes), np.int64)
        self.share_lists_of(base)
        self.processes = list(map(moved, base.processes, self._shifts.tolist()))
        self.health = list(base.health)

    def cursor(self, process: int) -> Cursor:
        cursor, shift_ns = self._base.cursor(process), int(self._shifts[process])
        return _MovedCursor(cursor, shift_ns) if shift_ns else cursor

    def history(self, process: int) -> History | None:
        history = self._base.history(process)
        return history and history.moved(int(self._shifts[process]))

    def _by_thread(self, times: Column, threads: Column) -> Column:
        if not self._shifts.any():
            return times
        return times + self._shifts[[thread.process for thread in self.threads]][threads]

    def _by_allocation(self, times: Column) -> Column:
        if not self._shifts.any():
            return times
        return times + self._shifts[self._base.allocations.process] * (times != NONE)

    def _moved(self, spans: Spans) -> Spans:
        return spans.read_only(start_ns=self._by_thread(spans.start_ns, spans.thread))

    @cached_property
    def spans(self) -> Spans:
        return self._moved(self._base.spans)

    @cached_property
    def latest_spans(self) -> Spans:
        return self._moved(self._base.latest_spans)

    @cached_property
    def flows(self) -> Flows:
        flows = self._base.flows
        if not self._shifts.any():
            return flows.read_only()
        queued_ns = self._by_thread(flows.queued_ns, self.spans.thread[flows.source])
        return flows.read_only(queued_ns=queued_ns * (flows.queued_ns != 0))

    @cached_property
    def points(self) -> Points:
        points = self._base.points
        return points.read_only(time_ns=self._by_thread(points.time_ns, points.thread))

    @cached_property
    def samples(self) -> Samples:
        samples = self._base.samples
        return samples.read_only(time_ns=self._by_thread(samples.time_ns, samples.thread))

    @cached_property
    def core_readings(self) -> CoreReadings:
        readings = self._base.core_readings
        return readings.read_only(end_ns=readings.end_ns + self._shifts[readings.process])

    @cached_property
    def line_counts(self) -> LineCounts:
        return self._base.line_counts.read_only()

    @cached_property
    def allocations(self) -> Allocations:
        allocations = self._base.allocations
        return allocations.read_only(alloc_ns=self._by_allocation(allocations.alloc_ns))

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        outcomes = self._base.outcomes
        return outcomes.read_only(free_ns=self._by_allocation(outcomes.free_ns))


class _MovedCursor:
    """Another cursor's events, `shift_ns` later."""

    def __init__(self, base: Cursor, shift_ns: int) -> None:
        self._base, self._shift_ns = base, shift_ns

    def _back(self, *times: int) -> list[int]:
        # Never before 0, which would pass over what was allocated before the recording.
        return [time if abs(time) == EVER else max(time - self._shift_ns, 0) for time in times]

    def _on(self, times: Column, unknown: int = NONE) -> Column:
        return np.add(times, self._shift_ns * (times != unknown))

    def cuts(self, events: int) -> list[int]:
        return [cut + self._shift_ns for cut in self._base.cuts(events)]

    def advance(self, end_ns: int, kept: Column) -> Fetched:
        spans, flows, due_ns, kept = self._base.advance(self._back(end_ns)[0], kept)
        return Fetched(
            spans.read_only(start_ns=spans.start_ns + self._shift_ns),
            flows.read_only(queued_ns=self._on(flows.queued_ns, unknown=0)),
            due_ns + self._shift_ns,
            kept,
        )

    def count(self) -> int:
        return self._base.count()

    def numbered(self) -> Numbered:
        found = self._base.numbered()
        return found._replace(unread_ns=min(found.unread_ns + self._shift_ns, EVER))

    def samples(self, start_ns: int, end_ns: int) -> Samples:
        found = self._base.samples(*self._back(start_ns, end_ns))
        return found.read_only(time_ns=found.time_ns + self._shift_ns)

    def allocations(self, start_ns: int, end_ns: int) -> Allocations:
        found = self._base.allocations(*self._back(start_ns, end_ns))
        return found.read_only(alloc_ns=self._on(found.alloc_ns))

    def outcomes(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        found = self._base.outcomes(*self._back(start_ns, end_ns))
        return found.read_only(free_ns=self._on(found.free_ns))
