"""A process's file, written with plain writes. At its bound it reuses its oldest chunks."""

import bisect
import collections
import contextlib
import errno
import itertools
import os
import struct
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tapeline import system
from tapeline.record.portable.room import Room
from tapeline.schema import layout
from tapeline.schema.file_header import Anchor, Header
from tapeline.schema.layout import CHUNK_HEADER, ChunkKind, FileFlag, FileState, Loss

now = time.perf_counter_ns  # a tick is a nanosecond

_PAGE = 4096
_LARGEST_CHUNK = 1 << 20
_USED_AT = 12  # in a chunk's header
_SMALLEST_STRETCH = 64 << 10
_SLOT_BYTES = 128
SLOT_NUMBER = struct.Struct("<I")  # comes before the record of an open span


def take_anchor() -> Anchor:
    tick = now()
    return Anchor(tick, tick, time.time_ns())


def bytes_in_stretch(file_bytes: int) -> int:
    return max(file_bytes // 8, _SMALLEST_STRETCH)


class Stream(NamedTuple):
    """Records that share their chunks."""

    kind: ChunkKind
    lane: int
    is_lasting: bool = False


@dataclass
class _Chunk:
    offset: int
    bytes: int
    used: int = 0

    @property
    def room(self) -> int:
        return self.bytes - CHUNK_HEADER.size - self.used


@dataclass
class _Stretch:
    start: int
    chunks: list[_Chunk] = field(default_factory=list)  # that go with it
    names: list[_Chunk] = field(default_factory=list)  # an event under way may still need these
    bytes: int = 0


class ChunkFile:
    """One thread at a time. Raises OSError."""

    def __init__(self, path: bytes, room: Room, start: Anchor, is_copied: bool) -> None:
        self.size = _PAGE
        self.written_at = self._synced_at = 0  # ticks
        self._room = room
        self._stretch = _Stretch(0)  # names must be defined anew in each
        self._stretches = collections.deque([self._stretch])
        self._unused: list[_Chunk] = []
        self._filling: dict[Stream, _Chunk] = {}
        self._slots: dict[Stream, list[int]] = collections.defaultdict(list)  # their offsets
        self._sequence = itertools.count(1)
        self._header = Header(
            first_chunk=_PAGE,
            calibration=Anchor(*(clock - 1_000_000 for clock in start)),
            start=start,
            file_bytes=_PAGE,
            flags=FileFlag.IS_COPIED if is_copied else 0,
        )
        self._file = open(path, "xb", buffering=0, opener=system.open_private)  # noqa: SIM115
        try:
            system.try_lock(self._file, shared=False)
            self._write_at(0, self._header.pack().ljust(_PAGE, b"\0"))
        except OSError:
            self.close()
            raise

    @property
    def has_news(self) -> bool:
        return self.written_at != self._synced_at

    @property
    def needs_seam(self) -> bool:
        return self._stretch.bytes > bytes_in_stretch(self.size)

    def write(self, stream: Stream, records: list[bytes]) -> None:
        if stream.kind != ChunkKind.OPEN_SPANS:
            return self._append(stream, records)
        offsets = self._slots[stream]
        latest = {SLOT_NUMBER.unpack_from(one)[0]: one[SLOT_NUMBER.size :] for one in records}
        for number, slot in latest.items():
            while len(offsets) <= number:
                self._append(stream, [bytes(_SLOT_BYTES)])
                chunk = self._filling[stream]
                offsets.append(chunk.offset + CHUNK_HEADER.size + chunk.used - _SLOT_BYTES)
            self._write_at(offsets[number], slot)

    def _append(self, stream: Stream, records: list[bytes]) -> None:
        data, written = b"".join(records), 0
        ends = list(itertools.accumulate(map(len, records)))
        while written < len(data):
            chunk = self._filling.get(stream, _Chunk(0, 0))
            next_bytes = ends[bisect.bisect_right(ends, written)] - written
            if is_new := next_bytes > chunk.room:
                chunk = self._add_chunk(stream, chunk.bytes, next_bytes, len(data) - written)
            end = ends[bisect.bisect_right(ends, written + chunk.room) - 1]
            part, written = data[written:end], end
            if is_new:
                head = CHUNK_HEADER.pack(
                    *(layout.CHUNK_MAGIC, stream.kind, chunk.bytes, 0, stream.lane, 0, 0),
                    next(self._sequence),
                )
                self._write_at(chunk.offset, (head + part).ljust(chunk.bytes, b"\0"))
                self._filling[stream] = chunk
            else:
                self._write_at(chunk.offset + CHUNK_HEADER.size + chunk.used, part)
            chunk.used += len(part)
            self._write_at(chunk.offset + _USED_AT, chunk.used.to_bytes(4, "little"))

    def pass_seam(self, tick: int) -> None:
        """All that was written ended before `tick`, and labels are defined anew from here on."""
        if self.needs_seam:
            self._stretch = _Stretch(tick, self._stretch.names)
            self._stretches.append(self._stretch)
            self._filling = {key: one for key, one in self._filling.items() if key.is_lasting}

    def reserve_beside(self, count: int) -> bool:
        return self._room.make(self.size, count)

    def count(self, loss: Loss) -> None:
        self._header.losses[loss] += 1
        self._write_header()

    def set_state(self, state: FileState, error: int = 0) -> None:
        self._header.state, self._header.error = state, error
        self._header.end = Anchor() if state == FileState.RECORDING else take_anchor()
        self._write_header()

    def sync(self) -> None:
        self._write_header()
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every filesystem can
                raise
        self._synced_at = self.written_at

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write_header(self) -> None:
        header = self._header
        header.file_bytes, header.ring_bytes = self.size, header.horizon and self.size
        header.dropped_files = self._room.removed_files
        header.job_start_ns = self._room.first_start_ns
        self._write_at(0, header.pack())

    def _add_chunk(self, stream: Stream, last_size: int, needed: int, waiting: int) -> _Chunk:
        steady = min(2 * last_size, self.size // 32)
        for_backlog = min(CHUNK_HEADER.size + waiting, self.size // 8)
        wanted = min(max(steady, for_backlog), _LARGEST_CHUNK)
        chunk = self._take(CHUNK_HEADER.size + needed, wanted)
        if not stream.is_lasting:
            is_names = stream.kind == ChunkKind.NOTES
            (self._stretch.names if is_names else self._stretch.chunks).append(chunk)
            self._stretch.bytes += chunk.bytes
        return chunk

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

    def _drop_stretch(self) -> None:
        self._unused += self._stretches.popleft().chunks
        self._header.horizon = self._stretches[0].start
        self._write_header()

    def _write_at(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        while data:
            data = data[self._file.write(data) :]
        self.written_at = now()
