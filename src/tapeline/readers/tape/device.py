"""A process's device work, and its links to the host. `native/gpu/format.h` defines the records."""

import itertools
from collections.abc import Iterator

import numpy as np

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
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import TapeFile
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
        self, events: Events, process: Process, file: TapeFile, notes: Definitions, clock: Clock
    ) -> None:
        self._events, self._process, self._file = events, process, file
        self._notes, self._clock = notes, clock
        self._launchers: Column = np.zeros(0)  # of the work that has been read, row for row
        self._threads = {
            identifier: events.threads.add(
                Thread(process.process, stream, f"stream {stream}", device, stream)
            )
            for identifier, (device, stream) in notes.streams.items()
        }
        # A ring drops launches by design, and a live file is too large to go through each time.
        if self._threads and not (file.horizon or file.is_live) and (count := self._orphans()):
            message = "Device work has no line or module, because its launch was not seen."
            events.health.append(Health(process.process, HealthCode.NO_LAUNCH, count, message))

    def _batches(self, kind: ChunkKind) -> Iterator[Column]:
        for lane in self._file.lanes(kind):
            yield from self._file.batches(kind, lane)

    def _orphans(self) -> int:
        wanted = [
            one["launcher"][one["launcher_start"] == 0] for one in self._batches(ChunkKind.WORK)
        ]
        if not any(map(len, wanted)):
            return 0
        is_call = self._events.labels.are(Kind.RUNTIME)
        batches = itertools.chain(self._file.open_spans.values(), self._batches(ChunkKind.SPANS))
        seen = [one["link"][is_call[self._notes.labels(one["label"])]] for one in batches]
        return int(np.isin(np.concatenate(wanted), np.concatenate([*seen, []]), invert=True).sum())

    def read_spans(self, first_row: int) -> Spans:
        """`first_row` is that of the first of these. The process's other spans come just before."""
        self._first_row = first_row
        if not self._threads or not self._file.count(ChunkKind.WORK):
            return Spans.of()
        records = np.concatenate(list(self._batches(ChunkKind.WORK)))
        streams, stream = np.unique(records["stream"], return_inverse=True)
        thread = np.array([self._threads.get(one, NONE) for one in streams.tolist()])[stream]
        since_start = records["start_ns"] - self._file.start.monotonic_ns
        start_ns = since_start.clip(-_LONGEST_NS, _LONGEST_NS) + self._clock.offset_ns
        dur_ns = records["duration_ns"].clip(0, _LONGEST_NS)
        rows = np.flatnonzero((thread != NONE) & (start_ns + dur_ns >= self._process.start_ns))
        rows = rows[np.lexsort((start_ns[rows], thread[rows]))]
        self._launchers = records[["launcher", "launcher_start"]][rows]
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
        return spans

    def read_flows(self, spans: Spans) -> Flows:
        if not len(self._launchers):
            return Flows.of()
        is_ours = np.array([one.process == self._process.process for one in self._events.threads])
        first = int(is_ours[spans.thread].argmax())
        host = spans.take(slice(first, self._first_row))
        work = np.arange(len(self._launchers)) + self._first_row
        source, queued_ns = np.full(len(work), NONE), np.zeros(len(work), np.int64)

        by_span = self._launchers["launcher_start"] != 0
        source[by_span] = self._spans_named(host, self._launchers[by_span])
        if not by_span.all():
            is_call = self._events.labels.are(Kind.RUNTIME)[host.label]
            is_operator = self._events.labels.are(Kind.OPERATOR)[host.label]
            correlation = self._launchers["launcher"][~by_span]
            call = _calls(host, is_call, correlation, spans.start_ns[work[~by_span]])
            parent = np.where(host.parent == NONE, NONE, host.parent - first)
            operator = nesting.at(nesting.nearest(is_operator, parent), call, NONE)
            source[~by_span] = np.where(operator == NONE, call, operator)
            queued_ns[~by_span] = nesting.at(host.start_ns, call)
        is_found = source != NONE
        return Flows.of(
            int(is_found.sum()),
            source=source[is_found] + first,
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
            is_same = nesting.at(host.start_ns[rows], row, NONE) == start_ns[mine]
            found[mine[is_same]] = row[is_same] + rows.start
        return found


def _calls(host: Spans, is_call: Column, correlation: Column, start_ns: Column) -> Column:
    """For each piece of work, the latest call before it with its id. Ids wrap within hours."""

    def keys(ids: Column, times: Column) -> Column:
        return ids.astype(np.int64) << 31 | (times >> 24).clip(0, 2**31 - 1)

    calls = np.flatnonzero(is_call)
    known = keys(host.link[calls], host.start_ns[calls])
    order = np.argsort(known, kind="stable")
    latest = np.searchsorted(known[order], keys(correlation, start_ns + _SKEW_NS), "right") - 1
    call = nesting.at(calls[order], latest, NONE)
    return np.where(nesting.at(host.link, call) == correlation, call, NONE)


def devices_of(events: Events, sizes: Column) -> Column:
    """From the top byte of allocation records' sizes to indices of `events.devices`."""
    numbers = (sizes >> _DEVICE_SHIFT).astype(np.uint8)
    index = np.zeros(256, np.uint8)
    for number in np.unique(numbers[numbers != 0]).tolist():
        index[number] = events.devices.add(f"cuda:{number - 1}")
    return index[numbers]
