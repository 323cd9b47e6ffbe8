"""Stores the text that ran, masked, where the native recorder is not built."""

import os
from collections.abc import Callable

from tapeline.masking import mask_source
from tapeline.record.source_check import compiles_to, is_unchanged, live_codes
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import NoteKind

_LARGEST_SOURCE = 8 << 20


class Sources:
    """The source files of one process's tape."""

    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note
        self._stored: dict[str, bytes] = {}

    def store(self, file: str) -> None:
        text = _read(file)
        if text is None:
            # Some modules have a `__file__` that is made up.
            if not file.startswith("<") and live_codes({file}):
                self._report(HealthCode.SOURCE_UNREADABLE, file)
        elif is_unchanged(file) or _fits(file, text):
            self._stored[file] = text
            # As the native recorder does: byte for byte, whichever encoding the file declares.
            masked = mask_source(text.decode("latin-1")).encode("latin-1")
            self._note(NoteKind.SOURCE, (), _name(file), masked)
        else:
            self._report(HealthCode.SOURCE_CHANGED, file)

    def report_reloaded(self) -> None:
        for file, text in list(self._stored.items()):
            if _read(file) not in (text, None) and not _fits(file, text, if_none=True):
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
    except OSError:
        return None


def _fits(file: str, text: bytes, if_none: bool = False) -> bool:
    codes = live_codes({file})[file].values()
    return compiles_to(text, codes) if codes else if_none
