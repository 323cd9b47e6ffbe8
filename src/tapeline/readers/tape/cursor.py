"""Reads one process's file a window at a time."""

from functools import cached_property

import numpy as np

from tapeline.events import NONE, AllocationOutcomes, Allocations, Column, Flows, Samples, Spans
from tapeline.events.cursor import Fetched, Numbered, cuts_among
from tapeline.events.nesting import EVER, at
from tapeline.readers.tape.device import devices_of
from tapeline.readers.tape.file import RECORDS, joined_records
from tapeline.readers.tape.numbering import LaneNumbering
from tapeline.readers.tape.outcomes import Outcomes, sort_by
from tapeline.readers.tape.process import ProcessReader
from tapeline.readers.tape.spans import open_records
from tapeline.schema.layout import ChunkKind

_COUNTED = (ChunkKind.SPANS, ChunkKind.SAMPLES, ChunkKind.ALLOCATIONS)


class TapeCursor:
    """The `Cursor` of a tape. It reads the chunks whose range of time reaches into the window."""

    def __init__(self, reader: ProcessReader) -> None:
        self._reader, self._file = reader, reader.file
        self._end_ns = -EVER
        # Of what was fetched last: each lane's rows and records, and then the device's work.
        self.start_ns: Column = np.zeros(0, np.int64)
        self._rows: dict[int, slice] = {}
        self._records: dict[int, tuple[Column, Column]] = {}  # and the order of their rows
        self._work: Column = np.zeros(0, np.int64)
        self._opened: dict[int, Column] = {}
        self._fetched, self._is_whole = Spans.of(), False

    def cuts(self, events: int) -> list[int]:
        if sum(map(self._file.count, _COUNTED)) <= events:
            return []
        ranges = [self._file.ranges(k, lane) for k in _COUNTED for lane in self._file.lanes(k)]
        _, last, counts = np.concatenate(ranges).T
        return cuts_among(self._reader.clock.ns(last), counts, events)

    def advance(self, end_ns: int, kept: Column, first_row: int = 0) -> Fetched:
        """`first_row` is what to number the rows from."""
        first_work = len(self.start_ns) - len(self._work)
        parts, now_at, count = [], [], 0
        self._fetched, self._is_whole = Spans.of(), end_ns == EVER == -self._end_ns
        for lane in self._reader.lanes:
            spans, rows = self._advance_lane(lane, end_ns, kept)
            spans.parent[spans.parent != NONE] += count
            self._rows[lane] = slice(first_row + count, first_row + count + len(spans))
            parts.append(spans)
            now_at.append(rows + count)
            count += len(spans)
        spans, device = Spans.drained(parts), self._reader.device

        kept_work, launch_ns = self._work[kept[kept >= first_work] - first_work], device.launch_ns
        is_due = (launch_ns >= self._end_ns) & (launch_ns < end_ns)
        is_due[kept_work] = True
        self._work, self._end_ns = np.flatnonzero(is_due), end_ns
        now_at.append(np.searchsorted(self._work, kept_work) + count)
        flows, due_ns = device.flows(spans, self._work), spans.start_ns
        if len(self._work):
            due_ns = np.append(due_ns, launch_ns[self._work])
            spans = Spans.drained([spans, device.spans.take(self._work)])
        for rows in (spans.parent, flows.source, flows.target) if first_row else ():
            rows[rows != NONE] += first_row
        self.start_ns, self._fetched = spans.start_ns, spans
        return Fetched(spans, flows, due_ns, np.concatenate(now_at))

    def _advance_lane(self, lane: int, end_ns: int, kept: Column) -> tuple[Spans, Column]:
        """Its spans, and where among them those that were kept are."""
        reader, rows = self._reader, self._rows.get(lane, slice(0, 0))
        records = reader.records_between(ChunkKind.SPANS, lane, self._end_ns, end_ns)
        opened = self._open_records(lane, records if self._is_whole else None)
        opened_ns = reader.clock.ns(opened["start"])
        opened = opened[(opened_ns >= self._end_ns) & (opened_ns < end_ns)]
        old, order = self._records.pop(lane, (records, kept))
        old = old.take(order[kept[(kept >= rows.start) & (kept < rows.stop)] - rows.start])
        if len(old) or len(opened):
            records = joined_records(old, records, opened)
        spans, order = reader.spans_from(records, lane)
        if not self._is_whole or self._file is not self._file.whole:
            self._records[lane] = records, order
        return spans, np.flatnonzero(order < len(old))

    def _open_records(self, lane: int, every_record: Column | None) -> Column:
        """A span can be in its slot and in a chunk too, for a moment as it ends."""
        slots = self._file.open_spans.get(lane)
        if slots is None or not slots["start"].any():
            return np.zeros(0, RECORDS[ChunkKind.SPANS])
        if lane not in self._opened:
            if (records := every_record) is None:
                starts = np.sort(slots["start"][slots["start"] != 0])
                first, last, _ = self._file.ranges(ChunkKind.SPANS, lane).T
                holds = np.searchsorted(starts, first) < np.searchsorted(starts, last, "right")
                records = self._file.records(ChunkKind.SPANS, lane, np.flatnonzero(holds).tolist())
            coverage = self._reader.coverage
            self._opened[lane] = open_records(self._file, lane, coverage, records["start"])
        return self._opened[lane]

    @cached_property
    def _numberings(self) -> dict[int, LaneNumbering]:
        return {
            lane: LaneNumbering(self._file.whole, lane, self._open_records(lane, None))
            for lane in self._reader.lanes
        }

    def count(self) -> int:
        return sum(one.count for one in self._numberings.values()) + len(self._reader.device.spans)

    def numbered(self) -> Numbered:
        spans, device = self._fetched, self._reader.device
        if self._is_whole and self._file is self._file.whole:
            return Numbered(np.arange(len(spans)), spans.self_ns, EVER, Flows.of())
        rows, self_ns, first = [], spans.self_ns.copy(), 0
        for lane, numbering in self._numberings.items():
            (records, order), mine = self._records[lane], self._rows[lane]
            rows.append(numbering.rows_of(records["start"][order]) + first)
            self_ns[mine] = numbering.self_ns(records, order, spans.take(mine), mine.start)
            first += numbering.count
        unread_ns = device.spans.start_ns[device.launch_ns >= self._end_ns].min(
            initial=self._end_ns
        )
        return Numbered(
            np.concatenate([*rows, self._work + first]), self_ns, int(unread_ns), Flows.of()
        )

    def samples(self, start_ns: int, end_ns: int) -> Samples:
        return self._reader.read_samples(start_ns, end_ns)

    def allocations(self, start_ns: int, end_ns: int) -> Allocations:
        reader, parts = self._reader, []
        for lane in self._file.lanes(ChunkKind.ALLOCATIONS):
            rows = self._rows.get(lane, slice(0, 0))
            records = reader.records_between(ChunkKind.ALLOCATIONS, lane, start_ns, end_ns)
            span_ns, starts = reader.clock.ns(records["span_start"]), self.start_ns[rows]
            # Of spans that began in the same nanosecond, the last is the innermost.
            span = np.searchsorted(starts, span_ns, "right") - 1
            is_found = (records["span_start"] != 0) & (span >= 0) & (at(starts, span) == span_ns)
            parts.append(
                Allocations.of(
                    len(records),
                    process=reader.number,
                    device=devices_of(reader.events, records["bytes"]),
                    alloc_ns=reader.alloc_ns(records["tick"]),
                    bytes=records["bytes"] & ((1 << 56) - 1),
                    span=np.where(is_found, span + rows.start, NONE),
                    stack=reader.definitions.frames(records["stack"]),
                )
            )
        allocations = Allocations.drained(parts)
        sort_by(allocations.alloc_ns, *vars(allocations).values())
        sort_by(allocations.device, *vars(allocations).values())
        return allocations

    @cached_property
    def _outcomes(self) -> Outcomes:
        return Outcomes(self._reader)

    def outcomes(self, start_ns: int, end_ns: int) -> AllocationOutcomes:
        return self._outcomes.between(start_ns, end_ns)
