"""Notes how many threads torch's operators may use, and each change of that.

The first time that a thread asks torch, its count is fixed and no longer follows a call on another
thread. So only the main thread, for which importing torch does that, is asked before it has worked.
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


class ThreadCounts:
    """Stays through a pause, since a count that is set then is still in force afterwards."""

    def __init__(self, with_lines: bool) -> None:
        self._with_lines = with_lines
        self._patches = Patches()
        self._torch: Any = None
        self._setter: Any = None  # torch's own
        self._asked_thread: int | None = None
        self._count, self._counted_ns = 0, 0  # of that thread
        self._latest: dict[str, object] = {}
        self._changes = 0

    def install(self) -> None:
        imports.when_imported("torch", self._attach)

    def remove(self) -> None:
        imports.cancel("torch", self._attach)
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
        if not self._torch or self._asked_thread not in (None, threading.get_ident()):
            return
        with notes.contained("count torch's threads"):
            self._asked_thread, count = threading.get_ident(), self._torch._C.get_num_threads()
            if count != self._count:
                self._note(_setting(count, None), self._counted_ns)
            self._count, self._counted_ns = count, time.monotonic_ns()

    def _attach(self, torch: ModuleType) -> None:
        self._torch, self._lines = torch, UserLines(self._with_lines)
        self._setter, self._setter_module = torch.set_num_threads, torch.set_num_threads.__module__
        self._patches.wrap(torch, "set_num_threads", self._noting)
        if self._setter is torch._C.set_num_threads:
            # The program may hold it still, and pickle insists on finding it under its name.
            self._setter.__module__ = "torch._C"
        if _is_main_thread():
            self.look()

    def _noting(self, set_count: Callable[..., Any]) -> Callable[..., Any]:
        uncompiled = compiling.bypass(self._torch)

        def wrapper(*args: Any, **keywords: Any) -> Any:
            result = set_count(*args, **keywords)
            uncompiled(self._note_call, sys._getframe().f_back, *args)
            return result

        compiling.hide(wrapper)
        return wrapper

    def _note_call(self, caller: FrameType | None, *args: Any) -> None:
        with notes.contained("count torch's threads"):
            is_users = caller is not None and self._lines.is_users(caller)
            # The thread that pins batches sets a count for itself.
            if not self._torch or not args or not (is_users or _is_main_thread()):
                return
            count, now = operator.index(args[0]), time.monotonic_ns()
            self._note(_setting(count, self._lines.innermost(caller) if is_users else None), now)
            if self._asked_thread in (None, threading.get_ident()):
                self._count, self._counted_ns = count, now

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


def _setting(count: int, line: Line | None) -> dict[str, object]:
    return {"threads": count, "on_main": _is_main_thread(), **(line._asdict() if line else {})}


def _is_main_thread() -> bool:
    # `current_thread` would register a foreign thread for good.
    return threading.get_ident() == threading.main_thread().ident
