"""Writes Perfetto's protobuf format: track events with interned text, in compressed packets.

The schema's own classes encode all that is rare or repeats. They are too slow to run for each span,
so its packets are put together here, from the fact that fields may be encoded apart and joined.
"""

import functools
import heapq
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from tapeline.events import NONE, Column, Columns, Int64s, Label, nesting
from tapeline.events.kinds import Kind
from tapeline.model.sheets import Listed, Sheet
from tapeline.writers.timeline import (
    Json,
    Timeline,
    batches,
    category_of,
    for_perfetto,
    process_title,
    zipped,
)

_SEQUENCE: dict[str, Any] = {
    "trusted_packet_sequence_id": 1,
    "sequence_flags": TracePacket.SEQ_NEEDS_INCREMENTAL_STATE,
}
_PACKETS_AT_ONCE = 4096  # a reader unpacks each compressed packet whole
_STAMP_BYTES = 10


def chunks(timeline: Timeline) -> Iterator[bytes]:
    yield _packet(sequence_flags=TracePacket.SEQ_INCREMENTAL_STATE_CLEARED)
    writer = _Writer(timeline)
    packets = writer.packets()
    while batch := b"".join(itertools.islice(packets, _PACKETS_AT_ONCE)):
        compressed = zlib.compress(writer.new_definitions() + batch, 1)
        yield Trace(packet=[{"compressed_packets": compressed}]).SerializeToString()


class _Writer:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._uuids = itertools.count(1)
        self._interned: dict[str, dict[str, int]] = defaultdict(dict)
        self._undefined: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._begin = functools.lru_cache(1 << 15)(self._encode_begin)
        self._step = functools.lru_cache(1 << 10)(self._encode_step)
        self._flow_ends = _FlowEnds(timeline.sheets("finding the flows"))
        self._threads: dict[int, int] = {}  # the track of each
        # By thread: the end time, id and encoded end of each span that is open; and the tracks for
        # those that overlap, each after the time at which it is free.
        self._opened: dict[int, list[tuple[int, int, bytes]]] = defaultdict(list)
        self._beneath: dict[int, list[tuple[int, bytes, bytes]]] = defaultdict(list)

    def packets(self) -> Iterator[bytes]:
        timeline = self._timeline
        processes = [next(self._uuids) for _ in timeline.pids]
        for process, pid in zip(timeline.events.processes, timeline.pids, strict=True):
            described = {"pid": pid, "process_name": process_title(process)}
            labels = [process.host] if process.host else []
            yield _track(processes[process.process], process=described | {"process_labels": labels})
        for sheet in timeline.sheets():
            for thread, (pid, tid, name) in timeline.new_tracks(sheet):
                uuid = self._threads[thread] = next(self._uuids)
                yield _track(uuid, thread={"pid": pid, "tid": tid, "thread_name": name})
            self._flow_ends.turn_to(sheet)
            for thread, is_overlapping, spans in batches(sheet):
                yield from (self._overlapping if is_overlapping else self._nested)(thread, spans)
            del sheet  # before the next is read
        for thread, opened in self._opened.items():
            _, end = _track_events(self._threads[thread])
            yield from (end + ends for _, _, ends in reversed(opened))
        yield from self._points(processes)

    def new_definitions(self) -> bytes:
        """A packet of the texts interned since the last call. It must come before their use."""
        undefined, self._undefined = self._undefined, defaultdict(list)
        return _packet(interned_data=undefined) if undefined else b""

    def _nested(self, thread: int, spans: Listed) -> Iterator[bytes]:
        """Perfetto keeps the file's order at equal times, so that order states the nesting."""
        (on_track, end), opened = _track_events(self._threads[thread]), self._opened[thread]
        for row, parent, start_ns, end_ns, begin, starts, ends in self._spans(thread, spans):
            while opened and opened[-1][0] <= start_ns:
                # A span of no length may lie at the very end of its parent.
                if end_ns == opened[-1][0] and parent >= opened[-1][1]:
                    break
                yield end + opened.pop()[2]
            yield b"".join((_header(len(begin) + len(on_track)), begin, on_track, starts))
            opened.append((end_ns, row, ends))

    def _overlapping(self, thread: int, spans: Listed) -> Iterator[bytes]:
        """Each goes on a track beneath its thread that is free at the time."""
        parent, tracks = self._threads[thread], self._beneath[thread]
        for _, _, start_ns, end_ns, begin, starts, ends in self._spans(thread, spans):
            if tracks and tracks[0][0] <= start_ns:
                _, on_track, end = heapq.heappop(tracks)
            else:
                uuid = next(self._uuids)
                on_track, end = _track_events(uuid)
                yield _track(uuid, parent_uuid=parent, name="overlapping spans")
            heapq.heappush(tracks, (end_ns, on_track, end))
            yield b"".join(
                (_header(len(begin) + len(on_track)), begin, on_track, starts, end, ends)
            )

    def _spans(self, thread: int, spans: Listed) -> Iterator[tuple[Any, ...]]:
        """Id, parent, start and end; the begin event but for its track; both times, encoded."""
        flows = self._flow_ends.among(spans.id)
        begins = [
            self._begin(look, thread) + self._step(step) + flows.get(row, b"")
            for row, look, step in zipped(spans.id, self._timeline.looks(spans), spans.step)
        ]
        times = spans.start_ns, spans.end_ns(slice(None))
        numbers = (column.tolist() for column in (spans.id, spans.parent_id, *times))
        return zip(*numbers, begins, *map(_stamps, times), strict=True)

    def _points(self, processes: list[int]) -> Iterator[bytes]:
        counters: dict[tuple[int, str], int] = {}
        for thread, time_ns, label, value in self._timeline.points():
            if label.kind == Kind.MARK:
                details: dict[str, str | int] = {"args": Json(label.args)} if label.args else {}
                event = self._named(TrackEvent.TYPE_INSTANT, label, details)
                event.track_uuid = self._threads[thread]
            else:
                key = processes[self._timeline.events.threads[thread].process], label.name
                if key not in counters:
                    counters[key] = next(self._uuids)
                    yield _track(counters[key], parent_uuid=key[0], name=label.name, counter={})
                event = TrackEvent(type=TrackEvent.TYPE_COUNTER, double_counter_value=value)
                event.track_uuid = counters[key]
            yield _packet(timestamp=time_ns, track_event=event)

    def _encode_begin(self, look: int, thread: int) -> bytes:
        label, details = self._timeline.describe(look, thread)
        return self._named(TrackEvent.TYPE_SLICE_BEGIN, label, details).SerializeToString()

    def _encode_step(self, step: int) -> bytes:
        return b"" if step == NONE else _fields(debug_annotations=[self._annotation("step", step)])

    def _named(self, kind: Any, label: Label, details: dict[str, str | int]) -> Any:
        return TrackEvent(
            type=kind,
            name_iid=self._intern("event_names", label.name),
            category_iids=[self._intern("event_categories", category_of(label))],
            debug_annotations=[self._annotation(*detail) for detail in details.items()],
        )

    def _annotation(self, name: str, value: str | int) -> dict[str, Any]:
        annotation: dict[str, Any] = {"name_iid": self._intern("debug_annotation_names", name)}
        if name == "args":
            annotation["legacy_json_value"] = for_perfetto(str(value).encode())
        elif isinstance(value, str):
            annotation["string_value_iid"] = self._intern("debug_annotation_string_values", value)
        elif isinstance(value, bool):
            annotation["bool_value"] = value
        else:
            annotation["int_value" if abs(value) < 2**63 else "double_value"] = value
        return annotation

    def _intern(self, table: str, text: str) -> int:
        known = self._interned[table]
        if text not in known:
            known[text] = len(known) + 1
            entry = {"str": text.encode()} if table.endswith("values") else {"name": text}
            self._undefined[table].append({"iid": known[text], **entry})
        return known[text]


@dataclass
class _Ends(Columns):
    span: Int64s
    flow: Int64s


class _FlowEnds:
    """Perfetto joins the two spans that have a flow's id, from the earlier to the later.

    Where a flow is found only after one of its spans has been written, a first pass notes that end.
    """

    def __init__(self, sheets: Iterable[Sheet]) -> None:
        self._count = 0
        late = _Ends.drained(list(map(functools.partial(self._ends_in, is_late=True), sheets)))
        self._late = late.take(np.argsort(late.span, kind="stable"))
        self._count, self._due, self._later = 0, _Ends.of(), _Ends.of()

    def _ends_in(self, sheet: Sheet, is_late: bool) -> _Ends:
        _, source, target = sheet.links
        flows = np.arange(len(source)) + self._count + 1
        self._count += len(flows)
        found = _Ends(np.append(source.id, target.id), np.tile(flows, 2))
        return found.take((np.append(source.start_ns, target.start_ns) < sheet.start_ns) == is_late)

    def turn_to(self, sheet: Sheet) -> None:
        ids = sheet.spans.id[sheet.is_new]
        first, last = (np.searchsorted(self._late.span, ids, side) for side in ("left", "right"))
        late = self._late.take(nesting.ranges(first, last - first)[1])
        ends = _Ends.joined([self._later, self._ends_in(sheet, is_late=False), late])
        ends = ends.take(np.argsort(ends.span, kind="stable"))
        is_due = nesting.find_rows(ids, ends.span) != NONE
        self._due, self._later = ends.take(is_due), ends.take(~is_due)

    def among(self, ids: Column) -> dict[int, bytes]:
        """By id, what the begin event must add."""
        ends = self._due.take(slice(*np.searchsorted(self._due.span, [ids.min(), ids.max() + 1])))
        ends = ends.take(np.isin(ends.span, ids))
        flows = ends.flow.tolist()
        return {span: _fields(flow_ids=flows[same]) for span, same in nesting.runs(ends.span)}


def _packet(**fields: object) -> bytes:
    return Trace(packet=[_SEQUENCE | fields]).SerializeToString()


def _track(uuid: int, **fields: object) -> bytes:
    return _packet(track_descriptor={"uuid": uuid, **fields})


def _fields(**fields: Any) -> bytes:
    return TrackEvent(**fields).SerializeToString()


def _track_events(uuid: int) -> tuple[bytes, bytes]:
    """The field that puts an event on a track, and the packet of an end there but for its time."""
    end = _fields(type=TrackEvent.TYPE_SLICE_END, track_uuid=uuid)
    return _fields(track_uuid=uuid), _header(len(end)) + end


@functools.lru_cache(1024)
def _header(event_bytes: int) -> bytes:
    """The start of a packet that goes on with a track event of this length, and then its time."""
    opening = TracePacket(**_SEQUENCE).SerializeToString()
    opening += _prefix(TracePacket.TRACK_EVENT_FIELD_NUMBER, event_bytes)
    return _prefix(Trace.PACKET_FIELD_NUMBER, len(opening) + event_bytes + _STAMP_BYTES) + opening


def _prefix(field: int, length: int) -> bytes:
    """What comes before a nested message. A varint may be padded, here to Perfetto's four bytes."""
    return bytes([field << 3 | 2]) + _varints(np.array([length]), 4).tobytes()


def _stamps(times_ns: Column) -> list[bytes]:
    """Timestamp fields, all of one length."""
    stamps = np.full((len(times_ns), _STAMP_BYTES), TracePacket.TIMESTAMP_FIELD_NUMBER << 3, "u1")
    stamps[:, 1:] = _varints(times_ns, _STAMP_BYTES - 1)
    return stamps.view(f"V{_STAMP_BYTES}").ravel().tolist()


def _varints(numbers: Column, width: int) -> Column:
    groups = (numbers[:, None] >> 7 * np.arange(width)).astype(np.uint8) | np.uint8(0x80)
    groups[:, -1] &= 0x7F
    return groups
