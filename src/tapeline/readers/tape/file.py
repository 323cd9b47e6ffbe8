"""One process's file, as chunks, records and notes. `native/core/format.h` defines the format."""

import contextlib
import io
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import Column
from tapeline.liveness import is_being_written, presence_of
from tapeline.readers.tape.chunks import (
    LATEST_CHUNKS,
    PAGE,
    RESTATED_LANE,
    Chunk,
    chunks_in,
    sections_in,
)
from tapeline.readers.tape.labels import LabelNotes, split_labels
from tapeline.readers.tape.ring_copy import copy_of_ring, horizon_in
from tapeline.schema.file_header import Anchor as Anchor
from tapeline.schema.file_header import Header
from tapeline.schema.layout import (
    CHUNK_HEADER,
    FILE_HEADER,
    FILE_MAGIC,
    FORMAT_VERSION,
    NOTE_HEADER,
    ChunkKind,
    FileState,
)

FLAG_SHIFT = 56


def _record(layout: str) -> np.dtype[np.void]:
    return np.dtype([(name, "<" + code) for name, code in (f.split(":") for f in layout.split())])


_SAMPLE = "tick:i8 weight_ns:i8 tid:u4 stack:u4 running:u1"
_STEP = "start:i8 end:i8 number:u4 loop:u2 flags:u2"
RECORDS = {
    ChunkKind.OPEN_SPANS: _record(
        "start:i8 parent_start:i8 covered:i8 covered_since:i8 ended:i8 "
        "label:u4 stack:u4 link:u4 flags:u4 open_children:u4 private:V68"
    ),
    ChunkKind.SPANS: _record(
        "start:i8 parent_start:i8 duration:i8 flags_and_covered:u8 label:u4 stack:u4 link:u4"
    ),
    ChunkKind.POINTS: _record("tick:i8 value:f8 label:u4 stack:u4"),
    ChunkKind.SAMPLES: _record(
        f"{_SAMPLE} reason:u1 knows_queued:u1 unused:u1 cpu_us:u4 queued_us:u4 library:u4"
    ),
    ChunkKind.LINE_COUNTS: _record("hits:i8 ticks:i8 code:u4 line:u4"),
    ChunkKind.ALLOCATIONS: _record("tick:i8 address:i8 bytes:i8 span_start:i8 stack:u4"),
    ChunkKind.FREES: _record("tick:i8 address:i8"),
    ChunkKind.CORE_USE: _record(
        "tick:i8 interval_us:u4 cores:u4 own_us:u4 busy_us:u4 stolen_us:u4 throttled_us:u4 "
        "quota_millicores:u4 unused:u4"
    ),
    ChunkKind.AWAITS: _record("tick:i8 span_start:i8 since:i8 lane:u4 stack:u4 state:u4 unused:u4"),
    ChunkKind.WORK: _record(
        "start_ns:i8 duration_ns:i8 launcher_start:i8 launcher:u4 label:u4 stream:u4"
    ),
}
_RECORDS_OF_FORMAT_2 = RECORDS | {
    ChunkKind.STEPS: _record(_STEP),
    ChunkKind.STEP_RANGES: _record(f"{_STEP} count:i8"),
}
_RECORDS_OF_FORMAT_1 = RECORDS | {ChunkKind.SAMPLES: _record(f"{_SAMPLE} unused:V3 cpu_us:u4")}


class Note(NamedTuple):
    lane: int
    kind: int
    numbers: tuple[int, ...]
    texts: list[bytes]


Chosen = slice | list[int]  # of a lane's chunks
_Chunks = dict[tuple[int, int], list[Chunk]]  # by kind and lane


class MissingFileError(TraceError):
    """The file has gone since its folder was listed."""


class EmptyFileError(TraceError):
    """The file ends within its header."""


class FileHeader:
    """The first page of a process's file, which says how its recording stands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._read_header(file.read(PAGE))
        self.is_live = self.state == FileState.RECORDING and is_being_written(path)

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=0)
        except FileNotFoundError:
            raise MissingFileError(f"{self.path} was removed meanwhile. Load it again.") from None
        except OSError as error:
            raise TraceError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _read_header(self, head: bytes) -> None:
        if not FILE_MAGIC.startswith(head[: len(FILE_MAGIC)]):
            raise TraceError(f"{self.path} was not written by tapeline, or its start is damaged.")
        self.version = version = int.from_bytes(head[8:12], "little")
        if version > FORMAT_VERSION:
            raise TraceError(
                f"{self.path} has tape format {version}, and this tapeline reads up to "
                f"{FORMAT_VERSION}. Upgrade tapeline."
            )
        if len(head) < FILE_HEADER.size:
            raise EmptyFileError(f"{self.path} ends within its header.")
        header = Header.unpack(head)
        self._first_chunk, self.least_bytes = header.first_chunk, header.file_bytes
        self.state, self.error, self.flags = header.state, header.error, header.flags
        self.calibration, self.start, self.end = header.calibration, header.start, header.end
        self.losses, self.costs, self.is_paused = header.losses, header.costs, header.is_paused
        self.ring_bytes, self.horizon = header.ring_bytes, header.horizon
        self.dropped_files, self.job_start_ns = header.dropped_files, header.job_start_ns
        self.clock_id, self.presence = header.clock_id, presence_of(header)
        self.alive_wall_ns = header.alive_wall_ns
        self.head, self._identity = head, head[24:72]
        self.dtypes = _RECORDS_OF_FORMAT_1 if version < 2 else _RECORDS_OF_FORMAT_2


class TapeFile(FileHeader):
    """The file as it was at one moment. Records are read when asked for; it may grow meanwhile."""

    def __init__(self, path: Path, may_go: bool = False, only_latest: bool = False) -> None:
        """`may_go` is for a file that its job may soon remove, to stay within its bound.

        Such a file is copied, as is a live ring. `only_latest` then leaves out the older events.
        """
        super().__init__(path)
        self._copies: dict[Chunk, bytes] = {}
        self._earlier: dict[Chunk, Callable[[], Column]] = {}  # from before the horizon
        self._ranges: dict[tuple[int, int], Column] = {}
        self.lost_bytes = 0
        self.is_cut_short = False
        with self._open() as file:
            if may_go or (self.ring_bytes and self.is_live):
                self._copy(file, only_latest)
            self.kept_from = self.horizon  # what ended before this tick is left out
            # In this order, so that a live span is found open or finished, and its label defined.
            self._chunks = self._scan(file)
            self.latest = {
                lane: max(chunk.latest for chunk in self._chunks[ChunkKind.OPEN_SPANS, lane])
                for lane in self.lanes(ChunkKind.OPEN_SPANS)
            }
            self.open_spans = {
                lane: self._read(
                    file, ChunkKind.OPEN_SPANS, self._chunks[ChunkKind.OPEN_SPANS, lane]
                )
                for lane in self.latest
            }
            notes = self._chunks
            if self.state == FileState.RECORDING:
                self._chunks, notes = self._scan(file), self._scan(file)
        self.notes: Iterable[Note | LabelNotes] = self._read_notes(notes)  # to go through once

    @property
    def whole(self) -> "TapeFile":
        """The file that this is a part of."""
        return self

    def lanes(self, kind: ChunkKind) -> list[int]:
        return sorted(lane for found, lane in self._chunks if found == kind)

    def count(self, kind: ChunkKind) -> int:
        """At most this many records: of a ring, some are from before its horizon."""
        chunks = (chunk for lane in self.lanes(kind) for chunk in self._chunks[kind, lane])
        return sum(chunk.used for chunk in chunks) // self.dtypes[kind].itemsize

    def ranges(self, kind: ChunkKind, lane: int) -> Column:
        """A row for each of a lane's chunks: its first tick, its last, and its count of records.

        A chunk that does not state them is read: one of format 1, or the last of its lane.
        """
        if (kind, lane) not in self._ranges:
            found = []
            for index, chunk in enumerate(self._chunks.get((kind, lane), ())):
                first, last = chunk.first_tick, chunk.last_tick
                if not last and len(records := self.records(kind, lane, [index])):
                    first, last = first_ticks(records).min(), last_ticks(records).max()
                found.append((first, last, chunk.used // self.dtypes[kind].itemsize))
            self._ranges[kind, lane] = np.array(found, np.int64).reshape(-1, 3)
        return self._ranges[kind, lane]

    def records(self, kind: ChunkKind, lane: int, chunks: Chosen = slice(None)) -> Column:
        """Those in some of a lane's chunks. The latest ones are never from before the horizon."""
        every = self._chunks.get((kind, lane), [])
        chosen = every[chunks] if isinstance(chunks, slice) else [every[one] for one in chunks]
        own = self._kept(self.read(kind, [one for one in chosen if one not in self._earlier]), lane)
        earlier = [one for one in chosen if one in self._earlier and chunks is not LATEST_CHUNKS]
        return joined_records(*(self._earlier[one]() for one in earlier), own) if earlier else own

    def read(self, kind: ChunkKind, chunks: list[Chunk]) -> Column:
        """All the records of these chunks or sections."""
        with self._reading() as file:
            return self._read(file, kind, chunks)

    def bundles(self, lane: int) -> dict[int, list[Chunk]]:
        """The sections of each bundle in a lane, by the bundle's number."""
        found = defaultdict(list)
        if (ChunkKind.BUNDLE, lane) not in self._chunks:
            return {}
        with self._reading() as file:
            for chunk in self._chunks[ChunkKind.BUNDLE, lane]:
                for section in sections_in(chunk, self._at_records(file, chunk)):
                    found[chunk.latest].append(section)
                    if self._copies:
                        at = section.offset - chunk.offset
                        self._copies[section] = self._copies[chunk][at : at + section.used]
        return found

    def notes_of(self, sections: list[Chunk]) -> Iterator[Note | LabelNotes]:
        chosen = [one for one in sections if one.kind == ChunkKind.NOTES]
        return self._read_notes({(ChunkKind.NOTES, RESTATED_LANE): chosen}) if chosen else iter(())

    def add_earlier(self, chunk: Chunk, read: Callable[[], Column]) -> None:
        """Puts it before its lane's others. `read` gives its records, which are all kept."""
        self._chunks.setdefault((chunk.kind, chunk.lane), []).insert(0, chunk)
        self._earlier[chunk] = read
        self._ranges.pop((chunk.kind, chunk.lane), None)

    def add_records(
        self, kind: ChunkKind, lane: int, records: Column, replaces: bool = False
    ) -> None:
        """As a chunk that is in memory. With `replaces`, it is its lane's only one."""
        if replaces:
            self._chunks.pop((kind, lane), None)
        if len(records):
            self.add_earlier(Chunk(0, 0, kind, lane, records.nbytes, 0, 0, 0, 0), lambda: records)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        with io.BytesIO() if self._copies else self._open() as file:
            yield file
            if not self._copies:
                self._check_unchanged(file)

    def _kept(self, records: Column, lane: int) -> Column:
        if not self.kept_from or (lane == RESTATED_LANE and self.kept_from == self.horizon):
            return records
        is_kept = last_ticks(records) >= self.kept_from
        return records if is_kept.all() else records.compress(is_kept)

    def batches(self, kind: ChunkKind, lane: int) -> Iterator[Column]:
        for first in range(0, len(self._chunks.get((kind, lane), ())), 16):
            yield self.records(kind, lane, slice(first, first + 16))

    def _copy(self, file: BinaryIO, only_latest: bool) -> None:
        if not (copy := copy_of_ring(file, self._first_chunk, only_latest)):
            raise TraceError(f"The ring {self.path} turns too fast to be read. Pause it first.")
        self._read_header(copy[0])
        self._copies = copy[1]

    def _check_unchanged(self, file: BinaryIO) -> None:
        file.seek(0)
        head = file.read(FILE_HEADER.size)
        if head[24:72] != self._identity:
            raise TraceError(f"{self.path} was replaced after it was loaded. Load it again.")
        if horizon_in(head) != self.horizon:
            raise TraceError(
                f"{self.path} has begun to drop its oldest events since it was loaded. "
                "Load it again."
            )

    def _scan(self, file: BinaryIO) -> _Chunks:
        found: _Chunks = defaultdict(list)
        least_bytes = max(self._first_chunk, self.least_bytes)
        self.lost_bytes, self.is_cut_short = 0, least_bytes > file.seek(0, os.SEEK_END)
        for chunk in self._copies or chunks_in(file, self._first_chunk):
            if not chunk:
                self.lost_bytes += PAGE
            elif chunk.lane != RESTATED_LANE or chunk.latest == self.horizon:
                found[chunk.kind, chunk.lane].append(chunk)
        # Restated notes come first, since the others may refer to them.
        order = sorted(found, key=lambda key: key[1] != RESTATED_LANE)
        return {key: sorted(found[key]) for key in order}

    def _at_records(self, file: BinaryIO, chunk: Chunk) -> BinaryIO:
        if self._copies:
            return io.BytesIO(self._copies[chunk])
        file.seek(chunk.offset + CHUNK_HEADER.size)
        return file

    def _read(self, file: BinaryIO, kind: ChunkKind, chunks: list[Chunk]) -> Column:
        size = self.dtypes[kind].itemsize
        records = np.zeros(sum(chunk.used // size for chunk in chunks), self.dtypes[kind])
        room = records.view(np.uint8).data
        for chunk in chunks:
            whole = chunk.used - chunk.used % size
            if self._at_records(file, chunk).readinto(room[:whole]) != whole:  # type: ignore[attr-defined]
                raise TraceError(f"{self.path} shrank after it was loaded. Load it again.")
            room = room[whole:]
        return records

    def _read_notes(self, found: _Chunks) -> Iterator[Note | LabelNotes]:
        with self._reading() as file:
            for (kind, lane), chunks in found.items():
                for chunk in chunks if kind == ChunkKind.NOTES else ():
                    labels, rest = split_labels(self._at_records(file, chunk).read(chunk.used))
                    notes, damaged = notes_in(rest, lane)
                    self.lost_bytes += 0 if self.is_cut_short else damaged
                    yield labels
                    yield from notes


def joined_records(*parts: Column) -> Column:
    """As bytes, since NumPy would copy each field on its own, and take ten times as long."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def first_ticks(records: Column) -> Column:
    """When each record's event began."""
    return records["start" if "start" in (records.dtype.names or ()) else "tick"]


def last_ticks(records: Column) -> Column:
    """When each record's event ended."""
    names = records.dtype.names or ()
    if "duration" in names:
        return np.add(records["start"], records["duration"])
    return records["tick"] if "tick" in names else np.full(len(records), np.iinfo(np.int64).max)


def notes_in(data: bytes, lane: int) -> tuple[list[Note], int]:
    """And how many bytes at the end are no whole note."""
    notes, at = [], 0
    with contextlib.suppress(struct.error, ValueError):
        while at < len(data):
            note, length = _parse_note(data, at, lane)
            notes.append(note)
            at += length
    return notes, len(data) - at


def _parse_note(data: bytes, start: int, lane: int) -> tuple[Note, int]:
    length, kind, number_count, text_count = NOTE_HEADER.unpack_from(data, start)
    numbers = struct.unpack_from(f"<{number_count}q", data, start + NOTE_HEADER.size)
    at, texts = start + NOTE_HEADER.size + 8 * number_count, []
    for _ in range(text_count):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        texts.append(data[at + 4 : end])
        at = end
    if at != start + length or at > len(data):
        raise ValueError
    return Note(lane, kind, numbers, texts), length
