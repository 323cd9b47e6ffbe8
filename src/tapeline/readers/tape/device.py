"""A process's device work, and its links to the host. `native/gpu/format.h` defines the records."""

import copy
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.recfunctions import repack_fields

from tapeline.events import (
    NONE,
    Column,
    Events,
    Flows,
    Health,
    Process,
    SpanFlag,
    Spans,
    Thread,
    nesting,
)
from tapeline.events.kinds import FLOW_KINDS, FlowKind, Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import RECORDS, TapeFile, joined_records
from tapeline.readers.tape.history import HistoryIndex
from tapeline.readers.tape.notes import Definitions
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import ChunkKind

_DEVICE_SHIFT = 56
_LONGEST_NS = 1 << 56
# Two clocks can put work a little before its launch. An id takes far longer to come round again.
_SKEW_NS = 1_000_000_000


class DeviceWork:
    """Reads one process's kernels, copies and fills, and finds what launched each."""

    def __init__(
        self,
        events: Events,
        process: Process,
        file: TapeFile,
        notes: Definitions,
        clock: Clock,
        history: HistoryIndex | None,
    ) -> None:
        self._history = history
        self._events, self._process, self._file = events, process, file
        self._notes, self._clock, self._skipped = notes, clock, NO_INTERVALS
        self._threads = {
            identifier: events.threads.add(
                Thread(process.process, stream, f"stream {stream}", device, stream)
            )
            for identifier, (device, stream) in notes.streams.items()
        }
        # A ring drops launches by design, and a live file is too large to go through each time.
        if self._threads and not (file.kept_from or file.is_live) and (count := self._orphans()):
            message = "Device work has no line or module, because its launch was not seen."
            events.health.append(Health(process.process, HealthCode.NO_LAUNCH, count, message))

    def less(self, events: Events, file: TapeFile, skipped: Intervals) -> Self:
        """Without the work that began in the skipped times."""
        part = copy.copy(self)
        for name in ("_all", "launch_ns"):
            vars(part).pop(name, None)
        part._events, part._file, part._skipped = events, file, skipped
        return part

    def _batches(self, kind: ChunkKind) -> Iterator[Column]:
        for lane in self._file.lanes(kind):
            yield from self._file.batches(kind, lane)

    def _orphans(self) -> int:
        wanted = [
            one["launcher"][one["launcher_start"] == 0] for one in self._batches(ChunkKind.WORK)
        ]
        if not any(map(len, wanted)):
            return 0
        return int(np.isin(np.concatenate(wanted), self._every_call()[0], invert=True).sum())

    def _times(self, records: Column) -> tuple[Column, Column]:
        """The start and the duration of each."""
        since_start = records["start_ns"] - self._file.start.monotonic_ns
        start_ns = since_start.clip(-_LONGEST_NS, _LONGEST_NS) + self._clock.offset_ns
        return start_ns, records["duration_ns"].clip(0, _LONGEST_NS)

    def _records(self) -> Column:
        records = joined_records(
            np.zeros(0, RECORDS[ChunkKind.WORK]), *self._batches(ChunkKind.WORK)
        )
        if not self._history or not self._process.slow_steps:
            return records
        # Work near the edge of a slow step was copied with each step that it belongs to.
        copied, horizon_ns = np.unique(self._history.device_work()), self._process.horizon_ns
        return joined_records(
            copied[np.add(*self._times(copied)) < horizon_ns],
            records[np.add(*self._times(records)) >= horizon_ns],
        )

    @cached_property
    def _all(self) -> tuple[Spans, Column]:
        """The work, and row for row what its record says of the launch."""
        if not self._threads or not len(records := self._records()):
            return Spans.of(), np.zeros(0, RECORDS[ChunkKind.WORK])
        streams, stream = np.unique(records["stream"], return_inverse=True)
        thread = np.array([self._threads.get(one, NONE) for one in streams.tolist()])[stream]
        start_ns, dur_ns = self._times(records)
        rows = np.flatnonzero((thread != NONE) & (start_ns + dur_ns >= self._process.start_ns))
        rows = rows[self._skipped.index_of(start_ns[rows]) == NONE]
        rows = rows[np.lexsort((start_ns[rows], thread[rows]))]
        spans = Spans.of(
            len(rows),
            thread=thread[rows],
            start_ns=start_ns[rows].clip(0),
            dur_ns=dur_ns[rows],
            self_ns=dur_ns[rows],
            parent=NONE,
            label=self._notes.labels(records["label"][rows]),
        )
        # A graph's kernels, and those launched to overlap, can share a stream's time.
        for _, part in nesting.runs(spans.thread):
            is_overlapped = spans.end_ns(part)[:-1] > spans.start_ns[part][1:]
            spans.flags[part][:-1][is_overlapped] = SpanFlag.OVERLAPS
        return spans, repack_fields(records[["launcher", "launcher_start"]][rows])

    @property
    def spans(self) -> Spans:
        return self._all[0]

    @cached_property
    def launch_ns(self) -> Column:
        """Records come late and in any order, so this is what puts each in a window."""
        spans, launchers = self._all
        found = self._clock.ns(launchers["launcher_start"])
        if (by_call := launchers["launcher_start"] == 0).any():
            link, start_ns = self._every_call()
            call = _calls(link, start_ns, launchers["launcher"][by_call], spans.start_ns[by_call])
            found[by_call] = np.where(call == NONE, spans.start_ns[by_call], at(start_ns, call))
        return found

    def _every_call(self) -> tuple[Column, Column]:
        """The correlation id and start of each call into the runtime."""
        is_call = self._events.labels.are(Kind.RUNTIME)
        slots = (one[one["start"] != 0] for one in self._file.open_spans.values())
        links, starts = [np.zeros(0, np.uint32)], [np.zeros(0, np.int64)]
        for records in itertools.chain(slots, self._batches(ChunkKind.SPANS)):
            calls = records[is_call[self._notes.labels(records["label"])]]
            links.append(calls["link"])
            starts.append(self._clock.ns(calls["start"]))
        return np.concatenate(links), np.concatenate(starts)

    def flows(self, host: Spans, rows: Column) -> Flows:
        """To these rows of the work, which come straight after the host's spans."""
        if not len(rows):
            return Flows.of()
        launchers, work = self._all[1][rows], np.arange(len(rows)) + len(host)
        source, queued_ns = np.full(len(work), NONE), np.zeros(len(work), np.int64)

        by_span = launchers["launcher_start"] != 0
        source[by_span] = self._spans_named(host, launchers[by_span])
        if not by_span.all():
            calls = np.flatnonzero(self._events.labels.are(Kind.RUNTIME)[host.label])
            is_operator = self._events.labels.are(Kind.OPERATOR)[host.label]
            wanted = launchers["launcher"][~by_span], self.spans.start_ns[rows[~by_span]]
            call = at(calls, _calls(host.link[calls], host.start_ns[calls], *wanted), NONE)
            operator = at(nesting.nearest(is_operator, host.parent), call, NONE)
            source[~by_span] = np.where(operator == NONE, call, operator)
            queued_ns[~by_span] = at(host.start_ns, call)
        is_found = source != NONE
        return Flows.of(
            int(is_found.sum()),
            source=source[is_found],
            target=work[is_found],
            kind=FLOW_KINDS.index(FlowKind.LAUNCH),
            queued_ns=queued_ns[is_found],
        )

    def _spans_named(self, host: Spans, launchers: Column) -> Column:
        """The rows of the spans with these tids and starts."""
        found = np.full(len(launchers), NONE)
        start_ns = self._clock.ns(launchers["launcher_start"])
        for thread, rows in nesting.runs(host.thread):
            mine = np.flatnonzero(launchers["launcher"] == self._events.threads[thread].tid)
            row = np.searchsorted(host.start_ns[rows], start_ns[mine], "right") - 1
            is_same = at(host.start_ns[rows], row, NONE) == start_ns[mine]
            found[mine[is_same]] = row[is_same] + rows.start
        return found


def _calls(link: Column, call_ns: Column, correlation: Column, start_ns: Column) -> Column:
    """For each piece of work, the latest call before it with its id. Ids wrap within hours."""

    def keys(ids: Column, times: Column) -> Column:
        return ids.astype(np.int64) << 31 | (times >> 24).clip(0, 2**31 - 1)

    known = keys(link, call_ns)
    order = np.argsort(known, kind="stable")
    latest = np.searchsorted(known[order], keys(correlation, start_ns + _SKEW_NS), "right") - 1
    call = at(order, latest, NONE)
    return np.where(at(link, call) == correlation, call, NONE)


def devices_of(events: Events, sizes: Column) -> Column:
    """From the top byte of allocation records' sizes to indices of `events.devices`."""
    numbers = (sizes >> _DEVICE_SHIFT).astype(np.uint8)
    index = np.zeros(256, np.uint8)
    for number in np.unique(numbers[numbers != 0]).tolist():
        index[number] = events.devices.add(f"cuda:{number - 1}")
    return index[numbers]
