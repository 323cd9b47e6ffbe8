"""Spells one process's spans, and its devices' work."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from tapeline.events import Column, Events, SpanFlag, nesting
from tapeline.events.kinds import FlowKind, Kind
from tapeline.model.sites import Site, add_sites
from tapeline.readers.chrome.streamed import STATED_FLAGS
from tapeline.readers.tape.file import last_ticks
from tapeline.readers.tape.notes import Definitions
from tapeline.writers.chrome import text
from tapeline.writers.stream.clock import SteeredClock
from tapeline.writers.stream.lane import flags_of
from tapeline.writers.stream.tracks import Tracks
from tapeline.writers.timeline import category_of, details_of, zipped

_MOST_CALLS = 200_000  # into a device's runtime, whose work may still be to come
_LAUNCH = text.flow_title(FlowKind.LAUNCH, FlowKind.LAUNCH)


class SpanSpeller:
    """Takes records of spans."""

    def __init__(
        self, events: Events, definitions: Definitions, clock: SteeredClock, tracks: Tracks
    ) -> None:
        self._events, self._definitions = events, definitions
        self._clock, self._tracks = clock, tracks
        self._sites = [Site()]
        self._head = functools.lru_cache(1 << 15)(self._encode_head)
        self._calls: dict[int, tuple[int, int]] = {}  # by correlation id: the thread, and when
        self._busy_until: dict[int, int] = {}  # of each stream
        self._pieces_of_work = itertools.count(1)

    def whole(self, lane: int, records: Column) -> Iterator[bytes]:
        overlaps = flags_of(records) & SpanFlag.OVERLAPS != 0
        if overlaps.any():
            # X events on one thread must nest, so these are async pairs.
            others, records = records[overlaps], records[~overlaps]
            yield from map(bytes.__add__, self.begins(lane, others), self.ends(lane, others))
        if not len(records):
            return
        start_ns = self._clock.ns(records["start"])
        thread = self._tracks.of_lane(lane, records["start"])
        self._note_calls(records, thread, start_ns)
        looks, look = np.unique(self._looks(records), return_inverse=True)
        heads = np.array([self._head("X", one) for one in looks.tolist()], object)
        middles = np.array([text.middle(b"", place) for place in self._tracks.places], object)
        parts = zip(
            text.digits(records["link"].astype(np.int64)),
            text.digits(self._since_parent(records, start_ns)),
            middles[thread].tolist(),
            strict=True,
        )
        yield from text.complete_events(
            heads[look].tolist(),
            list(map(b'%b,"parent":%b%b'.__mod__, parts)),
            start_ns,
            self._clock.ns(last_ticks(records)) - start_ns,
        )

    def begins(self, lane: int, records: Column) -> Iterator[bytes]:
        """All have an id, so that changing one letter makes a B event a b event."""
        start_ns = self._clock.ns(records["start"])
        thread = self._tracks.of_lane(lane, records["start"])
        self._note_calls(records, thread, start_ns)
        numbers = records["link"], self._since_parent(records, start_ns)
        for look, flags, link, parent, where, start in zipped(
            self._looks(records), flags_of(records), *numbers, thread, start_ns
        ):
            head = self._head("b" if flags & SpanFlag.OVERLAPS else "B", look)
            yield head + b'%d,"parent":%d' % (link, parent) + self._end_of_pair(where, start, start)

    def ends(self, lane: int, records: Column) -> Iterator[bytes]:
        thread = self._tracks.of_lane(lane, records["start"])
        times = self._clock.ns(records["start"]), self._clock.ns(last_ticks(records))
        labels = self._definitions.labels(records["label"])
        for index, flags, where, start, end in zipped(labels, flags_of(records), thread, *times):
            label, phase = self._events.labels[index], "e" if flags & SpanFlag.OVERLAPS else "E"
            args = {"finished": False} if flags & SpanFlag.UNFINISHED else {}
            head = text.head(phase, label.name, category_of(label), args)
            yield head + self._end_of_pair(where, start, end)

    def work(self, records: Column, until_ns: int | None) -> Iterator[bytes]:
        """Kernels, copies and fills, each with an arrow from its launch."""
        records = records[np.isin(records["stream"], list(self._definitions.streams))]
        records = records[np.lexsort((records["start_ns"], records["stream"]))]
        for stream, rows in nesting.runs(records["stream"]):
            thread, part = self._tracks.of_stream(stream), records[rows]
            start_ns = self._clock.from_monotonic(part["start_ns"])
            end_ns = start_ns + part["duration_ns"].clip(0)
            # A graph's kernels, and those launched to overlap, can share a stream's time.
            overlaps = np.append(end_ns[:-1] > start_ns[1:], False)
            overlaps |= start_ns < self._busy_until.get(thread, 0)
            if until_ns is None:
                self._busy_until[thread] = max(self._busy_until.get(thread, 0), int(end_ns.max()))
            looks = self._definitions.labels(part["label"]).astype(np.int64) << 39
            columns = looks, overlaps, start_ns, end_ns, part["launcher"], part["launcher_start"]
            for row in zipped(*columns):
                if until_ns is None or row[2] <= until_ns:
                    yield self._piece_of_work(thread, *row)

    def _piece_of_work(
        self, thread: int, look: int, overlaps: int, start: int, end: int, launcher: int, tick: int
    ) -> bytes:
        """`launcher` is the tid of a span that began at `tick`, or else a correlation id."""
        place, link = self._tracks.places[thread], b"%d" % (0 if tick else launcher)
        number = next(self._pieces_of_work)
        if overlaps:
            label = self._events.labels[look >> 39]
            return (
                self._head("b", look, thread)
                + link
                + self._end_of_pair(thread, number, start)
                + text.head("e", label.name, category_of(label), {})
                + self._end_of_pair(thread, number, end)
            )
        times = text.microseconds(start), text.microseconds(end - start)
        event = self._head("X", look, thread) + text.middle(link, place) + b'%b,"dur":%b}' % times
        source = (
            (self._tracks.of_tid(launcher), self._clock.ns_at(tick))
            if tick
            else self._calls.get(launcher)
        )
        # Two clocks can put work before its launch, and Perfetto rejects such an arrow.
        if not source or source[1] > end:
            return event
        arrow = (self._tracks.pid << 32) + number, self._tracks.places[source[0]], source[1]
        return event + text.flow(_LAUNCH, *arrow, place, max(start, source[1]))

    def _note_calls(self, records: Column, thread: Column, start_ns: Column) -> None:
        labels = self._definitions.labels(ids := np.unique(records["label"])).tolist()
        is_call = [self._events.labels[one].kind == Kind.RUNTIME for one in labels]
        if not any(is_call):
            return
        rows = np.isin(records["label"], ids[is_call])
        places = zipped(thread[rows], start_ns[rows])
        self._calls.update(zip(records["link"][rows].tolist(), places, strict=True))  # type: ignore[arg-type]
        if len(self._calls) > _MOST_CALLS:
            self._calls = dict(itertools.islice(self._calls.items(), _MOST_CALLS // 2, None))

    def _end_of_pair(self, thread: int, name: int, time_ns: int) -> bytes:
        identifier = b'"0x%x%08x"' % (name, self._tracks.tids[thread])
        return text.end_of_pair(self._tracks.places[thread], identifier, time_ns)

    def _since_parent(self, records: Column, start_ns: Column) -> Column:
        """0 for a span that has none."""
        parent = records["parent_start"]
        return np.where(parent, start_ns - self._clock.ns(parent), 0)

    def _looks(self, records: Column) -> Column:
        """A number that spans share if their events are the same up to the link."""
        label = self._definitions.labels(records["label"]).astype(np.int64)
        stack = self._definitions.frames(records["stack"]).astype(np.int64)
        return label << 39 | stack << 8 | flags_of(records) & (STATED_FLAGS | SpanFlag.UNFINISHED)

    def _encode_head(self, phase: str, look: int, stream: int | None = None) -> bytes:
        """An event up to the value of its link."""
        label, stack, flags = self._events.labels[look >> 39], look >> 8 & 2**31 - 1, look & 255
        add_sites(self._events, self._sites)
        thread = None if stream is None else self._tracks.threads[stream]
        is_finished = not flags & SpanFlag.UNFINISHED
        details = details_of(self._events, label, self._sites[stack], thread, None, is_finished)
        args = text.arguments(details)
        numbers = {"stack": stack, "flags": int(flags & STATED_FLAGS)}
        args |= {name: number for name, number in numbers.items() if number}
        return text.head(phase, label.name, category_of(label), {**args, "link": text.LEFT_OPEN})
