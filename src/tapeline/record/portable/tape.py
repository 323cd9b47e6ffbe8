"""A process's notes and records, where the native recorder is not built."""

import contextlib
import inspect
import itertools
import os
import re
import struct
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType

from tapeline.record.portable.chunks import ChunkFile
from tapeline.record.portable.room import Room
from tapeline.record.portable.sources import Sources
from tapeline.schema import layout
from tapeline.schema.layout import NOTE_HEADER, ChunkKind, FileState, NoteKind, Origin

CodeSettings = tuple[dict[str, int], bool]  # each path prefix's origin, and whether to store source
_MOST_DEFINED = 100_000


class PortableTape:
    """One process's file, written by the program's own threads."""

    def __init__(self, path: bytes, room: Room) -> None:
        self._path, self._room = path, room
        self.error = 0
        self.files: dict[str, int] = {}  # those that events point at, and their origins
        self.sources = Sources(self.note)
        self._chunks = ChunkFile(path, room)
        # Re-entrant, because a signal handler or a finalizer can record in the middle of a write.
        self._lock = threading.RLock()
        self._is_writing = False
        self._pending: list[tuple[int, int, bytes, bool]] = []
        self._ids = itertools.count(1)
        self._defined: dict[object, int] = {}
        self._labels: dict[object, int] = {}

    def append(self, kind: ChunkKind, lane: int, record: bytes, is_lasting: bool = False) -> None:
        with self._lock:
            self._pending.append((kind, lane, record, is_lasting))
            if self._is_writing:
                return
            self._is_writing, stretch = True, self._chunks.stretch
            try:
                while self._pending and not self._chunks.file.closed:
                    self._chunks.write(*self._pending.pop(0))
            except OSError as error:
                self.error = error.errno or 1
                self.close(FileState.FAILED)
            finally:
                self._is_writing = False
                self._pending.clear()
            if self._chunks.stretch is not stretch:
                self._labels.clear()

    def note(self, kind: NoteKind, numbers: Sequence[int], *texts: str | bytes) -> None:
        """Only labels are ever dropped. The rest grows with the program, and not with its run."""
        body = struct.pack(f"<{len(numbers)}q", *numbers)
        for text in texts:
            data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            body += len(data).to_bytes(4, "little") + data
        head = NOTE_HEADER.pack(NOTE_HEADER.size + len(body), kind, len(numbers), len(texts))
        self.append(ChunkKind.NOTES, 0, head + body, is_lasting=kind != NoteKind.LABEL)

    def define(self, kind: NoteKind, numbers: tuple[int, ...], *texts: str) -> int:
        key, defined = (
            (kind, numbers, texts),
            self._labels if kind == NoteKind.LABEL else self._defined,
        )
        if not (identifier := defined.get(key)):
            identifier = next(self._ids)
            self.note(kind, (identifier, *numbers), *texts)
            if len(defined) > _MOST_DEFINED:
                defined.clear()
            defined[key] = identifier
        return identifier

    def reserve_beside(self, count: int) -> bool:
        return self._room.make(self._chunks.size, count)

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
        with self._lock, contextlib.suppress(OSError, ValueError), self._chunks.file:
            self._chunks.write_header(state, self.error)

    def expect_exit(self, is_expected: bool) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._chunks.write_header(FileState.EXITED if is_expected else FileState.RECORDING)

    def abandon(self) -> None:
        """In a forked child, which shares the parent's position in the file."""
        self._chunks.file.close()


def _origin_of(file: str, prefixes: dict[str, int]) -> int:
    """The longest match decides."""
    matches = [
        (len(prefix), origin) for prefix, origin in prefixes.items() if file.startswith(prefix)
    ]
    if in_packages := re.match(r".*[/\\](site|dist)-packages[/\\]", file):
        matches.append((in_packages.end(), Origin.LIBRARY))
    return max(matches, default=(0, Origin.USER))[1]
