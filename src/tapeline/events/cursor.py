"""Goes through one process's events in order of time, a window at a time."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Events,
    Flows,
    Samples,
    Spans,
    nesting,
)
from tapeline.events.kinds import FLOW_KINDS, FlowKind
from tapeline.events.nesting import EVER


class Fetched(NamedTuple):
    """Spans in their usual order. Parents and flows are rows among these."""

    spans: Spans
    flows: Flows
    due_ns: Column  # what decides each one's window: its start, or for device work its launch
    kept: Column  # where the rows that were kept are now


class Numbered(NamedTuple):
    """What the spans that were fetched last are among all, for what shows each of them."""

    row: Column  # among all of the process's spans
    self_ns: Column  # exact for those that have ended
    unread_ns: int  # none that is still to be fetched begins before this
    other_flows: Flows  # the trace's that no cursor gives, between rows of all its spans


class Cursor(Protocol):
    """Times are those of `Events`, and a range has its start and not its end."""

    def cuts(self, events: int) -> list[int]:
        """Times between which there are about this many events."""

    def advance(self, end_ns: int, kept: Column) -> Fetched:
        """The spans that have become due, with these rows of the last that were fetched."""

    def count(self) -> int:
        """Of all the process's spans."""

    def numbered(self) -> Numbered:
        """Self times are exact only if this is asked of every window."""

    def samples(self, start_ns: int, end_ns: int) -> Samples: ...

    def allocations(self, start_ns: int, end_ns: int) -> Allocations:
        """Their spans are rows of the last that were fetched."""

    def outcomes(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        """Of those allocations, however much later they were freed."""


def cuts_among(times: Column, counts: Column, most: int) -> list[int]:
    """With `counts` events at or just before `times`, where to cut for about `most` at once."""
    order = np.argsort(times, kind="stable")
    totals = np.cumsum(counts[order])
    full = np.searchsorted(totals, np.arange(most, totals[-1] if len(totals) else 0, most))
    return sorted(set(times[order[full]].clip(0).tolist()))


class Rows:
    """Each process's rows, in events that are in memory whole."""

    def __init__(self, events: Events) -> None:
        self.events = events
        process_of = np.array([thread.process for thread in events.threads], np.int32)
        spans, flows = events.spans, events.flows
        self.of_spans = dict(nesting.runs(process_of[spans.thread]))
        self.of_samples = nesting.rows_by(process_of[events.samples.thread])
        source, target = (process_of[spans.thread[end]] for end in (flows.source, flows.target))
        is_own = is_followed(flows.kind) & (source == target)
        self.of_flows = nesting.rows_by(np.where(is_own, target, NONE))
        self.other_flows = flows.take(self.of_flows[NONE])

    @cached_property
    def of_allocations(self) -> dict[int, slice]:
        return dict(nesting.runs(self.events.allocations.process))


def is_followed(kinds: Column) -> Column:
    """Whether a cursor gives each of these flows, if it stays within a process."""
    return np.isin(kinds, [FLOW_KINDS.index(one) for one in (FlowKind.LAUNCH, FlowKind.BACKWARD)])


class RowCursor:
    """The cursor of events that are in memory whole."""

    def __init__(self, rows: Rows, process: int) -> None:
        self._events, self._all, self._process = rows.events, rows, process
        self._mine = mine = rows.of_spans.get(process, slice(0, 0))
        spans = rows.events.spans.take(mine)
        is_here = (spans.parent >= mine.start) & (spans.parent < mine.stop)
        self._spans = spans.read_only(parent=np.where(is_here, spans.parent - mine.start, NONE))
        flows = rows.events.flows.take(rows.of_flows[process])
        self._flows = flows = flows.read_only(
            source=flows.source - mine.start, target=flows.target - mine.start
        )
        launches = flows.take(flows.kind == FLOW_KINDS.index(FlowKind.LAUNCH))
        self._due_ns = spans.start_ns.copy()
        self._due_ns[launches.target] = launches.queued_ns.clip(
            spans.start_ns[launches.source], spans.end_ns(launches.source)
        )
        self._rows: Column = np.zeros(0, np.int64)
        self._end_ns = -EVER

    def cuts(self, events: int) -> list[int]:
        return cuts_among(self._due_ns, np.ones(len(self._due_ns), np.int32), events)

    def advance(self, end_ns: int, kept: Column) -> Fetched:
        kept, flows = self._rows[kept], self._flows
        is_in = _within(self._due_ns, self._end_ns, end_ns)
        is_in[kept] = True
        # What a span leans on comes with it, however long ago that was.
        while not is_in.all():
            needed = np.append(self._spans.parent[is_in], flows.source[is_in[flows.target]])
            if is_in[needed := needed[needed != NONE]].all():
                break
            is_in[needed] = True
            is_in |= nesting.with_ancestors(is_in, self._spans.parent)
        self._rows, self._end_ns = np.flatnonzero(is_in), end_ns
        spans, flows = self._spans.take(self._rows), flows.take(is_in[flows.target])
        return Fetched(
            spans.read_only(parent=self._found(spans.parent)),
            flows.read_only(source=self._found(flows.source), target=self._found(flows.target)),
            self._due_ns[self._rows],
            self._found(kept),
        )

    def count(self) -> int:
        return len(self._spans)

    def numbered(self) -> Numbered:
        unread_ns = int(self._spans.start_ns[self._due_ns >= self._end_ns].min(initial=EVER))
        self_ns = self._spans.self_ns[self._rows]
        return Numbered(self._rows, self_ns, unread_ns, self._all.other_flows)

    def _found(self, rows: Column) -> Column:
        return nesting.find_rows(self._rows, rows)

    def samples(self, start_ns: int, end_ns: int) -> Samples:
        rows = self._all.of_samples[self._process]
        samples = self._events.samples
        return samples.take(rows[_within(samples.time_ns[rows], start_ns, end_ns)])

    def _allocation_rows(self, start_ns: int, end_ns: int) -> Column:
        mine = self._all.of_allocations.get(self._process, slice(0, 0))
        is_in = _within(self._events.allocations.alloc_ns[mine], start_ns, end_ns)
        return np.add(np.flatnonzero(is_in), mine.start)

    def allocations(self, start_ns: int, end_ns: int) -> Allocations:
        found = self._events.allocations.take(self._allocation_rows(start_ns, end_ns))
        return found.read_only(span=self._found(found.span - self._mine.start))

    def outcomes(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        return self._events.outcomes.take(self._allocation_rows(start_ns, end_ns))


def _within(times: Column, start_ns: int, end_ns: int) -> Column:
    return np.logical_and(times >= start_ns, times < end_ns)
