"""Tells the sampler what Python calls each thread, also one that starts or is renamed later."""

import threading
from collections.abc import Callable
from typing import Any

from tapeline import _native
from tapeline.record.patches import Patches


class ThreadNames:
    """A thread with a span writes down its own name. These are for those that are only sampled."""

    def __init__(self) -> None:
        self._patches = Patches()

    def install(self) -> None:
        # A new thread calls this one before it runs, so no frame of tapeline's stays beneath it.
        if hasattr(threading.Thread, "_set_native_id"):
            self._patches.wrap(threading.Thread, "_set_native_id", _telling)
        name = vars(threading.Thread)["name"]
        if isinstance(name, property) and name.fset:
            self._patches.put(threading.Thread, "name", name.setter(_telling(name.fset)))
        for thread in threading.enumerate():
            _tell(thread)

    def remove(self) -> None:
        self._patches.undo()


def _telling(method: Callable[..., None]) -> Callable[..., None]:
    def wrapper(thread: threading.Thread, *arguments: Any) -> None:
        method(thread, *arguments)
        _tell(thread)

    return wrapper


def _tell(thread: threading.Thread) -> None:
    # Not through properties, which a subclass may have replaced with code of its own.
    own = vars(thread)
    # In a forked child, the id that it has can still be the parent's.
    is_current = own.get("_ident") == threading.get_ident()
    tid = threading.get_native_id() if is_current else own.get("_native_id")
    if tid and isinstance(name := own.get("_name"), str):
        _native.name_sampled_thread(tid, name)
