"""One file of Chrome trace events, read through into rows. That takes nothing of the others."""

import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tapeline import progress
from tapeline.errors import TraceError
from tapeline.readers.chrome import limits
from tapeline.readers.chrome.document import Document
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.source import text_blocks
from tapeline.readers.chrome.streamed import Extras
from tapeline.schema.health import HealthCode

# Later than this, in 2001, a time is taken to count from 1970 and not from a boot or a start.
WALL_CLOCK_NS = 10**18


class File:
    """Its rows go to files in `folder`, if there is one."""

    def __init__(self, path: Path, folder: str | None) -> None:
        self.path = path
        losses = Losses()
        try:
            with path.open("rb") as file:
                self.records = Records(Document(self._blocks(file, losses), losses), losses, folder)
        except OSError as error:
            raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
        except RecursionError:
            raise limits.too_deep() from None
        rows, header = self.records.rows, self.records.header
        if not len(rows):
            raise limits.NotATrace(_why_empty(losses))
        self.first_ns = min(int(part.time_ns.min()) for part in rows)
        self.last_ns = max(int((part.time_ns + part.dur_ns.clip(0)).max()) for part in rows)
        holder = header if "baseTimeNanoseconds" in header else header.get("viztracer_metadata")
        self.base_ns = _base_ns(as_dict(holder).get("baseTimeNanoseconds"))
        # tapeline's own times count from the start of the recording, and are kept so.
        keeps_times = self.records.is_own and 0 <= self.first_ns < WALL_CLOCK_NS
        self.zero_ns = self.base_ns + (0 if keeps_times else self.first_ns)
        self.extras = Extras(self.records)
        if self.extras.first_ns is not None:  # the file was begun before its program
            self.first_ns = min(self.extras.first_ns, self.last_ns)
            self.zero_ns = self.base_ns + self.first_ns

    def _blocks(self, file: BufferedReader, losses: Losses) -> Iterator[bytes]:
        size = max(1, self.path.stat().st_size)
        for block in text_blocks(file, losses):
            progress.announce(f"reading {name_of(self.path)}", file.tell() / size)
            yield block

    def order(self) -> tuple[object, ...]:
        """By rank, and then by name with numbers as numbers."""
        rank = whole(as_dict(self.records.header.get("distributedInfo")).get("rank"))
        name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), self.path.name)
        return rank is None, rank, name


def read(path: Path, folder: str | None) -> File | limits.Refusal:
    try:
        return File(path, folder)
    except limits.Refusal as refusal:
        return refusal


def _base_ns(value: object) -> int:
    """Tools that rewrite a trace may turn so long a number into text, or a float."""
    try:
        return msgspec.convert(
            value, Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)], strict=False
        )
    except msgspec.ValidationError:
        return 0


def _why_empty(losses: Losses) -> str:
    if losses[HealthCode.NO_TIMESTAMP]:
        return "has no event with a usable `ts`. Times must be numbers of microseconds."
    if losses[HealthCode.CUT_SHORT] or losses[HealthCode.DAMAGED]:
        return "is cut short or damaged, and has no whole event. Copy it again."
    return "holds no trace events. Was the profiler running while the program did its work?"


def name_of(path: Path) -> str:
    return path.name.encode(errors="backslashreplace").decode()


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
