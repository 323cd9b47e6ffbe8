"""The job's bound on disk, as in `native/core/budget.cpp`, from the sizes of the tape's files."""

import contextlib
import os
import shutil

_MOST_BYTES = 4_000_000_000
_SHARE_OF_FREE = 10


class Room:
    def __init__(self, tape: bytes, is_unlimited: bool) -> None:
        self._tape, self._is_unlimited = tape, is_unlimited
        self._tenth = (shutil.disk_usage(tape).free + self._taken()) // _SHARE_OF_FREE

    def has(self, count: int) -> bool:
        if self._is_unlimited:
            return True
        is_nearly_full = shutil.disk_usage(self._tape).free - count < self._tenth
        return not is_nearly_full and self._taken() + count <= min(self._tenth, _MOST_BYTES)

    def _taken(self) -> int:
        taken = 0
        with os.scandir(self._tape) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    taken += os.path.getsize(entry)
        return taken
