"""Runs the user's command so that, from outside, `tapeline run` behaves as the command would."""

import os
import signal
import subprocess
import sys
from typing import NoReturn

from tapeline.errors import ArgumentError

_PASSED_ON = {
    getattr(signal, f"SIG{name}")
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM")
    if hasattr(signal, f"SIG{name}")
}


class _Witness:
    """A process in the same group that only collects signals.

    Ctrl-C, `timeout` and job schedulers signal the whole group, and so reach the program by
    themselves. `kill PID` reaches only us. The witness gets only the first kind.
    """

    def __init__(self) -> None:
        questions, self._ask = os.pipe()
        self._hear, answers = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._ask)
                while number := os.read(questions, 1):
                    os.write(answers, b"y" if signal.sigtimedwait(number, 0.05) else b"n")
            finally:
                os._exit(0)
        os.close(questions)
        os.close(answers)

    def also_got(self, number: int) -> bool:
        try:
            os.write(self._ask, bytes([number]))
            return os.read(self._hear, 1) == b"y"
        except OSError:
            return False

    def dismiss(self) -> None:
        os.close(self._ask)
        os.close(self._hear)
        os.waitpid(self._pid, 0)


def run_command(command: list[str], environment: dict[str, str]) -> int:
    """Return its exit code, or minus the signal that ended it."""
    if not hasattr(signal, "sigtimedwait"):
        return _run_without_witness(command, environment)
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    witness = _Witness()
    try:
        pid = _spawn(command, environment, mask)
        while True:
            number = signal.sigwait(awaited)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                break
            if number != signal.SIGCHLD and not witness.also_got(number):
                os.kill(pid, number)
        # The Ctrl-C that ended the program must not end the summary too.
        while signal.sigtimedwait(awaited, 0):
            pass
        return os.waitstatus_to_exitcode(status)
    finally:
        witness.dismiss()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_without_witness(command: list[str], environment: dict[str, str]) -> int:
    """On macOS and Windows. Ctrl-C reaches the program by itself, and the rest is passed on."""
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise _cannot_run(command, error) from None

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT:
            program.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        return program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _cannot_run(command: list[str], error: OSError) -> ArgumentError:
    return ArgumentError(f"Cannot run {command[0]}: {error.strerror}.")


def _spawn(
    command: list[str], environment: dict[str, str], mask: "set[int | signal.Signals]"
) -> int:
    try:
        # Python ignores these two for itself, and a program would inherit that.
        defaults = (signal.SIGPIPE, signal.SIGXFSZ)
        return os.posix_spawnp(
            command[0], command, environment, setsigmask=mask, setsigdef=defaults
        )
    except OSError as error:
        raise _cannot_run(command, error) from None


def end_like(code: int) -> NoReturn:
    if code < 0:
        import resource

        # The program has left its own core file, if any.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
