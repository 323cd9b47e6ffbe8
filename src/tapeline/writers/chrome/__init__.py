"""A timeline as Chrome JSON, in the dialect that tapeline reads back whole."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
import orjson

from tapeline.events import NONE, Column
from tapeline.events.kinds import FLOW_KINDS, FlowKind
from tapeline.model.units import Loop
from tapeline.readers.chrome import corrections
from tapeline.units import plural
from tapeline.writers.chrome import names, text
from tapeline.writers.timeline import (
    BATCH,
    ExportWarning,
    Timeline,
    category_of,
    zipped,
)


def chunks(timeline: Timeline) -> Iterator[bytes]:
    header: dict[str, object] = {"tapeline": {"format": 1}, "displayTimeUnit": "ms"}
    epochs = [p.epoch_ns for p in timeline.events.processes if p.epoch_ns is not None]
    if epochs:
        header["baseTimeNanoseconds"] = epochs[0]
    return text.document(orjson.dumps(header), _events(timeline), _nesting(timeline))


def _events(timeline: Timeline) -> Iterator[bytes]:
    yield b"".join(_names(timeline))
    writer = _SpanWriter(timeline)
    for thread, nested, overlapping in timeline.threads():
        for rows in timeline.batches(nested):
            yield from writer.complete(thread, rows)
        for rows in timeline.batches(overlapping):
            yield from writer.pairs(thread, rows)
    # Flows come after spans, since at equal times Perfetto keeps the file's order.
    yield from _flows(timeline)
    yield from _points(timeline)


def _nesting(timeline: Timeline) -> dict[str, object]:
    entries = []
    for thread, nested, overlapping in timeline.threads():
        rows = np.sort(np.append(nested, overlapping), kind="stable")
        if found := corrections.needed_for(timeline.spans, rows):
            entries.append([*timeline.tracks[thread][:2], len(rows), found])
    return {corrections.KEY: entries} if entries else {}


class _SpanWriter:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._head = functools.lru_cache(1 << 15)(self._encode_head)

    def complete(self, thread: int, rows: Column) -> Iterator[bytes]:
        spans, place = self._timeline.spans, _place(self._timeline, thread)
        step = self._timeline.step[rows]
        keys, key = np.unique(self._timeline.looks(rows) * 2 + (step != NONE), return_inverse=True)
        heads = [self._head("X", one >> 1, thread, bool(one & 1)) for one in keys.tolist()]
        steps, step = np.unique(step, return_inverse=True)
        middles = [text.middle(_step(one), place) for one in steps.tolist()]
        return text.complete_events(
            np.array(heads, object)[key].tolist(),
            np.array(middles, object)[step].tolist(),
            spans.start_ns[rows],
            spans.dur_ns[rows],
        )

    def pairs(self, thread: int, rows: Column) -> Iterator[bytes]:
        """X events on one thread must nest, so a span that overlaps others is an async pair."""
        timeline, spans = self._timeline, self._timeline.spans
        columns = rows, timeline.looks(rows), timeline.step[rows], spans.start_ns[rows]
        for row, look, step, start, end in zipped(*columns, spans.end_ns(rows)):
            pair = _place(timeline, thread), b'"0x%x"' % row
            yield self._head("b", look, thread, step != NONE) + _step(step)
            yield text.end_of_pair(*pair, start)
            yield self._head("e", look, thread, False) + text.end_of_pair(*pair, end)

    def _encode_head(self, phase: str, look: int, thread: int, has_step: bool) -> bytes:
        """An event up to the value of its step, or else up to the end of its args."""
        label, details = self._timeline.describe(look, thread)
        args = {} if phase == "e" else text.arguments(details)
        if has_step:
            args["step"] = text.LEFT_OPEN
        return text.head(phase, label.name, category_of(label), args)


def _names(timeline: Timeline) -> Iterator[bytes]:
    for process, pid in zip(timeline.events.processes, timeline.pids, strict=True):
        steps: dict[str, object] = {}
        if (loop := timeline.loops.get(process.process)) and loop.thread in timeline.tracks:
            edges, numbers = _edges(loop)
            steps["steps"] = [loop.found_by, timeline.tracks[loop.thread].tid, edges]
            if numbers != list(range(len(numbers))):
                steps["step_numbers"] = numbers
        about = process.name, process.rank, process.host, process.is_worker
        yield from names.of_process(pid, process.pid, *about, steps)
    for index, track in timeline.tracks.items():
        yield from names.of_thread(track, timeline.events.threads[index].tid)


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
    titles = [text.flow_title(kind, kind) for kind in FLOW_KINDS]
    titles += [text.flow_title(f"{kind}, reversed", FlowKind.OTHER) for kind in FLOW_KINDS]
    places = {thread: _place(timeline, thread) for thread in timeline.tracks}
    for first in range(0, len(flows), BATCH):
        batch = flows.take(slice(first, first + BATCH))
        starts, ends = (
            text.flow_ends(
                [titles[kind] for kind in batch.kind.tolist()],
                range(first + 1, first + 1 + len(batch)),
                [places[thread] for thread in spans.thread[rows].tolist()],
                spans.start_ns[rows],
                is_start=rows is batch.source,
            )
            for rows in (batch.source, batch.target)
        )
        yield b"".join(map(bytes.__add__, starts, ends))


def _points(timeline: Timeline) -> Iterator[bytes]:
    for thread, time_ns, label, value in timeline.points():
        pid, tid, _ = timeline.tracks[thread]
        yield text.point(label, value, pid, tid, time_ns)


def _place(timeline: Timeline, thread: int) -> bytes:
    return text.place(*timeline.tracks[thread][:2])


def _step(step: int) -> bytes:
    return b"" if step == NONE else b"%d" % step
