"""What /proc says of another process, and which processes descend from it."""

import os
import re
import time
from functools import cached_property
from pathlib import Path

from tapeline import system
from tapeline.events import Process
from tapeline.record.invocation import Invocation, invocation
from tapeline.record.process import rank_in

_INTERPRETER = re.compile(r"/(lib)?python[\d.]*[a-z]?(\.so[\d.]*)?( \(deleted\))?$")
_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags


class Target:
    def __init__(self, pid: int, status: system.ProcessStatus) -> None:
        self.pid, self.status = pid, status

    @cached_property
    def is_reachable(self) -> bool:
        """The kernel checks the same for this file as for a debugger."""
        try:
            os.close(os.open(f"/proc/{self.pid}/mem", os.O_RDONLY))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return True

    @property
    def is_python(self) -> bool:
        return bool(self._interpreter) or (not self.is_reachable and self._is_run_as_python)

    def is_in_interpreter(self, address: int) -> bool:
        return any(address in addresses for addresses in self._interpreter)

    def described(self) -> Process:
        process = Process(self.pid, self.pid, name=self._name, state="live", end_ns=time.time_ns())
        process.start_ns, process.parent_pid = self._started_ns, self.status.parent
        # Its children inherit a rank's variables, and are no ranks.
        if not self._fork_of and not self._is_from_multiprocessing:
            pairs = (entry.partition("=") for entry in self._read("environ").split("\0"))
            vars(process).update(rank_in({name: value for name, _, value in pairs}))
        return process

    @property
    def command(self) -> str:
        """The user's program, if it was given with `-c`."""
        return "" if self._is_from_multiprocessing else self._invocation.command

    @property
    def loaded_ns(self) -> int:
        """When it began to read its source, on the wall clock."""
        return self._fork_of.loaded_ns if self._fork_of else self._started_ns

    def path_of(self, file: str) -> str:
        """A file as the process sees it, which may be in a container."""
        return f"/proc/{self.pid}/{'root' if os.path.isabs(file) else 'cwd'}/{file}"

    def cpu_ns(self) -> int:
        ticks = self._read("stat").rpartition(")")[2].split()[11:13]
        return _ns_of(sum(map(int, ticks)))

    def turns_of(self, tid: int) -> str:
        """Changes whenever that thread has run."""
        return self._read(f"task/{tid}/schedstat")

    @property
    def _started_ns(self) -> int:
        booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        return booted_ns + _ns_of(self.status.started + 1)

    @cached_property
    def _interpreter(self) -> list[range]:
        """Where its code and its globals are."""
        lines = (line for line in self._read("maps").split("\n") if _INTERPRETER.search(line))
        return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]

    @cached_property
    def _command_line(self) -> list[str]:
        return self._read("cmdline").split("\0")

    @property
    def _is_run_as_python(self) -> bool:
        return bool(_INTERPRETER.search(f"/{self._command_line[0]}"))

    @property
    def _invocation(self) -> Invocation:
        return invocation(self._command_line) if self._is_run_as_python else Invocation()

    @property
    def _is_from_multiprocessing(self) -> bool:
        return self._invocation.command.startswith("from multiprocessing.")

    @cached_property
    def _parent(self) -> "Target | None":
        status = system.process_status(self.status.parent)
        return Target(self.status.parent, status) if status else None

    @cached_property
    def _fork_of(self) -> "Target | None":
        parent = self._parent
        is_fork = parent and self.status.flags & _FORKED_WITHOUT_EXEC and parent.is_python
        return parent if is_fork else None

    @property
    def _name(self) -> str:
        """Never its arguments, which can be secrets."""
        if self._is_from_multiprocessing and self._parent and self._parent.is_python:
            helper = re.match(r"from multiprocessing\.(?!spawn)(\w+)", self._invocation.command)
            return helper[1] if helper and not self._fork_of else self._parent._name
        return self._invocation.name if self._is_run_as_python else self._read("comm").strip()

    def _read(self, name: str) -> str:
        try:
            return Path(f"/proc/{self.pid}/{name}").read_bytes().decode(errors="backslashreplace")
        except OSError:
            return ""


def family_of(pid: int) -> list[Target]:
    """Parents first. A shell has this very command among its children, and that is left out."""
    found = ((one, system.process_status(one)) for one in system.with_descendants(pid))
    return [
        Target(one, status)
        for one, status in found
        if status and status.state != "Z" and one != os.getpid()
    ]


def _ns_of(ticks: int) -> int:
    return ticks * 1_000_000_000 // os.sysconf("SC_CLK_TCK")
