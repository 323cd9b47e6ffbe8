"""Whether the process that writes a file of a tape still runs."""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tapeline import system
from tapeline.layout import FILE_HEADER, FILE_HEADER_END, FileFlag, FileState

# A writer that cannot be seen from here has died when it has been silent for this long.
SILENCE_SECONDS = 30


class ProcessMark(NamedTuple):
    """As in `native/core/format.h`."""

    boot: int
    pid_namespace: int
    pid: int
    started: int


def is_being_written(path: "str | os.PathLike[str]") -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(FILE_HEADER.size + FILE_HEADER_END.size)
        if not head:  # for a moment, before its header is written
            return time.time() - os.path.getmtime(path) < SILENCE_SECONDS
        head = head.ljust(FILE_HEADER.size + FILE_HEADER_END.size, b"\0")
        if FILE_HEADER.unpack_from(head)[3] != FileState.RECORDING:
            return False
        *mark, flags, alive_ns, _, _ = FILE_HEADER_END.unpack_from(head, FILE_HEADER.size)
        writer, here = ProcessMark(*mark), _mark_of("self")
        if not writer.boot or (here and here.boot == writer.boot and flags & FileFlag.IS_LOCKED):
            return _is_locked(path)
    except OSError:
        return False
    if here and (here.boot, here.pid_namespace) == (writer.boot, writer.pid_namespace):
        return _mark_of(str(writer.pid)) == writer
    return bool(time.time() - alive_ns / 1e9 < SILENCE_SECONDS)


def _is_locked(path: "str | os.PathLike[str]") -> bool:
    if sys.platform == "win32":
        try:
            os.rename(path, path)
        except PermissionError:  # while the file is open
            return True
        return False
    with open(path, "rb") as file:
        return system.try_lock(file, shared=True) is False


def _mark_of(process: str) -> ProcessMark | None:
    try:
        status = Path("/proc", process, "stat").read_bytes()
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None
    # The name before these fields can hold anything.
    state, *fields = status.rpartition(b")")[2].split()
    boot = int(boot_id.replace("-", "")[:16], 16)
    mark = ProcessMark(boot, pid_namespace, int(status.split()[0]), int(fields[18]))
    return None if state == b"Z" else mark
