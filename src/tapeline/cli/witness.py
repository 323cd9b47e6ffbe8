"""A process beside the program that tells the launcher which signals the program got by itself.

Ctrl-C, `timeout` and schedulers signal a whole group, and `kill PID` only the launcher. The witness
gets only the first kind. It runs this file with nothing but the standard library, and has the
program's words on its command line, so that `pkill` picks it just when it picks the program.
"""

import contextlib
import os
import select
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator

_TURN_SECONDS = 0.2
_MEMORY_SECONDS = 1  # a signal that the launcher has not asked about by then was not sent to it
# The launcher's words are a byte each, but for the first: a line with the program's pid.
_ASK, _STOPPING, _AWAKE = b"?", b"z", b"!"


class Witness:
    """The launcher's end. Every signal must be blocked when it is made."""

    def __init__(self, command: list[str]) -> None:
        import subprocess

        folder, file = os.path.split(__file__)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", file, *command],
            cwd=folder,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self.pid = self._process.pid

    def stand_by(self, program: int, *, as_guard: bool) -> None:
        """As a guard, it kills the program if the launcher dies."""
        self._tell(b"%d %d\n" % (program, as_guard))

    def sightings(self) -> Counter[int]:
        """The signals that it got lately, and has not told of yet."""
        assert self._process.stdout
        # One that was stopped along with the program would never answer.
        own = [signal.SIGCONT] if _is_stopped(self.pid) else []
        if own:
            self._process.send_signal(signal.SIGCONT)
        self._tell(_ASK)
        return Counter(map(int, self._process.stdout.readline().split())) - Counter(map(int, own))

    @contextlib.contextmanager
    def waking_me_with_program(self) -> Iterator[None]:
        """A launcher that is stopped cannot see the program go on."""
        self._tell(_STOPPING)
        try:
            yield
        finally:
            self._tell(_AWAKE)

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _tell(self, word: bytes) -> None:
        assert self._process.stdin
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                self._process.stdin.write(word)


def _is_stopped(pid: int) -> bool | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        return None


def _take_pending() -> list[int]:
    taken = []
    while signal.sigpending():
        taken.append(int(signal.sigwait(signal.valid_signals())))
    return taken


def _serve() -> None:
    launcher = os.getppid()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: None)  # macOS keeps no signal that would be ignored
    with open(0, "rb", buffering=0, closefd=False) as words:
        program, is_guard = map(int, words.readline().split())
    _take_pending()  # these may have come before the program was there
    seen: list[tuple[float, int]] = []
    word = _AWAKE
    while word:
        if select.select([0], [], [], _TURN_SECONDS)[0]:
            word = os.read(0, 1)
        now = time.monotonic()
        seen += [(now, number) for number in _take_pending()]
        if word == _ASK:
            print(*(number for _, number in seen), flush=True)
            seen, word = [], _AWAKE
        elif word == _STOPPING:
            seen = [(now, number) for _, number in seen]  # the launcher cannot ask meanwhile
            if _is_stopped(program) is False:
                os.kill(launcher, signal.SIGCONT)
        else:
            seen = [(then, number) for then, number in seen if then > now - _MEMORY_SECONDS]
    if is_guard:
        os.kill(program, signal.SIGKILL)


if __name__ == "__main__":
    _serve()
