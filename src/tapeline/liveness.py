"""Whether the process that writes a file of a tape still runs."""

import os
import sys
import time

from tapeline import system
from tapeline.schema.file_header import HEADER_BYTES, Header
from tapeline.schema.layout import FileFlag, FileState
from tapeline.schema.stream import tape_named_in

# A writer that cannot be seen from here has died when it has been silent for this long.
SILENCE_SECONDS = 30


def is_being_written(path: "str | os.PathLike[str]") -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            head = file.read(HEADER_BYTES)
        if not head:  # for a moment, before its header is written
            return time.time() - os.path.getmtime(path) < SILENCE_SECONDS
        header = Header.unpack(head)
        if header.state != FileState.RECORDING:
            return False
        writer = header.writer
        is_here = writer.boot == system.boot_id()
        if not writer.boot or (is_here and header.flags & FileFlag.IS_LOCKED):
            return _is_locked(path)
    except OSError:
        return False
    is_in_sight = is_here and writer.pid_namespace == system.pid_namespace()
    if is_in_sight and system.process_status(os.getpid()):
        return system.is_running(writer.pid, writer.started)
    return time.time() - header.alive_wall_ns / 1e9 < SILENCE_SECONDS


def pid_of_writer(path: "str | os.PathLike[str]") -> int:
    """By the name of a process's file. 0 unless that is of this host."""
    host, pid, _ = ["", "", *os.path.basename(path).rsplit("-", 2)][-3:]
    return int(pid) if host == system.host_in_file_names() and pid.isdecimal() else 0


def tape_behind(path: "str | os.PathLike[str]") -> str | None:
    """The tape that a JSON file is being written from, while it is."""
    if not (tape := tape_named_in(path)) or not os.path.isdir(tape):
        return None
    from tapeline import scratch  # a process that only joins a job does without its imports

    try:
        return None if scratch.is_unused(os.path.dirname(tape)) else tape
    except OSError:
        return None


def _is_locked(path: "str | os.PathLike[str]") -> bool:
    if sys.platform == "win32":
        try:
            os.rename(path, path)
        except PermissionError:  # while the file is open
            return True
        return False
    with open(path, "rb") as file:
        if (is_free := system.try_lock(file, shared=True)) is not None:
            return not is_free
    return system.is_running(pid, None) if (pid := pid_of_writer(path)) else False
