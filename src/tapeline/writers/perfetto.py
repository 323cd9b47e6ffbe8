"""Writes Perfetto's protobuf format: track events with interned text, in compressed packets.

The schema's own classes encode all that is rare or repeats. They are too slow to run for each span,
so its packets are put together here, from the fact that fields may be encoded apart and joined.
"""

import functools
import heapq
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from tapeline.events import NONE, Column, Flows, Label, nesting
from tapeline.events.kinds import Kind
from tapeline.writers.timeline import (
    Json,
    Timeline,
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
        self._flow_ends = _FlowEnds(timeline.flows())

    def packets(self) -> Iterator[bytes]:
        timeline = self._timeline
        processes = [next(self._uuids) for _ in timeline.pids]
        for process, pid in zip(timeline.events.processes, timeline.pids, strict=True):
            described = {"pid": pid, "process_name": process_title(process)}
            labels = [process.host] if process.host else []
            yield _track(processes[process.process], process=described | {"process_labels": labels})
        threads = {thread: next(self._uuids) for thread in timeline.tracks}
        for thread, (pid, tid, name) in timeline.tracks.items():
            yield _track(threads[thread], thread={"pid": pid, "tid": tid, "thread_name": name})
        for thread, nested, overlapping in timeline.threads():
            yield from self._nested(thread, threads[thread], nested)
            yield from self._overlapping(thread, threads[thread], overlapping)
        yield from self._points(processes, threads)

    def new_definitions(self) -> bytes:
        """A packet of the texts interned since the last call. It must come before their use."""
        undefined, self._undefined = self._undefined, defaultdict(list)
        return _packet(interned_data=undefined) if undefined else b""

    def _nested(self, thread: int, uuid: int, rows: Column) -> Iterator[bytes]:
        """Perfetto keeps the file's order at equal times, so that order states the nesting."""
        on_track, end = _track_events(uuid)
        opened: list[tuple[int, int, bytes]] = []
        for row, parent, start_ns, end_ns, begin, starts, ends in self._spans(thread, rows):
            while opened and opened[-1][0] <= start_ns:
                # A span of no length may lie at the very end of its parent.
                if end_ns == opened[-1][0] and parent >= opened[-1][1]:
                    break
                yield end + opened.pop()[2]
            yield b"".join((_header(len(begin) + len(on_track)), begin, on_track, starts))
            opened.append((end_ns, row, ends))
        for _, _, ends in reversed(opened):
            yield end + ends

    def _overlapping(self, thread: int, parent: int, rows: Column) -> Iterator[bytes]:
        """Each goes on a track beneath its thread that is free at the time."""
        tracks: list[tuple[int, bytes, bytes]] = []  # first the time at which each is free
        for _, _, start_ns, end_ns, begin, starts, ends in self._spans(thread, rows):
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

    def _spans(self, thread: int, rows: Column) -> Iterator[tuple[Any, ...]]:
        """Row, parent, start and end; the begin event but for its track; both times, encoded."""
        timeline, spans = self._timeline, self._timeline.spans
        for batch in timeline.batches(rows):
            flows = self._flow_ends.among(batch)
            begins = [
                self._begin(look, thread) + self._step(step) + flows.get(row, b"")
                for row, look, step in zipped(batch, timeline.looks(batch), timeline.step[batch])
            ]
            times = spans.start_ns[batch], spans.end_ns(batch)
            numbers = (column.tolist() for column in (batch, spans.parent[batch], *times))
            yield from zip(*numbers, begins, *map(_stamps, times), strict=True)

    def _points(self, processes: list[int], threads: dict[int, int]) -> Iterator[bytes]:
        counters: dict[tuple[int, str], int] = {}
        for thread, time_ns, label, value in self._timeline.points():
            if label.kind == Kind.MARK:
                details: dict[str, str | int] = {"args": Json(label.args)} if label.args else {}
                event = self._named(TrackEvent.TYPE_INSTANT, label, details)
                event.track_uuid = threads[thread]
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


class _FlowEnds:
    """Perfetto joins the two spans that have a flow's id, from the earlier to the later."""

    def __init__(self, flows: Flows) -> None:
        rows = np.concatenate([flows.source, flows.target])
        order = np.argsort(rows, kind="stable")
        self._rows, self._ids = rows[order], np.tile(np.arange(1, len(flows) + 1), 2)[order]

    def among(self, rows: Column) -> dict[int, bytes]:
        """By row, what the begin event must add."""
        within = slice(*np.searchsorted(self._rows, [rows[0], rows[-1] + 1]))
        owners, ids = self._rows[within], self._ids[within]
        is_here = np.isin(owners, rows)
        found = ids[is_here].tolist()
        return {row: _fields(flow_ids=found[same]) for row, same in nesting.runs(owners[is_here])}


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
