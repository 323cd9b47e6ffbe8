"""The tape's own thread, as `native/core/keeper.h` is for the native recorder."""

import contextlib
import threading
from collections.abc import Callable

from tapeline.record.hidden_thread import FORK_WARNS_OF_THREADS, HiddenThread

_INTERVAL_SECONDS = 0.02  # as in docs/limits.md


class Keeper:
    """Does a round of work at once, then at each interval, and a last one when told to stop."""

    def __init__(self, do_round: Callable[[], None]) -> None:
        self._do_round = do_round
        self._thread: HiddenThread | None = None
        self.is_running = self.is_wanted = False
        self._lock = threading.RLock()  # for those two, and never held during a round
        self._asleep = threading.Lock()  # an Event would deadlock in a signal handler

    @property
    def is_current(self) -> bool:
        return bool(self._thread and self._thread.is_current)

    def start(self) -> None:
        """Look at `is_running`: the program may have used up its threads."""
        with self._lock, contextlib.suppress(RuntimeError):
            self.is_wanted = True
            # One that was told to stop may still be waiting for the server, and then goes on.
            if not self.is_running:
                self._thread = HiddenThread(self._run)
                self.is_running = True

    def stop(self) -> None:
        self.is_wanted = False
        self.hurry()

    def stop_for_fork(self) -> None:
        if self._thread and FORK_WARNS_OF_THREADS:
            self.stop()
            self._thread.join_before_fork()

    def hurry(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is hurried already
            self._asleep.release()

    def _run(self) -> None:
        while True:
            is_last = not self.is_wanted
            self._do_round()
            if is_last and not self._goes_on():
                return
            self._asleep.acquire(timeout=_INTERVAL_SECONDS)

    def _goes_on(self) -> bool:
        with self._lock:
            self.is_running = self.is_wanted
            return self.is_running
