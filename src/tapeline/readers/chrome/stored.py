"""An imported file's spans, flows and allocations as they are kept, and the cursor through them.

Spans are kept a slab of time after another, and refer to each other by their place in that order:
their serial. Rows by process, thread and start are made only for those that are asked for.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Columns,
    Events,
    Flows,
    Int32s,
    Int64s,
    Samples,
    Spans,
    Uint8s,
    nesting,
)
from tapeline.events.cursor import Fetched, Numbered, cuts_among
from tapeline.events.nesting import EVER, at
from tapeline.events.sums import add_up
from tapeline.readers.chrome.piles import Slabs, Sorted

Kind = TypeVar("Kind", bound=Columns)


@dataclass
class StoredSpans(Spans):
    above: Int64s  # the parent's serial
    operator: Int64s  # that of the innermost operator at or around it
    ordinal: Int64s  # among its thread's spans
    due_ns: Int64s  # its start; for device work, its launch


@dataclass
class StoredFlows(Columns):
    source: Int64s
    target: Int64s
    kind: Uint8s
    queued_ns: Int64s


@dataclass
class StoredBlocks(Columns):
    process: Int32s
    device: Uint8s
    alloc_ns: Int64s
    bytes: Int64s
    span: Int64s
    stack: Int32s
    free_ns: Int64s
    place: Int64s  # which orders those of one time

    def in_order(self) -> "StoredBlocks":
        return self.take(np.lexsort((self.place, self.alloc_ns, self.device, self.process)))

    def allocations(self, span: Column) -> Allocations:
        return narrowed(Allocations, self, span=span)


class Extent(NamedTuple):
    """Of one process's spans in one slab."""

    first_due_ns: int
    last_due_ns: int
    start_ns: int
    end_ns: int
    spans: int


@dataclass
class Store:
    slabs: Slabs
    spans: Sorted[StoredSpans]
    flows: Sorted[StoredFlows]  # that a cursor follows, in the slab of their target
    other_flows: StoredFlows
    blocks: Sorted[StoredBlocks]
    extents: list[dict[int, Extent]]  # by slab, and by process


def narrowed(kind: type[Kind], wide: Columns, **changed: Column) -> Kind:
    """Only the columns that this kind has."""
    return kind.of(len(wide), **{name: getattr(wide, name) for name in vars(kind.of())} | changed)


class Numbering:
    """The rows that a trace's spans have among all of them."""

    def __init__(self, events: Events, counts: Column) -> None:
        """`counts` has the number of each thread's spans."""
        self.process_of = np.array([thread.process for thread in events.threads], np.int32)
        order = np.argsort(self.process_of, kind="stable")
        self._first = np.zeros(len(counts), np.int64)
        self._first[order] = np.cumsum(counts[order]) - counts[order]
        of_process = add_up(self.process_of, counts, len(events.processes))
        self.edges = [0, *of_process.cumsum().tolist()]  # of each process's rows

    def rows_of(self, spans: StoredSpans) -> Column:
        return np.add(self._first[spans.thread], spans.ordinal)

    def flows(self, store: Store, flows: StoredFlows) -> Flows:
        source, target = (
            self.rows_of(store.spans.pile.take(one)) for one in (flows.source, flows.target)
        )
        return narrowed(Flows, flows, source=source, target=target)


class StoreCursor:
    """The `Cursor` of an imported file."""

    def __init__(
        self, store: Store, numbering: Numbering, process: int, samples: Samples, others: Flows
    ) -> None:
        """`samples` are the process's, and `others` the whole trace's flows that it leaves out."""
        self._store, self._numbering, self._process = store, numbering, process
        self._samples, self._others, self._end_ns = samples, others, -EVER
        found = [(slab, *one[process]) for slab, one in enumerate(store.extents) if process in one]
        self._slabs, self._first_ns, self._last_ns, self._start_ns, _, self._counts = (
            np.array(found, np.int64).reshape(-1, 6).T
        )
        # Of what was fetched last.
        self._serials = self._rows = self._self_ns = np.zeros(0, np.int64)
        self._unread_ns = EVER

    def cuts(self, events: int) -> list[int]:
        if self.count() <= events:
            return []
        stride = events // 256 + 1
        due = [self._own(slab)[1].due_ns[::stride].copy() for slab in self._slabs.tolist()]
        times = np.concatenate(due)
        return cuts_among(times, np.full(len(times), stride), events)

    def _own(self, slab: int) -> tuple[Column, StoredSpans]:
        """The process's spans in it, after their serials."""
        spans = self._store.spans[slab]
        rows = np.flatnonzero(self._numbering.process_of[spans.thread] == self._process)
        own = spans if len(rows) == len(spans) else spans.take(rows)
        return rows + self._store.spans.edges[slab], own

    def advance(self, end_ns: int, kept: Column) -> Fetched:
        kept, serials, parts = self._serials[kept], [np.zeros(0, np.int64)], []
        is_later = self._first_ns >= end_ns
        self._unread_ns = int(self._start_ns[is_later].min(initial=EVER))
        for slab in self._slabs[~is_later & (self._last_ns >= self._end_ns)].tolist():
            serial, spans = self._own(slab)
            is_later = spans.due_ns >= end_ns
            self._unread_ns = int(spans.start_ns[is_later].min(initial=self._unread_ns))
            is_due = ~is_later & (spans.due_ns >= self._end_ns)
            serials.append(serial[is_due])
            parts.append(spans.take(is_due))
        serial, spans, flows = self._with_needed(
            np.concatenate(serials), StoredSpans.drained(parts), kept
        )
        rows = self._numbering.rows_of(spans) - self._numbering.edges[self._process]
        order = np.argsort(rows, kind="stable")
        spans, self._serials, self._rows = spans.take(order), serial[order], rows[order]
        self._end_ns, self._self_ns = end_ns, spans.self_ns
        return Fetched(
            narrowed(Spans, spans, parent=self._found(spans.above)),
            narrowed(
                Flows, flows, source=self._found(flows.source), target=self._found(flows.target)
            ),
            spans.due_ns,
            self._found(kept),
        )

    def _with_needed(
        self, serial: Column, spans: StoredSpans, kept: Column
    ) -> tuple[Column, StoredSpans, StoredFlows]:
        """What a span leans on comes with it, however long ago that was."""
        store, new, parts, flows = self._store, serial, [spans], []
        flows_in = functools.cache(store.flows.__getitem__)
        while True:
            needed = [kept, parts[-1].above]
            for slab in np.unique(store.spans.holding(new)).tolist():
                flows.append(flows_in(slab).take(np.isin(flows_in(slab).target, new)))
                needed.append(flows[-1].source)
            new = np.concatenate(needed)
            new = np.unique(new[(new != NONE) & ~np.isin(new, serial)])
            if not len(new):
                return serial, StoredSpans.drained(parts), StoredFlows.drained(flows)
            serial = np.append(serial, new)
            parts.append(store.spans.pile.take(new))

    def _found(self, serials: Column) -> Column:
        order = np.argsort(self._serials, kind="stable")
        return at(order, nesting.find_rows(self._serials[order], serials), NONE)

    def count(self) -> int:
        return int(self._counts.sum())

    def numbered(self) -> Numbered:
        return Numbered(self._rows, self._self_ns, self._unread_ns, self._others)

    def samples(self, start_ns: int, end_ns: int) -> Samples:
        times = self._samples.time_ns
        return self._samples.take((times >= start_ns) & (times < end_ns))

    def _blocks(self, start_ns: int, end_ns: int) -> StoredBlocks:
        first, last = self._store.slabs.of(np.array([start_ns, end_ns - 1])).tolist()
        parts = (self._store.blocks[slab] for slab in range(first, last + 1))
        found = [
            one.take(
                (one.process == self._process)
                & (one.alloc_ns >= start_ns)
                & (one.alloc_ns < end_ns)
            )
            for one in parts
        ]
        return StoredBlocks.drained(found).in_order()

    def allocations(self, start_ns: int, end_ns: int) -> Allocations:
        found = self._blocks(start_ns, end_ns)
        return found.allocations(self._found(found.span))

    def outcomes(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        found = self._blocks(start_ns, end_ns)
        return AllocationOutcomes.of(len(found), free_ns=found.free_ns)
