"""A file that holds whole events at every moment."""

import os

_PAGE = 4096
_BETWEEN_EVENTS = b",\n"


class GrowingFile:
    """A reader, or a kill, can cut a write only where a page ends. So no event lies across that.

    Raises OSError.
    """

    def __init__(self, path: str) -> None:
        self.size = 0  # with what is yet to be written, and without the ending
        self.ending = b""  # stands after the events, and moves along if more come
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._written = 0
        self._opening = self._written_ending = b""
        self._waiting: list[bytes | memoryview] = []

    def begin(self, opening: bytes, event: bytes) -> None:
        """The file is a bare array until it has an ending, and then gets `opening` too."""
        self._opening = opening
        self.add(b"[".ljust(len(opening)) + event.removeprefix(b","))

    def add(self, events: bytes) -> int:
        """Each brings the comma before it. Returns where the last one ends."""
        view, at = memoryview(events), 0
        while len(events) - at > (room := _PAGE - self.size % _PAGE):
            cut = events.rfind(_BETWEEN_EVENTS, at, at + room + len(_BETWEEN_EVENTS))
            if cut <= at and room == _PAGE:  # one that no page can hold
                cut = events.find(_BETWEEN_EVENTS, at + 1) % (len(events) + 1)
                self._append(view[at:cut])
            else:
                cut = max(cut, at)
                self._append(view[at:cut])
                self._append(b" " * (room - (cut - at)))
            at = cut
        self._append(view[at:])
        return self.size

    def flush(self) -> None:
        if not self._waiting and self.ending == self._written_ending:
            return
        data, self._waiting = b"".join([*self._waiting, self.ending]), []
        try:
            self._write(self._written, data)
        except OSError:
            self.size = self._written
            self._file.truncate(self.size)
            self._written_ending = b""
            raise
        if self._written_ending:
            self._file.truncate(self.size + len(self.ending))
        elif self.ending:
            self._write(0, self._opening)
        self._written, self._written_ending = self.size, self.ending

    def change(self, offset: int, character: bytes) -> None:
        self.flush()
        self._write(offset, character)

    @property
    def is_removed(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink == 0

    def _append(self, data: bytes | memoryview) -> None:
        if len(data):
            self._waiting.append(data)
            self.size += len(data)

    def _write(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
