"""The latest stretch of a file that is being written, held in memory as a ring would hold it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import Column
from tapeline.readers.tape import Tape
from tapeline.readers.tape.chunks import RESTATED_LANE, Chunk
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import RECORDS, Chosen, Note, TapeFile, joined_records, last_ticks
from tapeline.readers.tape.kept_notes import KeptNotes
from tapeline.readers.tape.survivors import Survivors
from tapeline.readers.tape.tail import FileTail, News
from tapeline.schema.layout import ChunkKind

# Counts of lines are of the whole run, and so of no stretch.
_KINDS = RECORDS.keys() - {ChunkKind.OPEN_SPANS, ChunkKind.LINE_COUNTS}
_OF_MEMORY = (ChunkKind.ALLOCATIONS, ChunkKind.FREES)
_MOST_ROUNDS = 20  # each reads less than the last, so soon the ring stands still for one
_STRIDE = 64  # one record in so many says where in time the bytes are

_Streams = dict[tuple[int, int], Column]  # by kind and lane


class RecentFile:
    """Whole from the tick `horizon` on, with the allocations that were alive then."""

    def __init__(self, path: Path) -> None:
        self.header, self.notes, self.survivors = FileTail(path, _KINDS), KeptNotes(), Survivors()
        self.horizon = 0
        self.last_event = self.header.start.tick
        # Kinds are read one after another, so each is whole only up to what an earlier round saw.
        self._read_until = 0
        self.missed_until = 0  # the end of the latest stretch that a ring dropped unread
        self._held: defaultdict[tuple[int, int], list[Column]] = defaultdict(list)
        self._open_spans: dict[int, Column] = {}
        self._set_clock()

    def poll(self, most_bytes: int) -> Column:
        """Returns all new points in order of time. Of other records, older ones may be let go."""
        points = [np.zeros(0, RECORDS[ChunkKind.POINTS])]
        passed = {ChunkKind.POINTS: points.append, **dict.fromkeys(_OF_MEMORY, self.survivors.add)}
        whole_from = 0
        for count in range(_MOST_ROUNDS):
            self._read_until = self.last_event
            self._take(news := self.header.poll(most_bytes, passed, self.header.was_overtaken))
            points += (one for (kind, _), one in news.records.items() if kind == ChunkKind.POINTS)
            whole_from = max(whole_from, news.whole_from, self.missed_until)
            if not self.header.was_overtaken and (count or not self.header.is_live):
                break
        self.forget_before(whole_from)
        found = joined_records(*points)
        found = found[found["tick"] >= self.missed_until]
        return found[np.argsort(found["tick"], kind="stable")]

    def _take(self, news: News) -> None:
        self._open_spans, restated = news.open_spans, []
        for (kind, lane), records in news.records.items():
            if lane == RESTATED_LANE:
                restated.append(records)
                continue
            self._held[kind, lane].append(records)
            if kind != ChunkKind.WORK:
                self.last_event = max(self.last_event, int(last_ticks(records[-_STRIDE:]).max()))
        self.notes.add(news.notes, self.last_event)
        self._set_clock()
        if news.has_gap:  # frees were missed, so only the ring knows what was alive
            self.missed_until = self.header.horizon
            self._let_go_before(self.missed_until)
            self.survivors.drop_before(self.missed_until)
        for records in restated:
            self.survivors.add(records)

    def _set_clock(self) -> None:
        header = self.header
        self._anchor = max(header.start, header.end, *self.notes.anchors[-_STRIDE:])
        try:
            self.ns_per_tick = Clock(header.start, [header.calibration, self._anchor]).ns_per_tick
        except TraceError as error:
            raise TraceError(f"Cannot read {header.path}: {error}.") from None

    def wall_ns(self, tick: int) -> int:
        return self._anchor.wall_ns + round((tick - self._anchor.tick) * self.ns_per_tick)

    def tick_at(self, wall_ns: int) -> int:
        return self._anchor.tick + round((wall_ns - self._anchor.wall_ns) / self.ns_per_tick)

    def is_cut_short(self) -> bool:
        with contextlib.suppress(OSError):
            return (
                not self.header.is_live
                and self.header.path.stat().st_size < self.header.least_bytes
            )
        return False

    @property
    def held_bytes(self) -> int:
        return sum(records.nbytes for parts in self._held.values() for records in parts)

    def weights(self) -> tuple[Column, Column]:
        """Times on the wall clock, each with the bytes of the records that end about then."""
        ticks, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for records in (one for parts in self._held.values() for one in parts):
            ticks.append(self._ends(records[::_STRIDE]))
            counts = np.diff(np.arange(0, len(records), _STRIDE), append=len(records))
            sizes.append(counts * records.itemsize)
        since_ns = (np.concatenate(ticks) - self._anchor.tick) * self.ns_per_tick
        return since_ns.astype(np.int64) + self._anchor.wall_ns, np.concatenate(sizes)

    def _ends(self, records: Column) -> Column:
        if "start_ns" not in (records.dtype.names or ()):
            return last_ticks(records)
        since_ns = records["start_ns"] + records["duration_ns"] - self._anchor.monotonic_ns
        return (since_ns / self.ns_per_tick).astype(np.int64) + self._anchor.tick

    def forget_before(self, tick: int) -> None:
        tick = max(min(tick, self.last_event), self.missed_until)
        switches = sorted(self.notes.switches)
        following = next((one for one in switches if one[0] >= tick), None)
        if following and following[1]:  # it lies in a pause
            tick = following[0]
        if tick <= max(self.horizon, self.header.start.tick):
            return
        self.horizon = tick
        self._let_go_before(tick)
        resumes = (at for at, is_resume in switches if is_resume and at <= tick)
        self.survivors.settle(max(resumes, default=0))
        self.notes.forget_before(tick, self.survivors.alive)
        if self.notes.needs_sweeping:
            self.notes.sweep(_ids_in(self._streams()), self.header.horizon)

    def _let_go_before(self, tick: int) -> None:
        for key, parts in list(self._held.items()):
            kept = []
            for records in parts:
                is_old = self._ends(records) < tick
                if key[0] in _OF_MEMORY and is_old.any():
                    self.survivors.add(_rows(records, is_old))
                if not is_old.all():
                    kept.append(_rows(records, ~is_old))
            self._held[key] = kept
            if not kept:
                del self._held[key]

    def _streams(self) -> _Streams:
        for parts in self._held.values():
            parts[:] = [joined_records(*parts)] if len(parts) > 1 else parts
        streams = {key: parts[0] for key, parts in self._held.items()}
        streams |= {(ChunkKind.OPEN_SPANS, lane): one for lane, one in self._open_spans.items()}
        if len(alive := self.survivors.alive):
            streams[ChunkKind.ALLOCATIONS, RESTATED_LANE] = alive
        return streams

    def as_file(self) -> TapeFile:
        streams = self._streams()
        for (kind, lane), records in streams.items() if self.header.is_live else ():
            if kind in (*_OF_MEMORY, ChunkKind.POINTS):  # or a tensor might seem never to be freed
                streams[kind, lane] = _rows(records, records["tick"] <= self._read_until)
        return _HeldFile(self, streams, self.notes.needed_by(_ids_in(streams)))


def _rows(records: Column, is_chosen: Column) -> Column:
    """As bytes, for the reason that `joined_records` gives."""
    if is_chosen.all():
        return records
    return records.view(f"V{records.itemsize}").compress(is_chosen).view(records.dtype)


def _ids_in(streams: _Streams) -> list[int]:
    columns = (
        records[name]
        for records in streams.values()
        for name in ("label", "stack", "library")
        if name in (records.dtype.names or ())
    )
    return np.unique(np.concatenate([np.zeros(0, np.uint32), *map(np.unique, columns)])).tolist()


class _HeldFile(TapeFile):
    """Reads as a ring does whose horizon is the start of the stretch."""

    def __init__(self, recent: RecentFile, streams: _Streams, notes: list[Note]) -> None:
        self.path, self.is_live = recent.header.path, recent.header.is_live
        self._read_header(recent.header.head)
        self.horizon = self.kept_from = recent.horizon
        self.notes, self._streams, self._ranges = notes, streams, {}
        self.lost_bytes, self.is_cut_short = recent.notes.damaged, recent.is_cut_short()
        self._chunks = {
            key: [Chunk(0, 0, *key, records.nbytes, 0, 0, 0, 0)] for key, records in streams.items()
        }
        self.open_spans = {
            lane: streams[ChunkKind.OPEN_SPANS, lane] for lane in self.lanes(ChunkKind.OPEN_SPANS)
        }
        self.latest = {}

    def records(self, kind: ChunkKind, lane: int, chunks: Chosen = slice(None)) -> Column:
        """Each lane has one chunk."""
        is_chosen = (kind, lane) in self._streams and chunks != []
        return (
            self._kept(self._streams[kind, lane], lane)
            if is_chosen
            else np.zeros(0, self.dtypes[kind])
        )


class RecentTape(Tape):
    """`others` are files that say why a process has no recording."""

    def __init__(self, files: Mapping[Path, RecentFile], others: Sequence[Path]) -> None:
        self._files = files
        super().__init__([*files, *others])

    def _open(self, paths: Sequence[Path], only_latest: bool) -> Iterator[TapeFile]:
        yield from (file.as_file() for file in self._files.values())
        yield from super()._open(paths[len(self._files) :], only_latest)
