"""A running Python, as seen from outside, and the way to have it run a script."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tapeline import system
from tapeline.cli.missed import PYTHON_NAME
from tapeline.errors import RecordingError
from tapeline.liveness import halt_of
from tapeline.permission import why_not_permitted
from tapeline.record import notes

_OLDEST = (3, 14)
_VERSION_IN_MAPS = re.compile(
    rb"/(?:lib)?python(\d)\.(\d+)(t?)[a-z]*(?:\.so[.0-9]*)?(?: \(deleted\))?$", re.M
)
# For any Python, however old. Only one of the same version can send to another.
_SEND = """
import sys
if not hasattr(sys, "remote_exec"):
    sys.exit("version %d.%d" % sys.version_info[:2])
try:
    sys.remote_exec(int(sys.argv[1]), sys.argv[2])
except Exception as error:
    cause = error
    while cause and not isinstance(cause, PermissionError):
        cause = cause.__cause__
    sys.exit("forbidden" if cause else str(error))
"""


class ForbiddenError(RecordingError):
    """The system keeps this process out of another."""


class BusyError(RecordingError):
    """A process is being recorded already, and so the rest of its job is left alone too."""


class Target:
    """It stays the same process, though its number may pass to another."""

    def __init__(self, pid: int) -> None:
        self.pid, self._proc = pid, Path("/proc", str(pid))
        status = system.process_status(pid)
        if not status or status.state == "Z":
            raise RecordingError(
                f"There is no process {pid}. Give the number that `ps` shows for a running job."
            )
        self.started = status.started
        with self.looking():
            self._status = self._proc.joinpath("status").read_text(errors="replace")
            if (process := self._numbers("Tgid")[0]) != pid:
                raise RecordingError(f"{pid} is a thread. Give its process, which is {process}.")
            self._executable = os.readlink(self._proc / "exe")
            self._version = _VERSION_IN_MAPS.search(self._proc.joinpath("maps").read_bytes())
        self.user = self._numbers("Uid")[1]
        self.own_pid = (self._numbers("NSpid") or [pid])[-1]  # in a container, it knows another
        name = os.path.basename(self._executable).removesuffix(" (deleted)")
        self._is_interpreter = bool(PYTHON_NAME.fullmatch(name))
        self.is_python = self._is_interpreter or bool(self._version)

    def _numbers(self, key: str) -> list[int]:
        line = re.search(rf"^{key}:(.*)", self._status, re.M)
        return [int(word) for word in line[1].split()] if line else []

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise ForbiddenError(why_not_permitted(self.pid)) from None
        except (FileNotFoundError, ProcessLookupError):
            raise self.ended() from None

    def ended(self) -> RecordingError:
        if self.is_running():  # a thread of the kernel's, or one that is on its way out
            return RecordingError(
                f"Process {self.pid} runs no program. Give a Python job's number."
            )
        return RecordingError(f"Process {self.pid} ended before it could be recorded.")

    def is_running(self) -> bool:
        return system.is_running(self.pid, self.started)

    def is_stopped(self) -> bool:
        return halt_of(system.process_status(self.pid)) is not None

    def is_helper(self) -> bool:
        """A loader's worker gets an invitation from its loop. The others only wait to serve."""
        with self.looking():
            words = self._proc.joinpath("cmdline").read_bytes()
            name = self._proc.joinpath("comm").read_bytes()
        serves = re.search(
            rb"from multiprocessing\.resource_tracker |/torch/_inductor/compile_worker/", words
        )
        return bool(serves) or name == b"pt_data_worker\n" or self._is_forkserver(words)

    def _is_forkserver(self, words: bytes) -> bool:
        """Its children have the same command line."""
        status = system.process_status(self.pid)
        if not status or b"from multiprocessing.forkserver " not in words:
            return False
        with self.looking():
            return Path("/proc", str(status.parent), "cmdline").read_bytes() != words

    def sees(self, path: str) -> bool:
        """Whether this absolute path is the same to it. A service may have a /tmp of its own."""
        try:
            return (self._proc / "root" / path.lstrip("/")).samefile(path)
        except OSError:
            return False

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Against other commands, since it keeps only the latest script that it was sent.

        Opening its memory takes the same permission as sending does.
        """
        with contextlib.ExitStack() as stack:
            with self.looking():
                self._check_within_reach()
                memory = stack.enter_context(open(self._proc / "mem", "rb", 0))
            if system.try_lock(memory, shared=False) is False:
                raise BusyError(
                    f"Another `tapeline attach` is at work on process {self.pid}. Wait for its end."
                )
            yield

    def _check_within_reach(self) -> None:
        if self._version and (version := tuple(map(int, self._version.group(1, 2)))) < _OLDEST:
            raise self._too_old("{}.{}".format(*version))
        if os.geteuid() not in (0, self.user):
            raise RecordingError(
                f"Process {self.pid} is another user's. Run this as that user, or with sudo."
            )
        is_beside = os.path.samefile(self._proc / "ns/mnt", "/proc/self/ns/mnt")
        if not is_beside and not self.sees(self._executable):
            raise RecordingError(
                f"Process {self.pid} has other files than this one, as in a container. Run "
                "tapeline in there, as with `docker exec` or `kubectl exec`."
            )

    def _too_old(self, version: str) -> RecordingError:
        return RecordingError(
            f"Process {self.pid} runs Python {version}, and attaching needs 3.14 or newer: "
            f"tapeline injects no code with a debugger. `tapeline where --pid {self.pid}` shows "
            "what it is doing. To record a job later, start it with `tapeline run --paused`."
        )

    @contextlib.contextmanager
    def as_its_user(self) -> Iterator[None]:
        """So that root makes files which it can use, and no others than it could make itself."""
        if os.geteuid() == self.user:
            yield
            return
        group, groups = os.getegid(), os.getgroups()
        try:
            os.setgroups(self._numbers("Groups"))
            os.setegid(self._numbers("Gid")[1])
            os.seteuid(self.user)
            yield
        finally:
            os.seteuid(0)
            os.setegid(group)
            os.setgroups(groups)

    def send(self, script: str) -> None:
        """Its main thread runs the file when it next runs any Python. That may be never."""
        same = (*map(b"%d".__mod__, sys.version_info[:2]), b"t" * ("t" in sys.abiflags))
        arguments = ["-c", _SEND, str(self.pid), script]
        is_own = self._version is not None and self._version.groups() == same
        # With root's rights, another user's interpreter could do anything.
        is_trusted = is_own or str(self.user) in (str(os.geteuid()), os.environ.get("SUDO_UID"))
        if not self.is_running():
            raise self.ended()
        if is_own:
            done = _finished([sys.executable, "-I", "-S", *arguments])
        elif self._is_interpreter:
            needed = ("LD_LIBRARY_PATH", "PYTHONHOME")
            done = _finished(
                [self._executable, "-S", "-s", *arguments],
                executable=self._proc / "exe",
                env={key: text for key, text in self.environment().items() if key in needed},
                cwd="/",
                **({} if is_trusted else self._identity()),
            )
        else:
            raise self._needs_own_python("has Python embedded in it")
        if not done.returncode:
            return
        reason = last_line(done.stderr)
        if not self.is_running():
            raise self.ended()
        if reason.startswith("version "):
            raise self._too_old(reason.removeprefix("version "))
        if reason == "forbidden" and not is_trusted:
            raise self._needs_own_python("is another user's, whose Python root does not run")
        if reason == "forbidden":
            raise ForbiddenError(why_not_permitted(self.pid))
        if "debugging" in reason:
            raise RecordingError(
                f"Remote debugging is off in process {self.pid}. Start the job without "
                "PYTHON_DISABLE_REMOTE_DEBUG and -X disable-remote-debug, on a Python that is "
                "built with it, or with `tapeline run --paused`."
            )
        raise RecordingError(
            f"Python could not reach process {self.pid}: {reason}. If it has just started, try "
            "again. Else start the job with `tapeline run --paused`."
        )

    def _needs_own_python(self, why: str) -> RecordingError:
        return RecordingError(
            f"Process {self.pid} {why}. Run a tapeline that is installed for its version of Python."
        )

    def run_beside(
        self, python: str, source: str, variables: dict[str, str | None]
    ) -> "subprocess.CompletedProcess[str]":
        """In a new process with its user, folder and environment, and these changes to that."""
        if not (PYTHON_NAME.fullmatch(os.path.basename(python)) and os.path.exists(python)):
            python = sys.executable
        merged = {**self.environment(), **variables, "PYTHONPATH": None, "TAPELINE_RUN": None}
        return _finished(
            [python, "-P", "-"],
            source,
            env={key: text for key, text in merged.items() if text is not None},
            cwd=self._proc / "cwd",
            **self._identity(),
        )

    def environment(self) -> dict[str, str]:
        """As it was at its start."""
        with self.looking():
            entries = os.fsdecode(self._proc.joinpath("environ").read_bytes()).split("\0")
        return {key: text for key, _, text in (one.partition("=") for one in entries) if key}

    def _identity(self) -> dict[str, Any]:
        if os.geteuid() == self.user:
            return {}
        groups = self._numbers("Groups")
        return {"user": self.user, "group": self._numbers("Gid")[1], "extra_groups": groups}


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].rstrip(".")


def _finished(
    command: list[str], source: str = "", **options: Any
) -> "subprocess.CompletedProcess[str]":
    """What tapeline says in it, such as that it is compiling, is passed on at once."""
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        with subprocess.Popen(command, text=True, errors="replace", **pipes, **options) as child:
            assert child.stdin and child.stdout and child.stderr  # noqa: PT018
            with child.stdin:
                child.stdin.write(source)
            line = ""
            for line in child.stderr:
                if line.startswith("tapeline: "):
                    notes.say(line.removeprefix("tapeline: ").strip())
            printed = child.stdout.read()
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", f"{command[0]}: {error.strerror}")
    return subprocess.CompletedProcess(command, child.returncode, printed, line)
