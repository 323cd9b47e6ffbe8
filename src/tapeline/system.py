"""What Python offers only on some operating systems."""

import os
import sys
from collections.abc import Callable
from typing import IO, Any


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
