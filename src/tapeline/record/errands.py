"""Writes the files that lie beside a process's own, without making the program wait for them."""

import errno
from collections.abc import Callable

from tapeline import _native
from tapeline.record import notes
from tapeline.record.hidden_thread import FORK_WARNS_OF_THREADS, HiddenThread

_SECONDS_BETWEEN_CHECKS = 0.5
_LAST_CHANCE_SECONDS = 10


class Errands:
    """They run in order: at once on a local disk, and else each on a thread of its own."""

    def __init__(self, is_remote: bool) -> None:
        self.is_remote = is_remote
        self._latest: HiddenThread | None = None

    def run(self, what: str, errand: Callable[[], None]) -> None:
        earlier = self._latest

        def in_turn() -> None:
            if earlier:
                earlier.join()
            with notes.contained(what):
                errand()

        if not self.is_remote:
            return in_turn()
        try:
            self._latest = HiddenThread(in_turn)
        except RuntimeError:
            if _native.flush() != errno.ETIMEDOUT:
                in_turn()

    def finish(self) -> None:
        """Wait for them, for as long as the server answers."""
        latest = self._latest
        while latest and not latest.is_current and not latest.join(_SECONDS_BETWEEN_CHECKS):
            if error := _native.flush():
                # A file that has failed says nothing of the server.
                latest.join(0 if error == errno.ETIMEDOUT else _LAST_CHANCE_SECONDS)
                return

    def before_fork(self) -> None:
        if self._latest and FORK_WARNS_OF_THREADS:
            self._latest.join_before_fork()

    def continue_in_child(self) -> None:
        self._latest = None
