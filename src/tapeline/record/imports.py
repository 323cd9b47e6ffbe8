"""Runs a function once a module is imported, without importing it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from threading import get_ident, main_thread
from types import ModuleType
from typing import Any

from tapeline.record import notes

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}
_loading: set[str] = set()


def when_imported(name: str, callback: Callback) -> None:
    # A resume can come while another thread is halfway through the import.
    if name not in _loading and (module := imported(name)):
        for one in (*_waiting.pop(name, ()), callback):  # any others are from before `withdraw`
            _call(one, module)
        return
    _waiting.setdefault(name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def imported(name: str) -> ModuleType | None:
    """Waits for another thread that is importing it, and may have begun before tapeline came."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    # The main thread never waits: in a forked child, the importing thread is gone.
    if getattr(spec, "_initializing", False) and get_ident() != main_thread().ident:
        sys.modules["_frozen_importlib"]._lock_unlock_module(name)
    return sys.modules.get(name)


def withdraw() -> None:
    """Only for Python 3.14 and newer, where a running import goes through a copy of the finders."""
    with contextlib.suppress(ValueError):
        sys.meta_path.remove(_Finder)


def cancel(name: str, callback: Callback) -> None:
    with contextlib.suppress(KeyError, ValueError):
        _waiting[name].remove(callback)


def _call(callback: Callback, module: ModuleType) -> None:
    with notes.contained(f"attach to {module.__name__}"):
        callback(module)


class _Finder:
    # Outlasts a recording: before Python 3.14, removing it would make an import skip a finder.
    _searching: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks ask the remaining finders too, and so come back here.
        if name not in _waiting or name in cls._searching:
            return None
        cls._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            cls._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        _loading.add(self._spec.name)
        try:
            self._real.exec_module(module)
        finally:
            _loading.discard(self._spec.name)
        for callback in _waiting.pop(self._spec.name, []):
            _call(callback, module)
