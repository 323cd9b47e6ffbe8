"""Names a process so that another can tell, later, whether it has ended."""

import hashlib
import os
import sys

from tapeline import system


def this_process() -> str:
    """A pid means something only in one boot and one container, and only until it is used again."""
    return f"{_boot()}-{_pid_namespace()}-{os.getpid()}-{_status(os.getpid())[1]}"


def has_ended(owner: str) -> bool | None:
    """None for a process of another boot, host or container."""
    here = f"{_boot()}-{_pid_namespace()}-"
    pid, _, start = owner.removeprefix(here).partition("-")
    if not owner.startswith(here) or not pid.isdecimal():
        return None
    state, started = _status(int(pid))
    is_another = bool(start and started) and start != started
    return state == "Z" or is_another or not _exists(int(pid))


def shares_locks(owner: str, folder: str) -> bool:
    """Whether we would see its lock: a network filesystem may keep each host's to itself."""
    if owner.startswith(f"{_boot()}-"):
        return True
    device = os.stat(folder).st_dev
    return sys.platform == "linux" and os.path.exists(
        f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"
    )


def _boot() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            name = file.read()
    except OSError:
        name = os.fsencode(system.host_name())
    return hashlib.sha256(name).hexdigest()[:16]


def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def _status(pid: int) -> tuple[str, str]:
    """Its state and the time of its start, where /proc shows them."""
    try:
        if os.readlink("/proc/self") == str(os.getpid()):  # or it is another container's /proc
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].decode().split()
            return fields[0], fields[19]
    except OSError:
        pass
    return "", ""


def _exists(pid: int) -> bool:
    try:
        if sys.platform == "win32":  # where os.kill cannot merely ask
            import _winapi

            _winapi.CloseHandle(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid))
        else:
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
