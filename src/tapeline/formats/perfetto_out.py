"""Writes Perfetto's protobuf format: track events with interned text, in compressed packets."""

import functools
import heapq
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from tapeline.formats.timeline import (
    Json,
    Timeline,
    category_of,
    for_perfetto,
    process_title,
    zipped,
)
from tapeline.trace import nesting
from tapeline.trace.events import NONE, Column, Flows, Label

_Timed = tuple[int | None, bytes]  # a packet, and the time to put in it

_SEQUENCE = 1
_PACKETS_AT_ONCE = 4096  # a reader unpacks each compressed packet whole


def chunks(timeline: Timeline) -> Iterator[bytes]:
    packets = _Writer(timeline).packets()
    while True:
        batch = Trace()
        add = batch.packet.add
        for time_ns, body in itertools.islice(packets, _PACKETS_AT_ONCE):
            packet = add()
            packet.MergeFromString(body)
            if time_ns is not None:
                packet.timestamp = time_ns
        if not batch.packet:
            return
        compressed = TracePacket(compressed_packets=zlib.compress(batch.SerializeToString(), 1))
        yield Trace(packet=[compressed]).SerializeToString()


class _Writer:
    """Messages merge when their bytes are joined, so each part of a packet is encoded only once."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._uuids = itertools.count(1)
        self._interned: dict[str, dict[str, int]] = defaultdict(dict)
        self._undefined: list[bytes] = []
        self._begin = functools.lru_cache(1 << 15)(self._encode_begin)
        self._step = functools.lru_cache(1 << 10)(self._encode_step)
        self._ends = _FlowEnds(timeline.flows())

    def packets(self) -> Iterator[_Timed]:
        timeline = self._timeline
        yield None, _packet(sequence_flags=TracePacket.SEQ_INCREMENTAL_STATE_CLEARED)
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

    def _nested(self, thread: int, uuid: int, rows: Column) -> Iterator[_Timed]:
        """Perfetto keeps the file's order at equal times, so that order states the nesting."""
        on_track, end = _event(track_uuid=uuid), _end(uuid)
        opened: list[tuple[int, int]] = []
        for row, parent, start_ns, end_ns, begin in self._spans(thread, rows):
            while opened and opened[-1][0] <= start_ns:
                # A span of no length may lie at the very end of its parent.
                if end_ns == opened[-1][0] and parent >= opened[-1][1]:
                    break
                yield opened.pop()[0], end
            yield start_ns, begin + on_track
            opened.append((end_ns, row))
        for end_ns, _ in reversed(opened):
            yield end_ns, end

    def _overlapping(self, thread: int, parent: int, rows: Column) -> Iterator[_Timed]:
        """Each goes on a track beneath its thread that is free at the time."""
        free_from: list[tuple[int, int]] = []
        for _, _, start_ns, end_ns, begin in self._spans(thread, rows):
            if free_from and free_from[0][0] <= start_ns:
                uuid = heapq.heappop(free_from)[1]
            else:
                uuid = next(self._uuids)
                yield _track(uuid, parent_uuid=parent, name="overlapping spans")
            heapq.heappush(free_from, (end_ns, uuid))
            yield start_ns, begin + _event(track_uuid=uuid)
            yield end_ns, _end(uuid)

    def _spans(self, thread: int, rows: Column) -> Iterator[tuple[int, int, int, int, bytes]]:
        """The row, parent, start and end of each, and its begin event but for the track."""
        timeline, spans = self._timeline, self._timeline.spans
        for batch in timeline.batches(rows):
            flows = self._ends.among(batch)
            times = spans.start_ns[batch], spans.end_ns(batch)
            columns = batch, spans.parent[batch], timeline.looks(batch), timeline.step[batch]
            for row, parent, look, step, start_ns, end_ns in zipped(*columns, *times):
                begin = self._begin(look, thread) + self._step(step) + flows.get(row, b"")
                yield row, parent, start_ns, end_ns, begin + self._new_definitions()

    def _points(self, processes: list[int], threads: dict[int, int]) -> Iterator[_Timed]:
        counters: dict[tuple[int, str], int] = {}
        for thread, time_ns, label, value in self._timeline.points():
            if label.kind == "mark":
                details: dict[str, str | int] = {"args": Json(label.args)} if label.args else {}
                mark = self._named(TrackEvent.TYPE_INSTANT, label, details)
                yield time_ns, mark + _event(track_uuid=threads[thread]) + self._new_definitions()
                continue
            key = processes[self._timeline.events.threads[thread].process], label.name
            if key not in counters:
                counters[key] = next(self._uuids)
                yield _track(counters[key], parent_uuid=key[0], name=label.name, counter={})
            event = TrackEvent(
                type=TrackEvent.TYPE_COUNTER, track_uuid=counters[key], double_counter_value=value
            )
            yield time_ns, _packet(track_event=event)

    def _encode_begin(self, look: int, thread: int) -> bytes:
        return self._named(TrackEvent.TYPE_SLICE_BEGIN, *self._timeline.describe(look, thread))

    def _encode_step(self, step: int) -> bytes:
        return b"" if step == NONE else _event(debug_annotations=[self._annotation("step", step)])

    def _named(self, kind: int, label: Label, details: dict[str, str | int]) -> bytes:
        event = TrackEvent(
            type=kind,
            name_iid=self._intern("event_names", label.name),
            category_iids=[self._intern("event_categories", category_of(label))],
            debug_annotations=[self._annotation(*detail) for detail in details.items()],
        )
        return _packet(track_event=event, sequence_flags=TracePacket.SEQ_NEEDS_INCREMENTAL_STATE)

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
            self._undefined.append(_part(interned_data={table: [{"iid": known[text], **entry}]}))
        return known[text]

    def _new_definitions(self) -> bytes:
        """They go in the packet that first uses them."""
        if not self._undefined:
            return b""
        definitions, self._undefined = self._undefined, []
        return b"".join(definitions)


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
        return {row: _event(flow_ids=found[same]) for row, same in nesting.runs(owners[is_here])}


def _part(**fields: object) -> bytes:
    return TracePacket(**fields).SerializeToString()


def _packet(**fields: object) -> bytes:
    return _part(trusted_packet_sequence_id=_SEQUENCE, **fields)


def _event(**fields: object) -> bytes:
    return _part(track_event=fields)


def _end(uuid: int) -> bytes:
    return _packet(track_event={"type": TrackEvent.TYPE_SLICE_END, "track_uuid": uuid})


def _track(uuid: int, **fields: object) -> tuple[None, bytes]:
    return None, _packet(track_descriptor={"uuid": uuid, **fields})
