"""Whether a process should be recording now: by `tapeline pause`, and by the option `steps`.

Both are small files in the tape, so they reach every process on every host that shares it.
"""

import contextlib
import functools
import os
from collections.abc import Callable

from tapeline import system
from tapeline.record.config import Config, step_range
from tapeline.record.errands import Errands
from tapeline.schema.layout import SWITCH_SUFFIX

_WORDS = {True: b"on", False: b"off"}


class Switch:
    """This process's view of whether it should be recording."""

    def __init__(self, tape: str, config: Config, errands: Errands) -> None:
        self._errands = errands
        self._by_command, self._by_steps = _path(tape, "pause"), _path(tape, "steps")
        self._starts_on = not config.paused
        self._steps = step_range(config)
        self._step: int | None = None  # until this process has counted one itself
        self._leads = False
        self._commanded = self._led_into_steps = True
        # The count can start again, and reach the steps anew. What was recorded before is void.
        self.false_starts = 0
        self.has_left_steps = False

    def look(self) -> None:
        self.learn([_read(path) for path in self.paths])

    def learn(self, contents: list[bytes]) -> None:
        """What the files at `paths` hold. The rest goes by that, so as not to wait for a server."""
        self._commanded = _says_on(contents[0], self._starts_on)
        if self._steps:
            self._led_into_steps = _says_on(contents[1], 0 in self._steps)
            if self._step is None and (number := contents[1].partition(b" ")[2]).isdigit():
                self.false_starts = int(number)

    def continue_in_child(self) -> None:
        self._step, self._leads, self.has_left_steps = None, False, False

    @property
    def paths(self) -> list[str]:
        return [self._by_command, *([self._by_steps] if self._steps else [])]

    def is_on(self) -> bool:
        return self._commanded and self._is_in_steps()

    def move_to_step(self, step: int) -> bool:
        """Return whether that may have turned it on or off."""
        before, self._step = self._step, step
        if not self._steps or (
            before is not None and (before in self._steps) == (step in self._steps)
        ):
            return False
        if ((before or 0) in self._steps) != (is_in := step in self._steps):
            self.false_starts += self.has_left_steps
            self._leads, self._led_into_steps, self.has_left_steps = True, is_in, not is_in
            content = b"%s %d" % (_WORDS[is_in], self.false_starts)
            self._tell_followers(functools.partial(_write, content=content))
        return True

    def close(self) -> None:
        if self._leads:
            self._tell_followers(os.remove)

    def _tell_followers(self, change: Callable[[str], None]) -> None:
        def errand() -> None:
            with contextlib.suppress(OSError):
                change(self._by_steps)

        self._errands.run("pass the steps on", errand)

    def _is_in_steps(self) -> bool:
        if self._steps is None:
            return True
        # A process with no steps of its own, such as a loader's worker, follows those with some.
        if self._step is None:
            return self._led_into_steps
        return self._step in self._steps


def turn(tape: str, is_on: bool) -> None:
    _write(_path(tape, "pause"), _WORDS[is_on])


def _path(tape: str, name: str) -> str:
    return os.path.join(tape, name + SWITCH_SUFFIX)


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(16)
    return b""


def _says_on(content: bytes, default: bool) -> bool:
    return content.split()[:1] != [_WORDS[False]] if content else default


def _write(path: str, content: bytes) -> None:
    """In one go, so that no process reads it empty."""
    draft = f"{path}.{os.urandom(4).hex()}{SWITCH_SUFFIX}"
    with open(draft, "xb", opener=system.open_private) as file:
        file.write(content)
    os.replace(draft, path)
