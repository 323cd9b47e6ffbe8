"""A trace's events as others see them: read-only, and on clocks that may have been moved."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Events,
    Flows,
    LineCounts,
    Points,
    Samples,
    Spans,
)
from tapeline.events.identity import moved


class View(Events):
    """Reads each set of columns from `base` when it is first asked for. `base` is left as it is."""

    def __init__(self, base: Events, shifts_ns: Sequence[int] = ()) -> None:
        """`shifts_ns` has what to add to each process's times."""
        self._base, self._shifts = base, np.array(shifts_ns or [0] * len(base.processes), np.int64)
        self.processes = list(map(moved, base.processes, self._shifts.tolist()))
        self.health = list(base.health)
        self.threads, self.labels, self.modules = base.threads, base.labels, base.modules
        self.frames, self.devices, self.sources = base.frames, base.devices, base.sources
        self.is_imported, self.origin_ns = base.is_imported, base.origin_ns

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
