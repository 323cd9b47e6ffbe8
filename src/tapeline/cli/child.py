"""Runs the user's command so that, from outside, `tapeline run` behaves as the command would."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from tapeline.errors import ArgumentError

_PR_SET_PDEATHSIG = 1
# A scheduler's signal that ended the program can reach the launcher a moment later.
_ECHO_SECONDS = 0.25

Watch = Callable[[int], contextlib.AbstractContextManager[object]]


def run_command(
    command: list[str], environment: dict[str, str], watch: Watch = contextlib.nullcontext
) -> int:
    """Return its exit code, or minus the signal that ended it. `watch` gets its pid.

    From then on, a signal that asks the launcher to end does so with that code.
    """
    if not hasattr(signal, "pthread_sigmask"):
        return _run_on_windows(command, environment)
    from tapeline.cli.relay import Relay
    from tapeline.cli.witness import Witness

    relay, launcher, die_with_parent = Relay(), os.getpid(), _parent_death_request()

    def prepare() -> None:
        if die_with_parent:
            die_with_parent()
            if os.getppid() != launcher:
                os._exit(1)
        relay.hand_back()

    with contextlib.ExitStack() as cleanup:
        try:
            witness = Witness(command)
            cleanup.callback(witness.dismiss)
            program = subprocess.Popen(
                command, env=environment, close_fds=False, preexec_fn=prepare
            )
        except OSError as error:
            relay.hand_back()
            raise _cannot_run(command, error) from None
        witness.stand_by(program.pid, as_guard=not die_with_parent)
        with watch(program.pid):
            code = program.returncode = relay.follow(program.pid, witness)
    ended = time.monotonic()
    relay.release(lambda *_: time.monotonic() < ended + _ECHO_SECONDS or end_like(code))
    return code


def _parent_death_request() -> Callable[[], object] | None:
    """What makes Linux kill the process that calls it, when its parent dies."""
    try:
        import ctypes

        kill = ctypes.c_ulong(signal.SIGKILL)
        return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, kill)
    except (ImportError, OSError, AttributeError):
        return None


def _run_on_windows(command: list[str], environment: dict[str, str]) -> int:
    # Before the program starts, which leaves a kill little time to come between.
    try:
        from tapeline.cli.job_object import tied_to_this_process as tied
    except ImportError:  # a Python without ctypes
        tied = contextlib.nullcontext  # type: ignore[assignment]
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise _cannot_run(command, error) from None
    # The console sends these to the program too.
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with tied(program.pid):
        code = program.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return code


def _cannot_run(command: list[str], error: OSError) -> ArgumentError:
    return ArgumentError(f"Cannot run {command[0]}: {error.strerror}.")


def end_like(code: int) -> NoReturn:
    if code < 0:
        import resource

        # The program has left its own core file, if any.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
