"""A Python thread of tapeline's that the program does not meet."""

import contextlib
import os
import signal
import sys
import threading
from _thread import allocate_lock, get_native_id, start_new_thread
from collections.abc import Callable, Iterator
from time import monotonic, sleep

FORK_WARNS_OF_THREADS = sys.version_info >= (3, 12)
_SECONDS_BEFORE_FORK = 0.1

_local = threading.local()


def is_on_hidden_thread() -> bool:
    return hasattr(_local, "thread")


class HiddenThread:
    """`threading` does not list it, since programs join all that it lists. It takes no signals."""

    def __init__(self, work: Callable[[], None]) -> None:
        """Starts it. Raises RuntimeError where no thread can be started, as late in an exit."""
        self._has_ended, self._running, self._native_id = False, allocate_lock(), 0
        self._running.acquire()
        with _signals_blocked():
            start_new_thread(self._run, (work,))

    @property
    def is_current(self) -> bool:
        """A collection can run the program's finalizers here, and they may call tapeline."""
        return getattr(_local, "thread", None) is self

    def join(self, seconds: float = -1) -> bool:
        """Whether its work has ended."""
        if not self._has_ended and not self.is_current and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._has_ended

    def join_before_fork(self) -> None:
        """Python counts the system's threads, which outlive their work by a moment."""
        deadline = monotonic() + _SECONDS_BEFORE_FORK
        if not self.join(_SECONDS_BEFORE_FORK) or not self._native_id:
            return
        if not os.path.isdir("/proc/self/task"):
            sleep(0.002)
        while os.path.exists(f"/proc/self/task/{self._native_id}") and monotonic() < deadline:
            sleep(0.0002)
        self._native_id = 0

    def _run(self, work: Callable[[], None]) -> None:
        _local.thread, self._native_id = self, get_native_id()
        try:
            work()
        finally:
            self._has_ended = True
            self._running.release()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A new thread inherits that. Else it would get what the program blocks and waits for."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
