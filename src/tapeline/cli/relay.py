"""Makes the launcher's process stand for the program's: in its signals, its stops and its end."""

import contextlib
import os
import signal
import time
from typing import NamedTuple

from tapeline.cli.witness import Witness

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FIRST_QUEUED = getattr(signal, "SIGRTMIN", signal.NSIG)
# How long a scheduler may take to signal a job's processes one by one.
_STRAGGLING_SECONDS = 0.05


class Arrival(NamedTuple):
    number: int
    sender: int | None = None  # unknown on macOS, and for what the kernel sends


class Relay:
    """Takes over every signal, for good. Make it before the program is started."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
        # A handler gets what another thread takes, and macOS keeps no signal without one.
        self._inherited = {number: signal.signal(number, self._note) for number in CATCHABLE}
        self._arrivals: list[Arrival] = []
        self._own_pids = {os.getpid()}

    def hand_back(self) -> None:
        """Restore the signals as this process inherited them, as the program must."""
        for number, handler in self._inherited.items():
            # Python ignores these two for itself.
            is_pythons = number in (signal.SIGPIPE, signal.SIGXFSZ)
            is_ignored = handler == signal.SIG_IGN and not is_pythons
            signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def follow(self, program: int, witness: Witness) -> int:
        """Return the program's exit code, or minus the signal that ended it."""
        self._own_pids.add(witness.pid)
        while True:
            # A signal that waits may be the one that continues the program.
            is_busy = self._collect()
            changed, status = os.waitpid(program, os.WNOHANG | (0 if is_busy else os.WUNTRACED))
            if changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if changed:
                self._stop_like(os.WSTOPSIG(status), witness)
            elif is_busy:
                self._pass_on(program, witness)
            else:
                self._wait()

    def release(self, on_request_to_end: "signal._HANDLER") -> None:
        """After the program's end, no signal may take the place of its exit status."""
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN)  # which also drops those that wait
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if self._inherited[number] != signal.SIG_IGN:
                signal.signal(number, on_request_to_end)
        for number in (*_STOPS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _note(self, number: int, _: object = None) -> None:
        if number != signal.SIGCHLD:
            self._arrivals.append(Arrival(number))

    def _wait(self) -> None:
        if not hasattr(signal, "sigwaitinfo"):
            return self._note(signal.sigwait(CATCHABLE))
        info = signal.sigwaitinfo(CATCHABLE)
        if info.si_code > 0:  # from the kernel
            return self._note(info.si_signo)
        # Not a SIGPIPE of the launcher's own making, nor the witness's call to wake.
        if info.si_pid not in self._own_pids:
            self._arrivals.append(Arrival(info.si_signo, info.si_pid))

    def _collect(self) -> bool:
        while signal.sigpending():
            self._wait()
        return bool(self._arrivals)

    def _pass_on(self, program: int, witness: Witness) -> None:
        seen = witness.sightings()
        if any(one.number not in seen for one in self._arrivals):
            time.sleep(_STRAGGLING_SECONDS)
            seen += witness.sightings()
        # Without tapeline the program would lead this group, and so could not have left it.
        with contextlib.suppress(OSError):
            if os.getpgrp() == os.getpid() and os.getpgid(program) == program:
                for number in seen.elements():
                    os.killpg(program, number)
        due = len(self._arrivals)
        # The witness may have told of signals that came since, which must not count as new later.
        self._collect()
        arrivals, self._arrivals = self._arrivals, []
        for at, (number, sender) in enumerate(arrivals):
            if seen[number]:
                # Real-time signals queue. Others merge, as `timeout`'s to its child and its group.
                seen[number] -= number >= _FIRST_QUEUED
            elif at >= due:
                self._arrivals.append(arrivals[at])
            elif not _is_overtaken(number, arrivals[at + 1 :]):
                with contextlib.suppress(OSError):
                    # The program takes the launcher for its parent.
                    os.kill(os.getppid() if sender == program else program, number)

    def _stop_like(self, number: int, witness: Witness) -> None:
        """A shell learns of Ctrl-Z only by its own child's stop."""
        with witness.waking_me_with_program():
            if signal.SIGCONT in signal.sigpending():
                return
            if number == signal.SIGSTOP:
                return signal.raise_signal(number)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
            signal.signal(number, self._note)


def _is_overtaken(number: int, later: list[Arrival]) -> bool:
    """A stop and a continue cancel each other while they wait, also at the witness."""
    if number == signal.SIGCONT:
        return any(one.number in _STOPS for one in later)
    return number in _STOPS and any(one.number == signal.SIGCONT for one in later)
