"""Follows one process's file, and adds its events to the JSON."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from tapeline.events import Column, Events, SpanFlag
from tapeline.readers.chrome.streamed import Start
from tapeline.readers.tape.file import first_ticks, last_ticks
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.tail import FileTail, News
from tapeline.schema.layout import ChunkKind
from tapeline.writers.stream.clock import SteeredClock
from tapeline.writers.stream.extras import ExtraSpeller, Outcome, event_of
from tapeline.writers.stream.file import GrowingFile
from tapeline.writers.stream.lane import NO_RECORDS, NO_SLOTS, Lane, flags_of
from tapeline.writers.stream.spans import SpanSpeller
from tapeline.writers.stream.tracks import Tracks

KINDS = (ChunkKind.SPANS, ChunkKind.POINTS, ChunkKind.SAMPLES, ChunkKind.CORE_USE, ChunkKind.WORK)
_NOTHING = News([], {}, {}, False)
_PHASE_AT = len(b',\n{"ph":"')
_BYTES_TO_END, _BYTES_TO_END_A_SPAN = 8000, 700

SpanName = tuple[int, int]  # its lane and start


class OvertakenError(Exception):
    """The tape has dropped events that the file does not have."""


@dataclass
class _Progress:
    """What the file has been told."""

    lanes: dict[int, Lane] = field(default_factory=dict)
    frames: int = 1
    threads: int = -1  # before anything is written
    names: frozenset[bytes] = frozenset()
    tick: int = 0  # the newest

    def copy(self) -> Self:
        other = copy.copy(self)
        other.lanes = {number: lane.copy() for number, lane in self.lanes.items()}
        return other


class _Draft(NamedTuple):
    progress: _Progress
    events: list[bytes]
    begins: dict[SpanName, bytes]
    overlapping: list[SpanName]  # whose begin was written as that of a span that nests
    ended: list[SpanName]

    def size(self) -> int:
        return sum(map(len, self.events)) + sum(map(len, self.begins.values()))


class ProcessStream:
    """Raises TraceError if the tape's file has gone, and OSError if the JSON takes no more."""

    def __init__(self, tail: FileTail, start_ns: int, ids: Iterator[int]) -> None:
        """`ids` has the pid that it is drawn under, and then spare ones for its threads."""
        self.tail, self._start_ns = tail, start_ns
        self.has_ended = False
        self._events = events = Events()
        self._definitions = definitions = Definitions(events, [], False)
        self._clock = clock = SteeredClock(tail.calibration, tail.start, start_ns)
        self._tracks = tracks = Tracks(next(ids), definitions, ids)
        self._spans = SpanSpeller(events, definitions, clock, tracks)
        self._extras = ExtraSpeller(events, definitions, clock, tracks)
        self._progress = _Progress(tick=tail.start.tick)
        self._phases: dict[SpanName, int] = {}  # where each open span's B is in the file
        self._news = _NOTHING

    @property
    def labels(self) -> int:
        return len(self._events.labels)

    @property
    def parent_pid(self) -> object:
        return self._definitions.process.get("parent")

    @property
    def bytes_to_end(self) -> int:
        """At most, about."""
        opened = sum(len(lane.seen_open) for lane in self._progress.lanes.values())
        return 0 if self.has_ended else _BYTES_TO_END + _BYTES_TO_END_A_SPAN * opened

    def advance(self, file: GrowingFile, room: int) -> bool:
        """Add what is new. If that is too much, add what fits, end there, and return False."""
        if (news := self.tail.poll()).has_gap:
            raise OvertakenError
        self._news = news
        self._definitions.extend(news.notes, bool(self.tail.horizon))
        self._clock.learn(self._definitions.anchors)
        self._definitions.anchors.clear()
        # An exec that fails takes back the end that it has announced.
        self.has_ended = self.has_ended and not self.tail.is_live
        if self.has_ended:
            return True
        outcome = None if self.tail.is_live else Outcome(self.tail.path)
        until = max(outcome.last_tick, self._newest_tick(news)) if outcome else None
        draft = self._draft(news, until)
        if draft.size() > room:
            self._cut(file, room, draft.size())
            return False
        self._write(file, draft)
        if outcome:
            self._end(file, outcome, None)
        return True

    def cut_off(self, file: GrowingFile) -> None:
        """End with what the file has, though the process goes on."""
        if not self.has_ended:
            self._news = _NOTHING._replace(open_spans=self._news.open_spans)
            self._cut(file, 0, 0)

    def _cut(self, file: GrowingFile, room: int, size: int) -> None:
        timed = (one for (kind, _), one in self._news.records.items() if kind != ChunkKind.WORK)
        ticks = np.sort(np.concatenate([[self._progress.tick], *map(first_ticks, timed)]))
        count = len(ticks)
        while True:
            count = int(count * 0.95 * max(room, 0) / max(size, 1))
            until = max(int(ticks[count]), self._progress.tick)
            draft = self._draft(self._news, until)
            if (size := draft.size()) <= room or not count:
                break
        self._write(file, draft)
        self._end(file, Outcome(self.tail.path), until)

    def _end(self, file: GrowingFile, outcome: Outcome, cut_at: int | None) -> None:
        file.add(event_of(outcome.facts(self._clock, cut_at), self._tracks.pid))
        self.has_ended = True

    def _newest_tick(self, news: News) -> int:
        parts = (one for (kind, _), one in news.records.items() if kind != ChunkKind.WORK)
        ticks = *map(last_ticks, parts), *map(first_ticks, news.open_spans.values())
        return max([self._progress.tick, *(int(one.max()) for one in ticks)])

    def _draft(self, news: News, until: int | None) -> _Draft:
        """Changes nothing that the file has been told, so that a shorter one can be tried."""
        draft = _Draft(self._progress.copy(), [], {}, [], [])
        progress, events = draft.progress, draft.events
        if progress.threads < 0:
            events.append(event_of(Start(self._start_ns), self._tracks.pid))
        events += self._extras.frames(progress.frames)
        progress.frames, progress.tick = len(self._events.frames), self._newest_tick(news)
        self._draft_spans(draft, news, until)
        for (kind, lane), records in news.records.items():
            if kind == ChunkKind.WORK:
                events += self._spans.work(records, until and self._clock.ns_at(until))
            elif kind != ChunkKind.SPANS:
                kept = records if until is None else records[records["tick"] <= until]
                events += self._spell(kind, lane, kept)
        if news.notes or progress.threads != len(self._tracks.threads):
            names = list(self._tracks.names())
            events[:0] = [name for name in names if name not in progress.names]
            progress.names, progress.threads = frozenset(names), len(self._tracks.threads)
        return draft

    def _spell(self, kind: ChunkKind, lane: int, records: Column) -> Iterator[bytes]:
        if kind == ChunkKind.POINTS:
            return self._extras.points(lane, records)
        if kind == ChunkKind.SAMPLES:
            return self._extras.samples(records)
        return self._extras.core_readings(records)

    def _draft_spans(self, draft: _Draft, news: News, until: int | None) -> None:
        switches = self._definitions.switches
        pauses = np.array(sorted(tick for tick, is_resume in switches if not is_resume), np.int64)
        finished = {
            lane: one for (kind, lane), one in news.records.items() if kind == ChunkKind.SPANS
        }
        for lane in sorted({*finished, *news.open_spans}):
            changes = draft.progress.lanes.setdefault(lane, Lane()).changes(
                finished.get(lane, NO_RECORDS), news.open_spans.get(lane, NO_SLOTS), pauses, until
            )
            draft.events.extend(self._spans.whole(lane, changes.whole))
            if len(begun := changes.begun):
                texts = self._spans.begins(lane, begun)
                draft.begins.update(zip(_names(lane, begun), texts, strict=True))
            draft.overlapping.extend(_names(lane, changes.overlapping))
            if len(ended := changes.ended[::-1]):  # innermost first, for those that end at once
                draft.events.extend(self._spans.ends(lane, ended))
                overlaps = flags_of(ended) & SpanFlag.OVERLAPS != 0
                draft.overlapping.extend(_names(lane, ended[overlaps]))
                draft.ended.extend(_names(lane, ended))

    def _write(self, file: GrowingFile, draft: _Draft) -> None:
        for name in draft.overlapping:
            if offset := self._phases.pop(name, None):
                file.change(offset, b"b")
        for name in draft.ended:
            self._phases.pop(name, None)
        file.add(b"".join(draft.events))
        for name, event in draft.begins.items():
            self._phases[name] = file.add(event) - len(event) + _PHASE_AT
        self._progress = draft.progress


def _names(lane: int, records: Column) -> list[SpanName]:
    return [(lane, start) for start in records["start"].tolist()]
