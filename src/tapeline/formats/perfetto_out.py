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

from tapeline.formats.timeline import Json, Timeline, category_of, drawable, process_title
from tapeline.trace import nesting
from tapeline.trace.events import NONE, Column, Label

_SEQUENCE = 1
_PACKETS_AT_ONCE = 4096  # Perfetto asks that a compressed packet stay under 512 KiB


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
        self._ends = _FlowEnds(timeline)

    def packets(self) -> Iterator[tuple[int | None, bytes]]:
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

    def _nested(self, thread: int, uuid: int, rows: Column) -> Iterator[tuple[int | None, bytes]]:
        """Perfetto keeps the file's order at equal times, so that order states the nesting."""
        spans = self._timeline.spans
        on_track, end = _event(track_uuid=uuid), _end(uuid)
        opened: list[tuple[int, int, bytes]] = []
        for batch in self._timeline.batches(rows):
            parents = spans.parent[batch].tolist()
            for parent, (row, start_ns, end_ns, begin, last) in zip(
                parents, self._spans(thread, batch), strict=True
            ):
                while opened and opened[-1][0] <= start_ns:
                    # A span of no length may lie at the very end of its parent.
                    if end_ns == opened[-1][0] and parent >= opened[-1][1]:
                        break
                    time_ns, _, body = opened.pop()
                    yield time_ns, body
                yield start_ns, begin + on_track
                opened.append((end_ns, row, end + last))
        for time_ns, _, body in reversed(opened):
            yield time_ns, body

    def _overlapping(
        self, thread: int, parent: int, rows: Column
    ) -> Iterator[tuple[int | None, bytes]]:
        """Each goes on a track beneath its thread that is free at the time."""
        free_from: list[tuple[int, int]] = []
        for batch in self._timeline.batches(rows):
            for _, start_ns, end_ns, begin, last in self._spans(thread, batch):
                if free_from and free_from[0][0] <= start_ns:
                    uuid = heapq.heappop(free_from)[1]
                else:
                    uuid = next(self._uuids)
                    yield _track(uuid, parent_uuid=parent, name="overlapping spans")
                heapq.heappush(free_from, (end_ns, uuid))
                yield start_ns, begin + _event(track_uuid=uuid)
                yield end_ns, _end(uuid) + last

    def _spans(self, thread: int, rows: Column) -> Iterator[tuple[int, int, int, bytes, bytes]]:
        """The row, start and end of each, its begin event, and what its end event must add."""
        timeline, spans = self._timeline, self._timeline.spans
        at_begin, at_end = self._ends.among(rows)
        columns = rows, spans.start_ns[rows], spans.end_ns(rows)
        for row, start_ns, end_ns, look, step in zip(
            *(c.tolist() for c in (*columns, timeline.looks(rows), timeline.step[rows])),
            strict=True,
        ):
            begin = self._begin(look, thread) + self._step(step) + at_begin.get(row, b"")
            yield row, start_ns, end_ns, begin + self._new_definitions(), at_end.get(row, b"")

    def _points(
        self, processes: list[int], threads: dict[int, int]
    ) -> Iterator[tuple[int | None, bytes]]:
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
            annotation["legacy_json_value"] = value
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
    def __init__(self, timeline: Timeline) -> None:
        self._spans, flows = timeline.spans, timeline.flows()
        is_forward = self._is_after_source(
            flows.source, flows.target, self._spans.end_ns(flows.target)
        )
        flows = drawable(flows, is_forward, "Perfetto has no arrow back in time.")
        # Where the target was waiting before its source began, the arrow goes to its end.
        starts = self._spans.start_ns[flows.target]
        self._is_late = ~self._is_after_source(flows.source, flows.target, starts)
        self._sorted = []
        for ends in (flows.source, flows.target):
            order = np.argsort(ends, kind="stable")
            self._sorted.append((ends[order], order))

    def _is_after_source(self, source: Column, target: Column, time_ns: Column) -> Column:
        leaves = self._spans.start_ns[source]
        return np.where(time_ns == leaves, target > source, time_ns > leaves)

    def among(self, rows: Column) -> tuple[dict[int, bytes], dict[int, bytes]]:
        """By row, what begin events and end events must add."""
        at_begin: dict[int, bytes] = {}
        at_end: dict[int, bytes] = {}
        for field, (ends, flows) in zip(
            ("flow_ids", "terminating_flow_ids"), self._sorted, strict=True
        ):
            within = slice(*np.searchsorted(ends, [rows[0], rows[-1] + 1]))
            is_late = self._is_late[flows[within]] & (field != "flow_ids")
            for found, chosen in ((at_begin, ~is_late), (at_end, is_late)):
                ids, owners = (flows[within][chosen] + 1).tolist(), ends[within][chosen]
                for row, same in nesting.runs(owners):
                    found[row] = found.get(row, b"") + _event(**{field: ids[same]})
        return at_begin, at_end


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
