"""Whether the process that writes a file of a tape still runs."""

import os
import sys
import time

from tapeline import system
from tapeline.schema.layout import FILE_HEADER, FILE_HEADER_END, FileFlag, FileState

# A writer that cannot be seen from here has died when it has been silent for this long.
SILENCE_SECONDS = 30


def is_being_written(path: "str | os.PathLike[str]") -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(FILE_HEADER.size + FILE_HEADER_END.size)
        if not head:  # for a moment, before its header is written
            return time.time() - os.path.getmtime(path) < SILENCE_SECONDS
        head = head.ljust(FILE_HEADER.size + FILE_HEADER_END.size, b"\0")
        if FILE_HEADER.unpack_from(head)[3] != FileState.RECORDING:
            return False
        boot, pid_namespace, pid, started, flags, alive_ns, *_ = FILE_HEADER_END.unpack_from(
            head, FILE_HEADER.size
        )
        is_here = boot == system.boot_id()
        if not boot or (is_here and flags & FileFlag.IS_LOCKED):
            return _is_locked(path)
    except OSError:
        return False
    if is_here and pid_namespace == system.pid_namespace() and system.process_status(os.getpid()):
        status = system.process_status(pid)
        return bool(status and status.started == started and status.state != "Z")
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
