"""A process's notes and records, where the native recorder is not built."""

import contextlib
import errno
import functools
import inspect
import itertools
import os
import re
import struct
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType

from tapeline.record.origins import origin_of
from tapeline.record.portable.chunks import SLOT_NUMBER, ChunkFile, Stream
from tapeline.record.portable.sources import Sources
from tapeline.record.portable.writer import Writer
from tapeline.schema import layout
from tapeline.schema.layout import NOTE_HEADER, ChunkKind, FileState, NoteKind, Origin

CodeSettings = tuple[dict[str, int], bool]  # each path prefix's origin, and whether to store source
_MOST_DEFINED = 100_000
_stream = functools.lru_cache(1024)(Stream)


class PortableTape:
    """What goes into one process's file."""

    def __init__(
        self, path: bytes, open_file: Callable[[], ChunkFile], is_remote: bool, leader: bytes
    ) -> None:
        self._path = path
        self.is_stalled = False
        self._has_stale_slots = False  # whose labels a ring is going to drop
        self._begun_since_renewal = 0
        self.files: dict[str, int] = {}  # those that events point at, and their origins
        self._ids = itertools.count(1)
        self._defined: dict[object, int] = {}
        self._labels: dict[object, int] = {}
        self.writer = Writer(open_file, is_remote, leader, on_seam=self._forget_labels)
        self.sources = Sources(self.note, self.writer)

    def append(self, kind: ChunkKind, lane: int, record: bytes, is_lasting: bool = False) -> None:
        self.writer.put(_stream(kind, lane, is_lasting), record)

    def set_slot(self, lane: int, number: int, record: bytes) -> None:
        self.append(ChunkKind.OPEN_SPANS, lane, SLOT_NUMBER.pack(number) + record, is_lasting=True)

    def renews_slots(self, open_spans: int) -> bool:
        """Asked as a span begins: whether to write all slots again. On average that is one each."""
        self._begun_since_renewal += 1
        if is_due := self._has_stale_slots and self._begun_since_renewal >= open_spans:
            self._has_stale_slots, self._begun_since_renewal = False, 0
        return is_due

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
        answers: list[bool] = []
        self.writer.ask(lambda file: answers.append(file.reserve_beside(count)))
        return any(answers)

    def define_stack(self, innermost: FrameType, settings: CodeSettings) -> int:
        stack = 0
        for frame, line in reversed(list(traceback.walk_stack(innermost))):
            code = frame.f_code
            stack = self._define_frame(stack, code.co_filename, code.co_qualname, line, settings)
        self.sources.store_arrived()
        return stack

    def close(self, state: FileState, settings: CodeSettings) -> int:
        """Return 0 or an errno."""
        # Only with a server that answers, since these read files on this thread.
        if not (error := self.writer.flush()):
            self._define_profiled_files(settings)
            error = self.writer.flush()
        if not error:
            self.sources.store_arrived()
            self.sources.report_reloaded()
        return self.writer.close(state, waits=error != errno.ETIMEDOUT)

    def _forget_labels(self) -> None:
        self._labels.clear()
        self._has_stale_slots = True

    def _define_profiled_files(self, settings: CodeSettings) -> None:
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
            self.files[file] = origin_of(file, settings[0])
            if self.files[file] == Origin.USER and settings[1]:
                self.sources.fetch(file)
        if self.files[file] == Origin.TAPELINE:
            return caller
        code = self.define(NoteKind.CODE, (0, self.files[file]), stored, function)
        return self.define(NoteKind.FRAME, (caller, code, line or 0, 0))
