"""Stores the text that ran, masked, where the native recorder is not built."""

import collections
import os
from collections.abc import Callable, Collection
from types import CodeType
from typing import NamedTuple

from tapeline.masking import mask_source
from tapeline.record.portable.writer import Writer
from tapeline.record.source_check import compiles_to, is_unchanged, live_codes
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import NoteKind

_LARGEST_SOURCE = 8 << 20


class _Fetched(NamedTuple):
    file: str
    codes: Collection[CodeType]  # that were alive when an event first pointed at it
    text: bytes | None
    is_unchanged: bool


class Sources:
    """The source files of one process's tape."""

    def __init__(self, note: Callable[..., None], writer: Writer) -> None:
        self.found: set[str] = set()
        self._note, self._writer = note, writer
        self._arrived: collections.deque[_Fetched] = collections.deque()
        self._stored: dict[str, bytes] = {}

    def fetch(self, file: str) -> None:
        """The writer reads it, since source often lies on the tape's server."""
        codes = live_codes({file})[file].values()

        def read(_: object) -> None:
            if (text := _read(file)) is not None:
                self.found.add(file)
            self._arrived.append(_Fetched(file, codes, text, is_unchanged(file)))

        self._writer.tell(read)

    def store_arrived(self) -> None:
        """On the program's threads: the check changes the warning filters for a moment."""
        while self._arrived:
            try:
                fetched = self._arrived.popleft()
            except IndexError:  # another thread was faster
                return
            self._store(fetched)

    def _store(self, fetched: _Fetched) -> None:
        file, codes, text = fetched.file, fetched.codes, fetched.text
        if text is None:
            # Some modules have a `__file__` that is made up.
            if not file.startswith("<") and codes:
                self._report(HealthCode.SOURCE_UNREADABLE, file)
        elif fetched.is_unchanged or (codes and compiles_to(text, codes)):
            self._stored[file] = text
            # As the native recorder does: byte for byte, whichever encoding the file declares.
            masked = mask_source(text.decode("latin-1")).encode("latin-1")
            self._note(NoteKind.SOURCE, (), _name(file), masked)
        else:
            self._report(HealthCode.SOURCE_CHANGED, file)

    def report_reloaded(self) -> None:
        for file, text in list(self._stored.items()):
            if _read(file) not in (text, None) and not _fits(file, text):
                self._report(HealthCode.SOURCE_CHANGED, file)

    def _report(self, code: str, file: str) -> None:
        self._note(NoteKind.HEALTH, (1,), code, _name(file))


def _name(file: str) -> str:
    return file.replace(os.sep, "/")


def _read(file: str) -> bytes | None:
    try:
        if not os.path.isfile(file) or os.path.getsize(file) > _LARGEST_SOURCE:
            return None
        with open(file, "rb") as source:
            return source.read()
    except (OSError, ValueError):
        return None


def _fits(file: str, text: bytes) -> bool:
    return compiles_to(text, live_codes({file})[file].values())
