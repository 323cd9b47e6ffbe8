"""How large a streamed file may grow."""

import shutil
from typing import NamedTuple

from tapeline.schema.health import HealthCode
from tapeline.schema.layout import MOST_JOB_BYTES, SHARE_OF_FREE, Limit
from tapeline.units import plural

# The writer must remember each, at about a kilobyte.
_MOST_LABELS = 1_000_000
_LIFT = "To keep more, record with --max-size unlimited."


class Reason(NamedTuple):
    """For a file to end before its program does."""

    code: HealthCode
    message: str


class Bound:
    """By the rules for a tape. The default bound is for the file and its tape together."""

    def __init__(self, folder: str, limit: Limit, size: int) -> None:
        self._folder, self._limit = folder, limit
        self._tenth = shutil.disk_usage(folder).free // SHARE_OF_FREE
        self._most = size if limit == Limit.MAX_SIZE else min(self._tenth, MOST_JOB_BYTES)

    def room(self, file_bytes: int, tape_bytes: int, labels: int) -> tuple[int, Reason]:
        """The bytes that are left, and what to say when they have run out."""
        free = shutil.disk_usage(self._folder).free
        if self._limit == Limit.UNLIMITED:
            return free, Reason(HealthCode.DISK_FULL, "The disk was full. The program ran on.")
        if self._limit == Limit.MAX_SIZE:
            left, why = self._most - file_bytes, "Recording stopped at max_size."
        else:
            left = self._most - file_bytes - tape_bytes
            why = f"Recording stopped at its bound: a tenth of the free disk, or 4 GB. {_LIFT}"
        if labels > _MOST_LABELS:
            counted = plural(_MOST_LABELS, "name")
            left, why = 0, f"Recording stopped at {counted}, shapes and arguments. {_LIFT}"
        if free - self._tenth < left:
            why = "Recording stopped, since nine tenths of the space that was free had been used."
            return free - self._tenth, Reason(HealthCode.DISK_NEARLY_FULL, why)
        return left, Reason(HealthCode.SIZE_LIMIT, why)
