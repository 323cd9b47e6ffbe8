"""The source of libraries, which a tape does not hold, from where they are still installed."""

import importlib.util
import os
import re
import socket
import stat
from collections.abc import Iterator, Mapping

from tapeline.events import Events
from tapeline.masking import mask_source
from tapeline.schema.layout import Origin

# A trace can name any file. Only those among Python's libraries are opened for it.
_INSTALLED = re.compile(
    r"[/\\]((site|dist)-packages|lib(64)?/python\d[^/]*|Lib)[/\\](?!.*\.\.).*\.py\Z"
)
_LARGEST = 8 << 20  # as for the source that a tape holds


class SourcesAtHand(Mapping[str, str]):
    """A trace's sources. A library's file that it lacks is read if it is the very one that ran."""

    def __init__(self, events: Events) -> None:
        self._stored, self._read = events.sources, dict[str, str | None]()
        self._files = {frame.file for frame in events.frames if frame.origin != Origin.USER}
        starts = [
            process.epoch_ns + process.start_ns
            if process.epoch_ns and process.host == socket.gethostname()
            else 0
            for process in events.processes
        ]
        self._start_ns = 0 if events.is_imported else min(starts, default=0)

    def __getitem__(self, file: str) -> str:
        if file in self._stored:
            return self._stored[file]
        if file not in self._read:
            is_library = file in self._files and os.path.isabs(file) and _INSTALLED.search(file)
            self._read[file] = unchanged_text(file, self._start_ns) if is_library else None
        if (text := self._read[file]) is None:
            raise KeyError(file)
        return text

    def __iter__(self) -> Iterator[str]:
        return (file for file in sorted({*self._stored, *self._files}) if file in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def unchanged_text(file: str, since_ns: int) -> str | None:
    try:
        status = os.stat(file)
        # Unlike the time of its last write, no installer can set this one back.
        is_same = status.st_ctime_ns < since_ns
        if not (is_same and stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST):
            return None
        with open(file, "rb") as opened:
            return mask_source(importlib.util.decode_source(opened.read()))
    except (OSError, SyntaxError, ValueError, LookupError):
        return None
