"""The end of one process's file, which says where the process is. Its size does not matter."""

from collections.abc import Iterator

import numpy as np

from tapeline.events import NONE, Awaits, Column, SpanFlag, Spans
from tapeline.events.nesting import EVER
from tapeline.readers.tape.chunks import LATEST_CHUNKS
from tapeline.readers.tape.file import joined_records
from tapeline.readers.tape.process import ProcessReader
from tapeline.readers.tape.spans import open_records
from tapeline.schema.layout import AwaitState, ChunkKind

_CHUNKS_AT_ONCE = 8


def latest_spans(reader: ProcessReader) -> Iterator[Spans]:
    """For each lane, the unfinished ones and the last to end."""
    for lane in reader.lanes:
        spans = _with_open(reader, lane, reader.file.records(ChunkKind.SPANS, lane, LATEST_CHUNKS))
        is_kept = spans.has(SpanFlag.UNFINISHED)
        is_kept[np.argsort(np.where(is_kept, NONE, spans.end_ns(slice(None))))[-1:]] = True
        yield spans.only(is_kept)


def latest_with(reader: ProcessReader, is_wanted: Column, depth: int) -> tuple[Spans, int]:
    """As `Events.latest_with`."""
    parts, since_ns = [], -EVER
    for lane in reader.lanes:
        _, last_ticks, counts = reader.file.ranges(ChunkKind.SPANS, lane).T
        first = max(0, len(counts) - 1 - int(np.searchsorted(counts[::-1].cumsum(), depth)))
        if first:
            since_ns = max(since_ns, reader.clock.ns_at(int(last_ticks[:first].max())) + 1)
        batches = (
            reader.file.records(ChunkKind.SPANS, lane, slice(at, at + _CHUNKS_AT_ONCE))
            for at in range(first, max(len(counts), 1), _CHUNKS_AT_ONCE)
        )
        chosen = [one[is_wanted[reader.definitions.labels(one["label"])]] for one in batches]
        spans = _with_open(reader, lane, joined_records(*chosen))
        parts.append(spans.only(is_wanted[spans.label]))
    return Spans.forest(parts), since_ns


def _with_open(reader: ProcessReader, lane: int, finished: Column) -> Spans:
    opened = open_records(reader.file, lane, reader.coverage, finished["start"])
    return reader.spans_from(joined_records(finished, opened), lane)[0]


def awaits(reader: ProcessReader) -> Iterator[Awaits]:
    file, clock = reader.file, reader.clock
    for lane, slots in file.open_spans.items():
        starts = slots["start"][(slots["start"] != 0) & (slots["flags"] & SpanFlag.HAS_OWNER != 0)]
        for sampler in file.lanes(ChunkKind.AWAITS) if len(starts) else ():
            since_ns = clock.ns_at(int(starts.min()))
            records = reader.records_between(ChunkKind.AWAITS, sampler, since_ns, EVER)[::-1]
            records = records[(records["lane"] == lane) & np.isin(records["span_start"], starts)]
            records = records[np.unique(records["span_start"], return_index=True)[1]]
            records = records[records["state"] != AwaitState.UNKNOWN]
            yield Awaits.of(
                thread=reader.threads_at(lane, records["span_start"]),
                span_start_ns=clock.ns(records["span_start"]),
                since_ns=clock.ns(records["since"]),
                stack=reader.definitions.frames(records["stack"]),
                state=records["state"],
            )
