"""Notes how many threads torch's operators may use, and each change of that.

`torch.get_num_threads` fixes its thread's count, which then no longer follows a call on another
thread. So OpenMP is asked instead, and only after some work: torch tells it at the first operator.
"""

import operator
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from tapeline.record import compiling, imports, notes
from tapeline.record.origins import Line, UserLines
from tapeline.record.patches import Patches
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import THREADS_FACT

_MOST_CHANGES = 64  # a ring never drops facts


class _Seen(threading.local):
    """Each thread has a count of its own."""

    count = at_ns = 0


class ThreadCounts:
    """Stays through a pause, since a count that is set then is still in force afterwards."""

    def __init__(self, with_lines: bool) -> None:
        self._with_lines = with_lines
        self._patches = Patches()
        self._torch: Any = None
        self._setter: Any = None  # torch's own
        self._ask: Callable[[], int] | None = None
        self._seen = _Seen()
        self._latest: dict[str, object] = {}
        self._changes = 0

    def install(self) -> None:
        imports.when_imported("torch", self._attach)

    def remove(self) -> None:
        imports.cancel("torch", self._attach)
        if self._torch:
            self._ask = self._ask or self._torch._C.get_num_threads  # now that the work is done
        self.look()
        self._patches.undo()
        if self._torch:
            self._setter.__module__ = self._setter_module
        self._torch = None

    def continue_in_child(self) -> None:
        latest, self._latest, self._changes = self._latest, {}, 0
        if latest:
            self._note(latest | {"on_main": True}, 0)

    def look(self) -> None:
        """Finds a change that passed the wrapper by, as one through OpenMP itself does."""
        if not (self._torch and self._ask):
            return
        with notes.contained("count torch's threads"):
            if (count := self._ask()) != self._seen.count:
                self._note(_setting(count, None), self._seen.at_ns)
            self._seen.count, self._seen.at_ns = count, time.monotonic_ns()

    def _attach(self, torch: ModuleType) -> None:
        self._torch, self._lines = torch, UserLines(self._with_lines)
        self._setter, self._setter_module = torch.set_num_threads, torch.set_num_threads.__module__
        self._patches.wrap(torch, "set_num_threads", self._noting)
        if self._setter is torch._C.set_num_threads:
            # The program may hold it still, and pickle insists on finding it under its name.
            self._setter.__module__ = "torch._C"
        self._ask = _openmp_count(torch)

    def _noting(self, set_count: Callable[..., Any]) -> Callable[..., Any]:
        uncompiled = compiling.bypass(self._torch)

        def wrapper(*args: Any, **keywords: Any) -> Any:
            if is_for_work := uncompiled(self._is_for_work, sys._getframe().f_back):
                uncompiled(self.look)
            result = set_count(*args, **keywords)
            if is_for_work:
                uncompiled(self._note_call, sys._getframe().f_back, *args)
            return result

        compiling.hide(wrapper)
        return wrapper

    def _is_for_work(self, caller: FrameType | None) -> bool:
        """The thread that pins batches sets a count for itself."""
        return _is_main_thread() or (caller is not None and self._lines.is_users(caller))

    def _note_call(self, caller: FrameType | None, *args: Any) -> None:
        with notes.contained("count torch's threads"):
            is_users = caller is not None and self._lines.is_users(caller)
            if not self._torch or not args:
                return
            count, now = operator.index(args[0]), time.monotonic_ns()
            self._note(_setting(count, self._lines.innermost(caller) if is_users else None), now)
            self._seen.count, self._seen.at_ns = count, now

    def _note(self, setting: dict[str, object], since_ns: int) -> None:
        if setting == self._latest:
            return
        self._latest = setting
        if self._changes == _MOST_CHANGES:
            setting = {"threads": None, "on_main": True}
            notes.report(
                HealthCode.SETTINGS_DROPPED,
                f"torch's count of threads changed over {_MOST_CHANGES} times, and is not known "
                "from then on.",
            )
        if self._changes <= _MOST_CHANGES:
            fact = setting | {"since_ns": since_ns}
            notes.describe_process(**{f"{THREADS_FACT}{self._changes}": fact})
        self._changes += 1


def _openmp_count(torch: ModuleType) -> Callable[[], int] | None:
    """Of the OpenMP that torch is linked to, where the system can tell which that is."""
    import ctypes  # torch has done so

    try:
        return ctypes.PyDLL(torch._C.__file__).omp_get_max_threads
    except (OSError, AttributeError):
        return None


def _setting(count: int, line: Line | None) -> dict[str, object]:
    return {"threads": count, "on_main": _is_main_thread(), **(line._asdict() if line else {})}


def _is_main_thread() -> bool:
    # `current_thread` would register a foreign thread for good.
    return threading.get_ident() == threading.main_thread().ident
