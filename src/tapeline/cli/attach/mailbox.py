"""The folder through which the command and one process talk.

Python prints an error if a script that it was sent is gone when it gets to it. So a folder with a
script that has not run yet stays, for as long as the process lives. The script then does nothing.
"""

import ast
import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tapeline import record, system
from tapeline.cli.attach.target import Target
from tapeline.errors import RecordingError

_USUAL_PLACES = ("/tmp", "/var/tmp", "/dev/shm")


@functools.cache
def _source() -> str:
    return Path(record.__file__).with_name("bootstrap").joinpath("_tapeline_attach.py").read_text()


def script_with(terms: dict[str, Any]) -> str:
    """It knows its own text, so as to pass that on to workers."""
    terms = {**terms, "source": _source()}
    return f"terms = {terms!a}\n{_source()}"


class Mailbox:
    """Only the process's user can enter it. Requests in it hold until `withdraw`, or any death."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._is_awaited = False  # a script may yet be opened
        self._has_swept = False
        self._unread = b""
        prefix = f"{_prefix()}{target.pid}-{target.started}-"
        for place in filter(target.sees, (tempfile.gettempdir(), *_USUAL_PLACES)):
            with contextlib.suppress(OSError), target.as_its_user():
                if _is_safe(Path(place)):
                    self._path = Path(tempfile.mkdtemp(prefix=prefix, dir=place))
                    self._lock, self._answers = self._create("lock"), self._create("answers")
                    os.lockf(self._lock.fileno(), os.F_LOCK, 0)
                    return
        raise RecordingError(
            f"There is no temporary folder that process {self._target.pid} can use. Set TMPDIR to "
            "one that it sees and can write to, and that others cannot."
        )

    def _create(self, name: str) -> Any:
        return open(self._path / name, "x+b", 0, opener=system.open_private)

    def send(self, act: str, **terms: object) -> None:
        terms |= {"act": act, "folder": str(self._path), "pid": self._target.own_pid}
        try:
            with self._target.as_its_user(), self._create(f"{act}.py") as file:
                file.write(script_with(terms).encode())
        except OSError as error:
            raise RecordingError(
                f"Cannot write to {self._path}: {error.strerror}. Set TMPDIR to another folder."
            ) from None
        self._is_awaited = True  # before, since Ctrl-C can come at any moment
        try:
            self._target.send(str(self._path / f"{act}.py"))
        except RecordingError:
            self._is_awaited = False
            raise

    def answers(self) -> list[tuple[str, Any]]:
        """Those that are new."""
        *lines, self._unread = (self._unread + self._answers.read()).split(b"\n")
        if lines:
            self._is_awaited = False
            self._sweep()
        return [ast.literal_eval(line.decode()) for line in lines]

    def withdraw(self) -> None:
        self._lock.close()

    def close(self) -> None:
        self.withdraw()
        self.answers()
        self._answers.close()
        if not (self._is_awaited and self._target.is_running()):
            with self._target.as_its_user():
                shutil.rmtree(self._path, ignore_errors=True)

    def _sweep(self) -> None:
        """Of ended processes, and of this one, whose answer shows that no other script waits."""
        if self._has_swept:
            return
        self._has_swept = True
        with contextlib.suppress(OSError), self._target.as_its_user():
            for path in self._path.parent.iterdir():
                named = re.fullmatch(rf"{_prefix()}(\d+)-(\d+)-\w+", path.name)
                if named and path != self._path:
                    pid, started = map(int, named.groups())
                    if pid == self._target.pid or not system.is_running(pid, started):
                        shutil.rmtree(path, ignore_errors=True)


def _prefix() -> str:
    """Containers can share a temporary folder, and each has its own numbers for processes."""
    return f"tapeline-attach-{system.pid_namespace()}-"


def _is_safe(folder: Path) -> bool:
    """Whether nobody else can put another folder in the place of one that is made here."""
    status = folder.stat()
    is_shared = status.st_mode & 0o022 and not status.st_mode & 0o1000
    return status.st_uid in (0, os.geteuid()) and not is_shared
