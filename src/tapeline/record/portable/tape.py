"""Writes a process's file with plain writes, where the native recorder is not built."""

import contextlib
import errno
import inspect
import itertools
import os
import re
import struct
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from types import FrameType

from tapeline import layout, system
from tapeline.layout import (
    CHUNK_HEADER,
    FILE_HEADER,
    NOTE_HEADER,
    ChunkKind,
    FileState,
    NoteKind,
    Origin,
)
from tapeline.record.portable.room import Room
from tapeline.record.portable.sources import Sources

_PAGE = 4096
_LARGEST_CHUNK = 1 << 20
_USED_AT = 12  # in a chunk's header

CodeSettings = tuple[dict[str, int], bool]  # each path prefix's origin, and whether to store source
now = time.perf_counter_ns  # a tick is a nanosecond


def _anchor() -> tuple[int, int, int]:
    tick = now()
    return tick, tick, time.time_ns()


class PortableTape:
    def __init__(self, path: bytes, room: Room) -> None:
        self._path, self.room = path, room
        self.error = 0
        self.files: dict[str, int] = {}  # those that events point at, and their origins
        self._file = open(path, "xb", buffering=0, opener=system.open_private)  # noqa: SIM115
        self.sources = Sources(self.note)
        system.try_lock(self._file, shared=False)
        # Re-entrant, because a signal handler or a finalizer can record in the middle of a write.
        self._lock = threading.RLock()
        self._is_writing = False
        self._pending: list[tuple[int, int, bytes]] = []
        self._start = _anchor()
        self._size = _PAGE
        self._chunks: dict[tuple[int, int], list[int]] = {}  # offset, bytes, used
        self._ids = itertools.count(1)
        self._defined: dict[object, int] = {}
        self._file.write(bytes(_PAGE))
        self._write_header(FileState.RECORDING, (0, 0, 0))

    def append(self, kind: ChunkKind, lane: int, record: bytes) -> None:
        with self._lock:
            self._pending.append((kind, lane, record))
            if self._is_writing:
                return
            self._is_writing = True
            try:
                while self._pending:
                    self._write(*self._pending.pop(0))
            except OSError as error:
                self.error = error.errno or 1
                self.close(FileState.FAILED)
            finally:
                self._is_writing = False

    def note(self, kind: NoteKind, numbers: Sequence[int], *texts: str | bytes) -> None:
        body = struct.pack(f"<{len(numbers)}q", *numbers)
        for text in texts:
            data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            body += len(data).to_bytes(4, "little") + data
        head = NOTE_HEADER.pack(NOTE_HEADER.size + len(body), kind, len(numbers), len(texts))
        self.append(ChunkKind.NOTES, 0, head + body)

    def define(self, kind: NoteKind, numbers: tuple[int, ...], *texts: str) -> int:
        key = (kind, numbers, texts)
        if not (identifier := self._defined.get(key)):
            identifier = next(self._ids)
            self.note(kind, (identifier, *numbers), *texts)
            if len(self._defined) > 100_000:
                self._defined.clear()
            self._defined[key] = identifier
        return identifier

    def define_stack(self, innermost: FrameType, settings: CodeSettings) -> int:
        stack = 0
        for frame, line in reversed(list(traceback.walk_stack(innermost))):
            code = frame.f_code
            stack = self._define_frame(stack, code.co_filename, code.co_qualname, line, settings)
        return stack

    def define_profiled_files(self, settings: CodeSettings) -> None:
        """torch's profile has only the end of each path, and no source."""
        profile = self._path.removesuffix(layout.PROCESS_SUFFIX.encode())
        with (
            contextlib.suppress(OSError),
            open(profile + layout.KINETO_SUFFIX.encode(), "rb") as file,
        ):
            names = {name for line in file for name in re.findall(rb'([^/\\"]+\.py)\(', line)}
            for module in list(sys.modules.values()):
                # Not by getattr(), which would wake a lazy module.
                path = inspect.getattr_static(module, "__file__", None)
                if isinstance(path, str) and os.fsencode(os.path.basename(path)) in names:
                    self._define_frame(0, os.path.abspath(path), "<module>", 1, settings)

    def _define_frame(
        self, caller: int, file: str, function: str, line: int | None, settings: CodeSettings
    ) -> int:
        stored = file.replace(os.sep, "/")  # readers know torch's files by such paths
        if file not in self.files:
            self.files[file] = _origin_of(file, settings[0])
            if self.files[file] == Origin.USER and settings[1]:
                self.sources.store(file)
        if self.files[file] == Origin.TAPELINE:
            return caller
        code = self.define(NoteKind.CODE, (0, self.files[file]), stored, function)
        return self.define(NoteKind.FRAME, (caller, code, line or 0, 0))

    def close(self, state: FileState) -> None:
        with self._lock, self._file:
            if not self._file.closed:
                self._write_header(state, _anchor())

    def expect_exit(self, is_expected: bool) -> None:
        state, end = (
            (FileState.EXITED, _anchor()) if is_expected else (FileState.RECORDING, (0, 0, 0))
        )
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._write_header(state, end)

    def abandon(self) -> None:
        """In a forked child, which shares the parent's position in the file."""
        self._file.close()

    def _write(self, kind: int, lane: int, record: bytes) -> None:
        if self._file.closed:
            return
        chunk = self._chunks.get((kind, lane), [0, 0, 0])
        if CHUNK_HEADER.size + chunk[2] + len(record) > chunk[1]:
            wanted = max(CHUNK_HEADER.size + len(record), min(2 * chunk[1], _LARGEST_CHUNK))
            if not self.room.has(wanted):
                raise OSError(errno.ENOSPC, "")
            chunk = self._chunks[kind, lane] = [self._size, -(-wanted // _PAGE) * _PAGE, 0]
            head = CHUNK_HEADER.pack(layout.CHUNK_MAGIC, kind, chunk[1], 0, lane, 0, 0, 0)
            self._write_at(self._size, head.ljust(chunk[1], b"\0"))
            self._size += chunk[1]
        self._write_at(chunk[0] + CHUNK_HEADER.size + chunk[2], record)
        chunk[2] += len(record)
        self._write_at(chunk[0] + _USED_AT, chunk[2].to_bytes(4, "little"))

    def _write_at(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        while data:
            data = data[self._file.write(data) :]

    def _write_header(self, state: FileState, end: tuple[int, int, int]) -> None:
        earlier = [clock - 1_000_000 for clock in self._start]
        head = (layout.FILE_MAGIC, layout.FORMAT_VERSION, _PAGE, state, self.error)
        self._write_at(
            0, FILE_HEADER.pack(*head, *earlier, *self._start, *end, self._size, *[0] * 51)
        )


def _origin_of(file: str, prefixes: dict[str, int]) -> int:
    """The longest match decides."""
    matches = [
        (len(prefix), origin) for prefix, origin in prefixes.items() if file.startswith(prefix)
    ]
    if in_packages := re.match(r".*[/\\](site|dist)-packages[/\\]", file):
        matches.append((in_packages.end(), Origin.LIBRARY))
    return max(matches, default=(0, Origin.USER))[1]
