"""A timeline as Chrome JSON, in the dialect that tapeline reads back whole."""

import functools
import warnings
from collections.abc import Iterator

import numpy as np
import orjson

from tapeline.events import NONE
from tapeline.events.kinds import FLOW_KINDS, FlowKind
from tapeline.model.links import Ends, Links
from tapeline.model.sheets import Listed, Sheet
from tapeline.model.units import Loop
from tapeline.units import plural
from tapeline.writers.chrome import names, text
from tapeline.writers.chrome.nesting import Corrections
from tapeline.writers.timeline import (
    BATCH,
    ExportWarning,
    Timeline,
    batches,
    category_of,
    zipped,
)


def chunks(timeline: Timeline) -> Iterator[bytes]:
    header: dict[str, object] = {"tapeline": {"format": 1}, "displayTimeUnit": "ms"}
    epochs = [p.epoch_ns for p in timeline.events.processes if p.epoch_ns is not None]
    if epochs:
        header["baseTimeNanoseconds"] = epochs[0]
    corrections = Corrections(timeline)
    events = _events(timeline, corrections)
    return text.document(orjson.dumps(header), events, corrections.trailer)


def _events(timeline: Timeline, corrections: Corrections) -> Iterator[bytes]:
    yield b"".join(_process_names(timeline))
    writer, flows = _SpanWriter(timeline), _FlowWriter(timeline)
    for sheet in timeline.sheets():
        for thread, track in timeline.new_tracks(sheet):
            yield from names.of_thread(track, timeline.events.threads[thread].tid)
        for thread, is_overlapping, spans in batches(sheet):
            yield from (writer.pairs if is_overlapping else writer.complete)(thread, spans)
        corrections.add(sheet)
        yield from flows.after(sheet)
        del sheet  # before the next is read
    flows.warn()
    yield from _points(timeline)


class _SpanWriter:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._head = functools.lru_cache(1 << 15)(self._encode_head)

    def complete(self, thread: int, spans: Listed) -> Iterator[bytes]:
        step, place = spans.step, _place(self._timeline, thread)
        keys, key = np.unique(self._timeline.looks(spans) * 2 + (step != NONE), return_inverse=True)
        heads = [self._head("X", one >> 1, thread, bool(one & 1)) for one in keys.tolist()]
        steps, step = np.unique(step, return_inverse=True)
        middles = [text.middle(_step(one), place) for one in steps.tolist()]
        return text.complete_events(
            np.array(heads, object)[key].tolist(),
            np.array(middles, object)[step].tolist(),
            spans.start_ns,
            spans.dur_ns,
        )

    def pairs(self, thread: int, spans: Listed) -> Iterator[bytes]:
        """X events on one thread must nest, so a span that overlaps others is an async pair."""
        columns = spans.id, self._timeline.looks(spans), spans.step, spans.start_ns
        for number, look, step, start, end in zipped(*columns, spans.end_ns(slice(None))):
            pair = _place(self._timeline, thread), b'"0x%x"' % number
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


def _process_names(timeline: Timeline) -> Iterator[bytes]:
    for process, pid in zip(timeline.events.processes, timeline.pids, strict=True):
        steps: dict[str, object] = {}
        if (loop := timeline.loops.get(process.process)) and timeline.has_events(loop.thread):
            edges, numbers = _edges(loop)
            steps["steps"] = [loop.found_by, timeline.tracks[loop.thread].tid, edges]
            if numbers != list(range(len(numbers))):
                steps["step_numbers"] = numbers
        about = process.name, process.rank, process.host, process.is_worker
        yield from names.of_process(pid, process.pid, *about, steps)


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


class _FlowWriter:
    def __init__(self, timeline: Timeline) -> None:
        self._places = {thread: _place(timeline, thread) for thread in timeline.tracks}
        self._titles = [text.flow_title(kind, kind) for kind in FLOW_KINDS]
        self._titles += [text.flow_title(f"{one}, reversed", FlowKind.OTHER) for one in FLOW_KINDS]
        self._waiting, self._written, self._lost = Links.none(), 0, 0

    def after(self, sheet: Sheet) -> Iterator[bytes]:
        """Flows come after their spans, since at equal times Perfetto keeps the file's order."""
        is_lost = sheet.links.source.overlaps | sheet.links.target.overlaps
        self._lost += int(is_lost.sum())
        links = Links.joined([self._waiting, sheet.links.take(~is_lost)])
        is_due = np.maximum(links.source.start_ns, links.target.start_ns) < sheet.end_ns
        links, self._waiting = links.take(is_due), links.take(~is_due)
        for first in range(0, len(links.kind), BATCH):
            yield self._encode(links.take(slice(first, first + BATCH)))

    def _encode(self, links: Links) -> bytes:
        # Perfetto rejects a flow that ends before it starts, as for a loop that was waiting before
        # its batch was begun. That is turned round, under a kind that claims no direction.
        back = links.target.start_ns < links.source.start_ns
        titles = [self._titles[kind] for kind in (links.kind + back * len(FLOW_KINDS)).tolist()]
        ids = range(self._written + 1, self._written + 1 + len(titles))
        self._written += len(titles)

        def ends(usual: Ends, turned: Ends, is_start: bool) -> list[bytes]:
            threads = np.where(back, turned.thread, usual.thread).tolist()
            times = np.where(back, turned.start_ns, usual.start_ns)
            places = [self._places[thread] for thread in threads]
            return text.flow_ends(titles, ids, places, times, is_start=is_start)

        both = ends(links.source, links.target, True), ends(links.target, links.source, False)
        return b"".join(map(bytes.__add__, *both))

    def warn(self) -> None:
        if self._lost:
            message = (
                f"Left out {plural(self._lost, 'flow')}: JSON has no arrow to or from a span "
                "that overlaps others. Export .pftrace to see every flow."
            )
            warnings.warn(message, ExportWarning, stacklevel=1)


def _points(timeline: Timeline) -> Iterator[bytes]:
    for thread, time_ns, label, value in timeline.points():
        pid, tid, _ = timeline.tracks[thread]
        yield text.point(label, value, pid, tid, time_ns)


def _place(timeline: Timeline, thread: int) -> bytes:
    return text.place(*timeline.tracks[thread][:2])


def _step(step: int) -> bytes:
    return b"" if step == NONE else b"%d" % step
