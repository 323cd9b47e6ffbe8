"""The start of a process's file, by name. `FileHeader` in `native/core/format.h` explains each."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tapeline.schema.layout import (
    FILE_HEADER,
    FILE_HEADER_END,
    FILE_MAGIC,
    FORMAT_VERSION,
    FileState,
)

HEADER_BYTES = FILE_HEADER.size + FILE_HEADER_END.size
_SLOTS = 16  # for losses, and for costs


class Anchor(NamedTuple):
    tick: int = 0
    monotonic_ns: int = 0
    wall_ns: int = 0


class ProcessMark(NamedTuple):
    boot: int = 0
    pid_namespace: int = 0
    pid: int = 0
    started: int = 0


@dataclass(kw_only=True)
class Header:
    """The fields are in the file's order."""

    magic: bytes = FILE_MAGIC
    version: int = FORMAT_VERSION
    first_chunk: int = 0
    state: int = FileState.RECORDING
    error: int = 0
    calibration: Anchor = field(default_factory=Anchor)
    start: Anchor = field(default_factory=Anchor)
    end: Anchor = field(default_factory=Anchor)
    file_bytes: int = 0
    losses: list[int] = field(default_factory=lambda: [0] * _SLOTS)
    ring_bytes: int = 0
    horizon: int = 0
    is_paused: int = 0
    costs: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)] * _SLOTS)
    writer: ProcessMark = field(default_factory=ProcessMark)
    flags: int = 0
    alive_wall_ns: int = 0
    dropped_files: int = 0
    clock_id: int = 0
    job_start_ns: int = 0

    @classmethod
    def unpack(cls, head: bytes) -> Self:
        """What `head` is too short for is zero."""
        head = head.ljust(HEADER_BYTES, b"\0")
        values = itertools.chain(
            FILE_HEADER.unpack_from(head), FILE_HEADER_END.unpack_from(head, FILE_HEADER.size)
        )

        def read_like(default: Any) -> Any:
            if not isinstance(default, list | tuple):
                return next(values)
            return getattr(default, "_make", type(default))(map(read_like, default))

        return cls(**{name: read_like(default) for name, default in vars(cls()).items()})

    def pack(self) -> bytes:
        values = _flat(list(vars(self).values()))
        count = len(FILE_HEADER.unpack(bytes(FILE_HEADER.size)))
        return FILE_HEADER.pack(*values[:count]) + FILE_HEADER_END.pack(*values[count:])


def _flat(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value]
    return [one for part in value for one in _flat(part)]
