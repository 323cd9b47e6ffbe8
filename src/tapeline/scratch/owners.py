"""Names a process so that another can tell, later, whether it has ended."""

import os
import sys
import zlib

from tapeline import system


def this_process() -> str:
    """A pid means something only in one boot and one container, and only until it is used again."""
    status = system.process_status(os.getpid())
    return f"{_boot()}-{system.pid_namespace()}-{os.getpid()}-{status.started if status else ''}"


def pid_of(owner: str) -> int:
    return int(owner.split("-")[2])


def has_ended(owner: str) -> bool | None:
    """None for a process of another boot, host or container."""
    here = f"{_boot()}-{system.pid_namespace()}-"
    pid, _, start = owner.removeprefix(here).partition("-")
    if not owner.startswith(here) or not pid.isdecimal():
        return None
    return not system.is_running(int(pid), int(start) if start.isdecimal() else None)


def shares_locks(owner: str, folder: str) -> bool:
    """Whether we would see its lock: a network filesystem may keep each host's to itself."""
    if owner.startswith(f"{_boot()}-"):
        return True
    device = os.stat(folder).st_dev
    return sys.platform == "linux" and os.path.exists(
        f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    )


def _boot() -> str:
    return f"{system.boot_id() or zlib.crc32(os.fsencode(system.host_name())):x}"
