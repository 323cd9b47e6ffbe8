"""Why the system keeps this process out of another's memory, and what would let it in."""

import os
import sys
from pathlib import Path

from tapeline.escaping import printable

_PROC = Path("/proc")
_CAP_SYS_PTRACE = 1 << 19
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/secrets/kubernetes.io")
_CAPABILITY = (
    "Start the container with --cap-add SYS_PTRACE, or in Kubernetes add SYS_PTRACE to its "
    "securityContext.capabilities"
)


def why_not_permitted(pid: int) -> str:
    """One line with the cause and the remedy, for a caller that has been refused."""
    return f"Not permitted to reach process {pid}: {_cause_and_remedy(pid)}."


def _cause_and_remedy(pid: int) -> str:
    if sys.platform == "darwin":
        return "macOS lets only root into another process. Run this with sudo"
    if sys.platform == "win32":
        return "Windows asks for the debug privilege. Run this as an administrator"
    own, other = _status_of("self"), _status_of(pid)
    scope = _text_of(_PROC / "sys/kernel/yama/ptrace_scope").strip()
    if scope == "3":
        return (
            "kernel.yama.ptrace_scope is 3, which holds for root too until the machine restarts. "
            "Start the job with `tapeline run --paused`"
        )
    if not int(own.get("CapEff", "0"), 16) & _CAP_SYS_PTRACE and (
        reason := _without_capability(pid, own, other, scope)
    ):
        return reason
    if (tracer := other.get("TracerPid", "0")) != "0":
        return f"process {tracer} is tracing it, as a debugger does. Detach that first"
    if own.get("Seccomp", "0") != "0":
        return f"a seccomp filter may forbid it, as in a container. {_CAPABILITY}"
    return (
        "a security policy such as AppArmor or SELinux may forbid it, or it is outside this user "
        "namespace. Allow ptrace there, or start the job with `tapeline run --paused`"
    )


def _without_capability(pid: int, own: dict[str, str], other: dict[str, str], scope: str) -> str:
    """What the kernel demands of a process that lacks CAP_SYS_PTRACE. Empty if all is met."""
    user, group = (own.get(key, "").split()[:1] for key in ("Uid", "Gid"))
    is_root = user == ["0"]
    is_contained = is_root or any((_PROC / "self/root" / one).exists() for one in _CONTAINER_MARKS)
    lack = ", and this process lacks CAP_SYS_PTRACE" * is_contained
    # A container gives the capability only to its root.
    contained = _CAPABILITY + ", and run this as root" * (not is_root)
    remedy = contained if is_contained else "Run this with sudo"
    if scope == "2":
        return f"kernel.yama.ptrace_scope is 2, which lets only an administrator in{lack}. {remedy}"
    if others := [one for one in other.get("Uid", "").split()[:3] if [one] != user]:
        name = _user_name(int(others[0]))
        return f"it belongs to the user {name}{lack}. Run this as {name}, or else {_lower(remedy)}"
    if scope == "1":
        return (
            f"kernel.yama.ptrace_scope is 1, which lets only its ancestors in{lack}. {remedy}, or "
            "allow it on the machine with `sudo sysctl kernel.yama.ptrace_scope=0`"
        )
    has_other_group = any([one] != group for one in other.get("Gid", "").split()[:3])
    has_more_rights = int(other.get("CapPrm", "0"), 16) & ~int(own.get("CapEff", "0"), 16)
    if has_other_group or has_more_rights or _is_sealed(pid, user):
        return f"it runs with other rights than its user's, or has changed them{lack}. {remedy}"
    return ""


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _is_sealed(pid: int, user: list[str]) -> bool:
    """The kernel gives root the files of a process that is not dumpable."""
    try:
        return [str(os.stat(_PROC / str(pid) / "mem").st_uid)] != user
    except OSError:
        return False


def _user_name(uid: int) -> str:
    import pwd

    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return str(uid)


def _status_of(process: int | str) -> dict[str, str]:
    lines = _text_of(_PROC / str(process) / "status").split("\n")
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
