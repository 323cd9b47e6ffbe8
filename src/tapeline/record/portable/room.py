"""The job's bound on disk, by the rules of `native/core/budget.h`, from its files as they are."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from tapeline.liveness import is_being_written
from tapeline.schema.file_header import HEADER_BYTES, Header
from tapeline.schema.layout import KINETO_SUFFIX, MOST_JOB_BYTES, PROCESS_SUFFIX, SHARE_OF_FREE


class Room:
    """How far one process's file may grow."""

    def __init__(self, file: str, ledger: str, is_unlimited: bool) -> None:
        self.removed_files = 0
        self.first_start_ns = 0  # of those, on the monotonic clock
        self._file, self._tape, self._is_unlimited = file, os.path.dirname(file), is_unlimited
        self._job_start = 0.0
        with contextlib.suppress(OSError):
            self._job_start = os.path.getmtime(ledger)
        taken = sum(status.st_size for _, status in self._others())
        self._tenth = (shutil.disk_usage(self._tape).free + taken) // SHARE_OF_FREE

    def make(self, held: int, more: int) -> bool:
        """Whether the file may grow, if need be at the cost of processes that have ended."""
        if self._is_unlimited:
            return True
        others = sorted(self._others(), key=lambda other: other[1].st_mtime)
        taken, freed = sum(status.st_size for _, status in others), 0
        bound = min(self._tenth, MOST_JOB_BYTES)
        is_nearly_full = shutil.disk_usage(self._tape).free - more < self._tenth
        ended = (
            (path, status)
            for path, status in (others if held < bound / 4 else ())
            if path.endswith(PROCESS_SUFFIX) and not is_being_written(path)
        )
        while held + more > (bound - taken + freed) * 2 / 3 or (is_nearly_full and more > freed):
            if not (oldest := next(ended, None)):
                return False
            with contextlib.suppress(OSError):
                self._remove(oldest[0])
                freed += oldest[1].st_size
        return True

    def _remove(self, path: str) -> None:
        with open(path, "rb") as file:
            header = Header.unpack(file.read(HEADER_BYTES))
        os.remove(path)
        self.removed_files += 1 + header.dropped_files
        starts = self.first_start_ns, header.job_start_ns, header.start.monotonic_ns
        self.first_start_ns = min(filter(None, starts), default=0)
        with contextlib.suppress(FileNotFoundError):
            os.remove(path.removesuffix(PROCESS_SUFFIX) + KINETO_SUFFIX)

    def _others(self) -> Iterator[tuple[str, os.stat_result]]:
        """The job's other files. An earlier job's are older than its ledger."""
        for name in os.listdir(self._tape):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path := os.path.join(self._tape, name))
                if path != self._file and 0 < self._job_start <= status.st_mtime:
                    yield path, status
