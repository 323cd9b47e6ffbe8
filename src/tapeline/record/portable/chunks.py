"""A process's file, written with plain writes. At its bound it reuses its oldest chunks."""

import collections
import errno
import itertools
import time
from dataclasses import dataclass, field

from tapeline import system
from tapeline.record.portable.room import Room
from tapeline.schema import layout
from tapeline.schema.file_header import Anchor, Header
from tapeline.schema.layout import CHUNK_HEADER, FileState

now = time.perf_counter_ns  # a tick is a nanosecond

_PAGE = 4096
_LARGEST_CHUNK = 1 << 20
_USED_AT = 12  # in a chunk's header
_SMALLEST_STRETCH = 64 << 10


def _anchor() -> Anchor:
    tick = now()
    return Anchor(tick, tick, time.time_ns())


@dataclass
class _Chunk:
    offset: int
    bytes: int
    used: int = 0


@dataclass
class _Stretch:
    start: int
    chunks: list[_Chunk] = field(default_factory=list)  # that go with it
    names: list[_Chunk] = field(default_factory=list)  # an event under way may still need these
    bytes: int = 0


class ChunkFile:
    """One thread at a time. Raises OSError."""

    def __init__(self, path: bytes, room: Room) -> None:
        self.size = _PAGE
        self.stretch = _Stretch(0)  # names must be defined anew in each
        self._room = room
        self._stretches = collections.deque([self.stretch])
        self._unused: list[_Chunk] = []
        self._filling: dict[tuple[int, int, bool], _Chunk] = {}
        self._sequence = itertools.count(1)
        self._start, self._horizon = _anchor(), 0
        self.file = open(path, "xb", buffering=0, opener=system.open_private)  # noqa: SIM115
        system.try_lock(self.file, shared=False)
        self.file.write(bytes(_PAGE))
        self.write_header(FileState.RECORDING)

    def write(self, kind: int, lane: int, record: bytes, is_lasting: bool) -> None:
        chunk = self._filling.get((kind, lane, is_lasting), _Chunk(0, 0))
        needed = CHUNK_HEADER.size + len(record)
        if chunk.used + needed > chunk.bytes:
            wanted = min(2 * chunk.bytes, _LARGEST_CHUNK, max(self.size // 32, _PAGE))
            if self.stretch.bytes > max(self.size // 8, _SMALLEST_STRETCH):
                self._begin_stretch()
            chunk = self._filling[kind, lane, is_lasting] = self._take(needed, wanted)
            head = (layout.CHUNK_MAGIC, kind, chunk.bytes, 0, lane, 0, 0, next(self._sequence))
            self._write_at(chunk.offset, CHUNK_HEADER.pack(*head).ljust(chunk.bytes, b"\0"))
            if not is_lasting:
                is_names = kind == layout.ChunkKind.NOTES
                (self.stretch.names if is_names else self.stretch.chunks).append(chunk)
                self.stretch.bytes += chunk.bytes
        self._write_at(chunk.offset + CHUNK_HEADER.size + chunk.used, record)
        chunk.used += len(record)
        self._write_at(chunk.offset + _USED_AT, chunk.used.to_bytes(4, "little"))

    def write_header(self, state: FileState, error: int = 0) -> None:
        header = Header(
            first_chunk=_PAGE,
            state=state,
            error=error,
            calibration=Anchor(*(clock - 1_000_000 for clock in self._start)),
            start=self._start,
            end=Anchor() if state == FileState.RECORDING else _anchor(),
            file_bytes=self.size,
            ring_bytes=self._horizon and self.size,
            horizon=self._horizon,
            dropped_files=self._room.removed_files,
            job_start_ns=self._room.first_start_ns,
        )
        self._write_at(0, header.pack())

    def _take(self, needed: int, wanted: int) -> _Chunk:
        size = -(-max(needed, wanted) // _PAGE) * _PAGE
        while not (found := next((one for one in self._unused if one.bytes >= needed), None)):
            # However full the disk is, a few pages can say so.
            if self.size + size <= 8 * _PAGE or self._room.make(self.size, size):
                self.size += size
                return _Chunk(self.size - size, size)
            if len(self._stretches) == 1:
                raise OSError(errno.ENOSPC, "")
            self._drop_stretch()
        self._unused.remove(found)
        return _Chunk(found.offset, found.bytes)

    def _begin_stretch(self) -> None:
        self.stretch = _Stretch(now(), self.stretch.names)
        self._stretches.append(self.stretch)
        self._filling = {key: chunk for key, chunk in self._filling.items() if key[2]}

    def _drop_stretch(self) -> None:
        self._unused += self._stretches.popleft().chunks
        self._horizon = self._stretches[0].start
        self.write_header(FileState.RECORDING)

    def _write_at(self, offset: int, data: bytes) -> None:
        self.file.seek(offset)
        while data:
            data = data[self.file.write(data) :]
