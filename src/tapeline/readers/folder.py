"""The processes' files of a tape, as a running job adds and removes them."""

import contextlib
import os
import time
from pathlib import Path

from tapeline.errors import TraceError
from tapeline.liveness import tape_behind
from tapeline.readers.opening import Files, find_files
from tapeline.readers.tape.clock import start_times
from tapeline.readers.tape.file import EmptyFileError, FileHeader, MissingFileError
from tapeline.schema.layout import SKIPPED_SUFFIX, is_beside_process_file, is_tape_file

_YOUNG_SECONDS = 2  # a file can be there for a moment before its header is


class TapeFolder:
    """`path` is anything that a verb takes for a tape, or will be."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.numbers: dict[Path, int] = {}  # of the processes, as every verb has them now
        self.skipped: list[Path] = []  # files that say why a process has no recording
        self._headers: dict[str, FileHeader] = {}  # as they were at first

    def new_files(self) -> list[FileHeader]:
        names = self._names()
        names -= {name for name in names - self._headers.keys() if is_beside_process_file(name)}
        skipped = {
            name for name in names - self._headers.keys() if name.lower().endswith(SKIPPED_SUFFIX)
        }
        self.skipped = sorted(map(Path, skipped))
        gone = self._headers.keys() - names
        new = {
            name: header
            for name in names - skipped - self._headers.keys()
            if (header := _header_of(Path(name)))
        }
        if gone or new:
            self._headers = {name: one for name, one in self._headers.items() if name not in gone}
            self._headers |= new
            starts = start_times(list(self._headers.values()))
            ordered = sorted(starts, key=lambda path: (starts[path], path))
            self.numbers = {path: number for number, path in enumerate(ordered)}
        return list(new.values())

    def _names(self) -> set[str]:
        # A job keeps up to 10,000 files, and `find_files` asks the system about each.
        with contextlib.suppress(OSError):
            prefix = f"{self._path}{os.sep}"
            names = {prefix + name for name in os.listdir(self._path)}
            if names and all(
                is_tape_file(os.path.basename(one)) for one in names - self._headers.keys()
            ):
                return names
        found = _find(self._path)
        return set(map(str, found.files)) if found and found.are_tapes else set()

    @property
    def is_json(self) -> bool:
        """And not one that is being streamed, which is followed through the tape behind it."""
        found = None if tape_behind(self._path) else _find(self._path)
        return bool(found and not found.are_tapes)


def _find(path: Path) -> Files | None:
    # Twice, since a job may remove its tape just as it is being listed.
    with contextlib.suppress(TraceError):
        return None if _is_yet_to_come(path) else find_files(path)
    return None if _is_yet_to_come(path) else find_files(path)


def _is_yet_to_come(path: Path) -> bool:
    """Whether there is nothing at a path, or a folder or a file with nothing in it."""
    try:
        if path.is_dir():
            return all(name.startswith(".") for name in os.listdir(path))
        return path.is_file() == path.exists() and not path.stat().st_size
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def _header_of(path: Path) -> FileHeader | None:
    try:
        return FileHeader(path)
    except (EmptyFileError, MissingFileError):
        return None
    except TraceError:
        with contextlib.suppress(OSError), path.open("rb") as file:
            if not any(file.read(8)) and time.time() - path.stat().st_mtime < _YOUNG_SECONDS:
                return None
        raise
