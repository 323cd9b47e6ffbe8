"""Writes Chrome's trace-event JSON, one event to a line."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from tapeline.escaping import printable_json
from tapeline.events import NONE, Column
from tapeline.events.kinds import FLOW_KINDS, Kind
from tapeline.model.steps import Loop
from tapeline.readers.chrome import corrections
from tapeline.units import plural
from tapeline.writers.timeline import (
    BATCH,
    ExportWarning,
    Json,
    Timeline,
    category_of,
    for_perfetto,
    zipped,
)

_MOST_BYTES = 8 << 20  # joined at once, however long the names are
_FRACTIONS_THEN_DUR = np.array([b'.%03d,"dur":' % ns for ns in range(1000)], object)
_FRACTIONS_THEN_END = np.array([b".%03d}" % ns for ns in range(1000)], object)


def chunks(timeline: Timeline) -> Iterator[bytes]:
    header: dict[str, object] = {"tapeline": {"format": 1}, "displayTimeUnit": "ms"}
    epochs = [p.epoch_ns for p in timeline.events.processes if p.epoch_ns is not None]
    if epochs:
        header["baseTimeNanoseconds"] = epochs[0]
    yield orjson.dumps(header)[:-1] + b',"traceEvents":['
    # Every event brings the comma before it. The first is always a name, and goes without.
    yield b"".join(_names(timeline))[1:]
    writer = _SpanWriter(timeline)
    for thread, nested, overlapping in timeline.threads():
        for rows in timeline.batches(nested):
            yield from writer.complete(thread, rows)
        for rows in timeline.batches(overlapping):
            yield from writer.pairs(thread, rows)
    # Flows come after spans, since at equal times Perfetto keeps the file's order.
    yield from _flows(timeline)
    yield from _points(timeline)
    yield b"\n]" + _nesting(timeline) + b"}\n"


def _nesting(timeline: Timeline) -> bytes:
    entries = []
    for thread, nested, overlapping in timeline.threads():
        rows = np.sort(np.append(nested, overlapping), kind="stable")
        if found := corrections.needed_for(timeline.spans, rows):
            entries.append([*timeline.tracks[thread][:2], len(rows), found])
    return b"," + orjson.dumps({corrections.KEY: entries})[1:-1] if entries else b""


class _SpanWriter:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._head = functools.lru_cache(1 << 15)(self._encode_head)

    def complete(self, thread: int, rows: Column) -> Iterator[bytes]:
        """An X event for each span, joined from six columns of text with no loop over spans."""
        spans, place = self._timeline.spans, _place(self._timeline, thread)
        step = self._timeline.step[rows]
        keys, key = np.unique(self._timeline.looks(rows) * 2 + (step != NONE), return_inverse=True)
        heads = [self._head("X", one >> 1, thread, bool(one & 1)) for one in keys.tolist()]
        steps, step = np.unique(step, return_inverse=True)
        middles = [_step(one) + b'},%b,"ts":' % place for one in steps.tolist()]
        start_us, start_ns = np.divmod(spans.start_ns[rows], 1000)
        dur_us, dur_ns = np.divmod(spans.dur_ns[rows], 1000)

        pieces = [b""] * (6 * len(rows))
        pieces[0::6] = np.array(heads, object)[key].tolist()
        pieces[1::6] = np.array(middles, object)[step].tolist()
        pieces[2::6] = _digits(start_us)
        pieces[3::6] = _FRACTIONS_THEN_DUR[start_ns].tolist()
        pieces[4::6] = _digits(dur_us)
        pieces[5::6] = _FRACTIONS_THEN_END[dur_ns].tolist()
        at_once = 6 * min(1024, max(1, _MOST_BYTES // max(map(len, heads))))
        for first in range(0, len(pieces), at_once):
            yield b"".join(pieces[first : first + at_once])

    def pairs(self, thread: int, rows: Column) -> Iterator[bytes]:
        """X events on one thread must nest, so a span that overlaps others is an async pair."""
        timeline, spans = self._timeline, self._timeline.spans
        columns = rows, timeline.looks(rows), timeline.step[rows], spans.start_ns[rows]
        for row, look, step, start, end in zipped(*columns, spans.end_ns(rows)):
            middle = b'},%b,"id2":{"local":"0x%x"},"ts":' % (_place(timeline, thread), row)
            yield self._head("b", look, thread, step != NONE) + _step(step)
            yield b"%b%b}" % (middle, _microseconds(start))
            yield b"%b%b%b}" % (self._head("e", look, thread, False), middle, _microseconds(end))

    def _encode_head(self, phase: str, look: int, thread: int, has_step: bool) -> bytes:
        """An event up to the value of its step, or else up to the end of its args."""
        label, details = self._timeline.describe(look, thread)
        args = {name: _value(value) for name, value in details.items() if phase != "e"}
        if has_step:
            args["step"] = orjson.Fragment(b"")
        return _event(ph=phase, name=label.name, cat=category_of(label), args=args)[:-2]


def _names(timeline: Timeline) -> Iterator[bytes]:
    """An id that had to be changed is kept in the args."""
    for process, pid in zip(timeline.events.processes, timeline.pids, strict=True):
        args = _known(name=process.name, rank=process.rank, host=process.host)
        if (loop := timeline.loops.get(process.process)) and loop.thread in timeline.tracks:
            edges, numbers = _edges(loop)
            args["steps"] = [loop.found_by, timeline.tracks[loop.thread].tid, edges]
            if numbers != list(range(len(numbers))):
                args["step_numbers"] = numbers
        if process.is_worker:
            args["worker"] = True
        if pid != process.pid:
            args["pid"] = _value(process.pid)
        yield _event(ph="M", name="process_name", pid=pid, args=args)
        if process.rank is not None:
            labels = {"labels": f"rank {process.rank}"}
            yield _event(ph="M", name="process_labels", pid=pid, args=labels)
    for index, track in timeline.tracks.items():
        args = _known(name=track.name)
        if track.tid != timeline.events.threads[index].tid:
            args["tid"] = _value(timeline.events.threads[index].tid)
        if args:
            yield _event(ph="M", name="thread_name", pid=track.pid, tid=track.tid, args=args)


def _edges(loop: Loop) -> tuple[list[int], list[int]]:
    """And the number of the step between each two, which for a hole is NONE."""
    edges, numbers = [int(loop.steps.start[0])], []
    for start, end, number in zipped(*loop.steps, loop.numbers):
        if start != edges[-1]:
            edges.append(start)
            numbers.append(NONE)
        edges.append(end)
        numbers.append(number)
    return edges, numbers


def _flows(timeline: Timeline) -> Iterator[bytes]:
    """Each end is a thread and a time, and stands for the innermost span there."""
    spans, flows = timeline.spans, timeline.flows()
    is_lost = timeline.is_async[flows.source] | timeline.is_async[flows.target]
    if is_lost.any():
        message = (
            f"Left out {plural(int(is_lost.sum()), 'flow')}: JSON has no arrow to or from a span "
            "that overlaps others. Export .pftrace to see every flow."
        )
        warnings.warn(message, ExportWarning, stacklevel=1)
        flows = flows.take(~is_lost)
    # Perfetto rejects a flow that ends before it starts, as for a loop that was waiting before its
    # batch was begun. That is turned round, under a kind that claims no direction.
    back = spans.start_ns[flows.target] < spans.start_ns[flows.source]
    flows.source[back], flows.target[back] = flows.target[back], flows.source[back]
    flows.kind[back] += len(FLOW_KINDS)
    kinds = [f'"name":"{kind}","cat":"{kind}"'.encode() for kind in FLOW_KINDS]
    kinds += [f'"name":"{kind}, reversed","cat":"other"'.encode() for kind in FLOW_KINDS]
    places = {thread: _place(timeline, thread) for thread in timeline.tracks}
    pair = (
        b',\n{"ph":"s",%b,"id":%d,%b,"ts":%d.%03d},\n{"ph":"f","bp":"e",%b,"id":%d,%b,"ts":%d.%03d}'
    )
    for first in range(0, len(flows), BATCH):
        batch = flows.take(slice(first, first + BATCH))
        shared = [kinds[k] for k in batch.kind.tolist()], range(first + 1, first + 1 + len(batch))
        columns: list[Any] = []
        for rows in (batch.source, batch.target):
            columns += [*shared, [places[thread] for thread in spans.thread[rows].tolist()]]
            columns += [part.tolist() for part in np.divmod(spans.start_ns[rows], 1000)]
        yield b"".join([pair % values for values in zip(*columns, strict=True)])


def _points(timeline: Timeline) -> Iterator[bytes]:
    for thread, time_ns, label, value in timeline.points():
        pid, tid, _ = timeline.tracks[thread]
        ts = orjson.Fragment(_microseconds(time_ns))
        if label.kind == Kind.MARK:
            args = _known(args=label.args and orjson.Fragment(label.args))
            yield _event(
                ph="i", s="t", name=label.name, cat="mark", pid=pid, tid=tid, ts=ts, **args
            )
        else:
            # JSON has no NaN or infinity, but Perfetto reads them from text.
            args = {"value": value if math.isfinite(value) else str(value)}
            yield _event(ph="C", name=label.name, pid=pid, tid=tid, ts=ts, args=args)


def _event(**fields: object) -> bytes:
    return b",\n" + for_perfetto(printable_json(orjson.dumps(fields)))


def _known(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _value(value: str | int | None) -> object:
    is_too_long = isinstance(value, int) and abs(value) >= 2**63  # for orjson
    return orjson.Fragment(str(value)) if is_too_long or isinstance(value, Json) else value


def _place(timeline: Timeline, thread: int) -> bytes:
    return b'"pid":%d,"tid":%d' % timeline.tracks[thread][:2]


def _step(step: int) -> bytes:
    return b"" if step == NONE else b"%d" % step


def _microseconds(ns: int) -> bytes:
    return b"%d.%03d" % divmod(ns, 1000)


def _digits(numbers: Column) -> list[bytes]:
    """Several times faster than formatting each number in Python."""
    return orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
