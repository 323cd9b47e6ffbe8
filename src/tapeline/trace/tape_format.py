"""One process's file, as chunks, records and notes. `native/core/format.h` defines the format."""

import io
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tapeline.errors import TraceError
from tapeline.layout import (
    CHUNK_HEADER,
    CHUNK_MAGIC,
    FILE_HEADER,
    FILE_MAGIC,
    FORMAT_VERSION,
    NOTE_HEADER,
    ChunkKind,
    FileState,
)
from tapeline.system import has_live_writer
from tapeline.trace.events import Column
from tapeline.trace.tape_copy import copy_of_ring

FLAG_SHIFT = 56

_RESTATED_LANE = 2**32 - 2


def _record(layout: str) -> np.dtype[np.void]:
    return np.dtype([(name, "<" + code) for name, code in (f.split(":") for f in layout.split())])


RECORDS = {
    ChunkKind.OPEN_SPANS: _record(
        "start:i8 parent_start:i8 covered:i8 covered_since:i8 ended:i8 "
        "label:u4 stack:u4 link:u4 flags:u4 open_children:u4 private:V68"
    ),
    ChunkKind.SPANS: _record(
        "start:i8 parent_start:i8 duration:i8 flags_and_covered:u8 label:u4 stack:u4 link:u4"
    ),
    ChunkKind.POINTS: _record("tick:i8 value:f8 label:u4 stack:u4"),
    ChunkKind.SAMPLES: _record("tick:i8 weight_ns:i8 tid:u4 stack:u4 running:u4 cpu_us:u4"),
    ChunkKind.LINE_COUNTS: _record("hits:i8 ticks:i8 code:u4 line:u4"),
    ChunkKind.ALLOCATIONS: _record("tick:i8 address:i8 bytes:i8 span_start:i8 stack:u4"),
    ChunkKind.FREES: _record("tick:i8 address:i8"),
    ChunkKind.WORK: _record(
        "start_ns:i8 duration_ns:i8 launcher_start:i8 launcher:u4 label:u4 stream:u4"
    ),
}


class Anchor(NamedTuple):
    tick: int
    monotonic_ns: int
    wall_ns: int


class Note(NamedTuple):
    lane: int
    kind: int
    numbers: tuple[int, ...]
    texts: list[bytes]


class _Extent(NamedTuple):
    sequence: int
    offset: int
    used: int
    latest: int


_Extents = dict[tuple[int, int], list[_Extent]]  # by kind and lane


class EmptyFileError(TraceError):
    """The file ends within its header."""


class FileHeader:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self._read_header(file)

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=0)
        except OSError as error:
            raise TraceError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _read_header(self, file: BinaryIO) -> None:
        head = file.read(FILE_HEADER.size)
        if not FILE_MAGIC.startswith(head[: len(FILE_MAGIC)]):
            raise TraceError(f"{self.path} was not written by tapeline, or its start is damaged.")
        version = int.from_bytes(head[8:12], "little")
        if version > FORMAT_VERSION:
            raise TraceError(
                f"{self.path} has tape format {version}, and this tapeline reads up to "
                f"{FORMAT_VERSION}. Upgrade tapeline."
            )
        if len(head) < FILE_HEADER.size:
            raise EmptyFileError(f"{self.path} ends within its header.")
        _, _, self._first_chunk, self.state, self.error, *rest = FILE_HEADER.unpack(head)
        self.calibration, self.start, self.end = (Anchor(*rest[at : at + 3]) for at in (0, 3, 6))
        self._least_bytes: int = rest[9]
        self.losses: list[int] = rest[10:26]
        self.ring_bytes, self.horizon, self.is_paused = rest[26:29]
        self.costs: list[tuple[int, int]] = list(zip(rest[29::2], rest[30::2], strict=True))
        self._identity = head[24:72]
        self.is_live = self.state == FileState.RECORDING and has_live_writer(self.path)


class TapeFile(FileHeader):
    """The file as it was at one moment. Records are read when asked for; it may grow meanwhile."""

    def __init__(self, path: Path) -> None:
        self._copy: bytes | None = None
        super().__init__(path)
        self.lost_bytes = 0
        self.is_cut_short = False
        if self.ring_bytes and self.state == FileState.RECORDING:
            with self._open() as file:
                self._copy = copy_of_ring(file)
            if self._copy is None:
                raise TraceError(f"The ring {path} turns too fast to be read. Pause it first.")
        with self._open() as file:
            self._read_header(file)
            # In this order, so that a live span is found open or finished, and its label defined.
            self._extents = self._scan(file)
            self.latest = {
                lane: max(extent.latest for extent in self._extents[ChunkKind.OPEN_SPANS, lane])
                for lane in self.lanes(ChunkKind.OPEN_SPANS)
            }
            self.open_spans = {
                lane: self._read(file, ChunkKind.OPEN_SPANS, lane) for lane in self.latest
            }
            notes = self._extents
            if self.state == FileState.RECORDING:
                self._extents, notes = self._scan(file), self._scan(file)
            self.notes = list(self._read_notes(file, notes))

    def _open(self) -> BinaryIO:
        return io.BytesIO(self._copy) if self._copy else super()._open()

    def lanes(self, kind: ChunkKind) -> list[int]:
        return sorted(lane for found, lane in self._extents if found == kind)

    def count(self, kind: ChunkKind) -> int:
        """At most this many records: of a ring, some are from before its horizon."""
        extents = (extent for lane in self.lanes(kind) for extent in self._extents[kind, lane])
        return sum(extent.used for extent in extents) // RECORDS[kind].itemsize

    def records(
        self, kind: ChunkKind, lane: int, chunks: slice = slice(None), spare: int = 0
    ) -> Column:
        """A lane's records, and then `spare` more for the caller to fill."""
        with self._open() as file:
            if file.read(FILE_HEADER.size)[24:72] != self._identity:
                raise TraceError(f"{self.path} was replaced after it was loaded. Load it again.")
            records = self._read(file, kind, lane, chunks, spare)
        if not self.horizon or lane == _RESTATED_LANE:
            return records
        is_kept = last_ticks(records) >= self.horizon
        is_kept[len(records) - spare :] = True
        return records if is_kept.all() else records[is_kept]

    def batches(self, kind: ChunkKind, lane: int) -> Iterator[Column]:
        for first in range(0, len(self._extents.get((kind, lane), ())), 16):
            yield self.records(kind, lane, slice(first, first + 16))

    def _scan(self, file: BinaryIO) -> _Extents:
        extents: _Extents = defaultdict(list)
        size, offset = file.seek(0, os.SEEK_END), max(self._first_chunk, FILE_HEADER.size)
        self.lost_bytes, self.is_cut_short = 0, max(offset, self._least_bytes) > size
        while offset < size:
            file.seek(offset)
            head = file.read(CHUNK_HEADER.size)
            if len(head) < CHUNK_HEADER.size:
                break
            magic, kind, length, used, lane, _, latest, sequence = CHUNK_HEADER.unpack(head)
            if magic != CHUNK_MAGIC or not CHUNK_HEADER.size + used <= length or length % 4096:
                # Chunks start on page boundaries, so the next good one can be found again.
                self.lost_bytes += min(4096, size - offset)
                offset += 4096
                continue
            present = min(used, size - offset - CHUNK_HEADER.size)
            if lane != _RESTATED_LANE or latest == self.horizon:
                extents[kind, lane].append(
                    _Extent(sequence, offset + CHUNK_HEADER.size, present, latest)
                )
            offset += length
        # Restated notes come first, since the others may refer to them.
        order = sorted(extents, key=lambda key: key[1] != _RESTATED_LANE)
        return {key: sorted(extents[key]) for key in order}

    def _read(
        self,
        file: BinaryIO,
        kind: ChunkKind,
        lane: int,
        chunks: slice = slice(None),
        spare: int = 0,
    ) -> Column:
        size = RECORDS[kind].itemsize
        extents = self._extents.get((kind, lane), [])[chunks]
        records = np.zeros(sum(extent.used // size for extent in extents) + spare, RECORDS[kind])
        room = records.view(np.uint8).data
        for extent in extents:
            whole = extent.used - extent.used % size
            file.seek(extent.offset)
            if file.readinto(room[:whole]) != whole:  # type: ignore[attr-defined]
                raise TraceError(f"{self.path} shrank after it was loaded. Load it again.")
            room = room[whole:]
        return records

    def _read_notes(self, file: BinaryIO, extents: _Extents) -> Iterator[Note]:
        for (kind, lane), chunks in extents.items():
            for chunk in chunks if kind == ChunkKind.NOTES else ():
                file.seek(chunk.offset)
                data, at = file.read(chunk.used), 0
                while at < len(data):
                    try:
                        note, length = _parse_note(data, at, lane)
                    except (struct.error, ValueError):
                        self.lost_bytes += 0 if self.is_cut_short else len(data) - at
                        break
                    yield note
                    at += length


def last_ticks(records: Column) -> Column:
    """When each record's event ended."""
    names = records.dtype.names or ()
    if "duration" in names:
        return np.add(records["start"], records["duration"])
    return records["tick"] if "tick" in names else np.full(len(records), np.iinfo(np.int64).max)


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
