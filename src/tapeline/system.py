"""What Python offers only on some operating systems."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import IO, Any, NamedTuple


def host_name() -> str:
    if sys.platform != "win32" and hasattr(os, "uname"):
        return os.uname().nodename
    import socket

    return socket.gethostname()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def at_fork(**hooks: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def try_lock(file: IO[Any] | int, *, shared: bool) -> bool | None:
    """Whether it got a lock that lasts while the file is open. None where there are no locks."""
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


def open_private(path: "str | bytes", flags: int) -> int:
    """An opener for `open`. A new file is its owner's alone, and a link is not followed."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)


def host_in_file_names() -> str:
    return host_name().replace(os.sep, "_")


class ProcessStatus(NamedTuple):
    state: str  # Z for a zombie, T or t when it is stopped
    parent: int
    flags: int
    started: int  # in the kernel's ticks since its boot


def process_status(pid: int) -> ProcessStatus | None:
    """None if there is no such process, or no /proc of this container's own to show it."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()  # the name before can hold anything
        return ProcessStatus(fields[0].decode(), int(fields[1]), int(fields[6]), int(fields[19]))
    except (OSError, IndexError):
        return None


def with_descendants(pid: int) -> list[int]:
    """Parents first."""
    pids = [pid]
    if not os.path.exists("/proc/thread-self/children"):  # a kernel can be built without these
        everyone = sorted(int(name) for name in os.listdir("/proc") if name.isdecimal())
        parents = {one: status.parent for one in everyone if (status := process_status(one))}
        for parent in pids:
            pids += [one for one in parents if parents[one] == parent]
        return pids
    for parent in pids:
        for file in _files_of_children(parent):
            with contextlib.suppress(OSError), open(file, "rb") as listed:
                pids += map(int, listed.read().split())
    return pids


def _files_of_children(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{tid}/children" for tid in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def is_running(pid: int, started: int | None) -> bool:
    """Neither a zombie nor a later process with its pid counts, where /proc can tell."""
    if status := process_status(pid):
        return status.state != "Z" and started in (None, status.started)
    try:
        if sys.platform == "win32":  # where os.kill cannot merely ask
            import _winapi

            _winapi.CloseHandle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid))
        else:
            os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return pid > 0  # 0 stands for this process's group


def boot_id() -> int:
    """The same in every container under one running kernel. 0 where that is not known."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return int(file.read().replace(b"-", b"")[:16], 16)
    except (OSError, ValueError):
        return 0


def pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0
