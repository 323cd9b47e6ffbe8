"""Tells of each call of an outermost module, through one wrapper for all who ask.

Hooks on modules would be pickled with them, and global ones make torch.compile warn. With a second
wrapper, what was compiled would be compiled again whenever that came or went.
"""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from tapeline.record import compiling, notes
from tapeline.record.patches import Patches

Ending = Callable[[], None]


class Call(NamedTuple):
    module: Any
    args: tuple[object, ...]
    keywords: dict[str, object]


class Watcher(NamedTuple):
    begin: Callable[[Call], Ending | None]  # what it returns is run when the call is over
    # For each call within that one. It is native, or else torch.compile would take it up.
    on_inner_call: Callable[[], None] | None = None


class _Thread(threading.local):
    is_in_model = False


_thread = _Thread()
_watchers: list[Watcher] = []
_patches = Patches()


def watch(torch: ModuleType, watcher: Watcher) -> None:
    if not _watchers:
        _patches.wrap(torch.nn.Module, "_call_impl", lambda call: _telling(torch, call))
    _watchers.append(watcher)


def unwatch(watcher: Watcher) -> None:
    if watcher in _watchers:
        _watchers.remove(watcher)
    if not _watchers:
        _patches.undo()


def _telling(torch: ModuleType, call: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling, uncompiled = compiling.compiler_test(torch), compiling.bypass(torch)

    def wrapper(module: object, /, *args: Any, **keywords: Any) -> Any:
        # The compiler is asked first, so that it traces nothing else of tapeline's.
        if is_compiling():
            return call(module, *args, **keywords)
        if _thread.is_in_model:
            for watcher in _watchers:
                if watcher.on_inner_call:
                    watcher.on_inner_call()
            return call(module, *args, **keywords)
        endings: list[Ending] = []
        try:
            _thread.is_in_model = True
            uncompiled(_begin, module, args, keywords, endings)
            return call(module, *args, **keywords)
        finally:
            _thread.is_in_model = False
            if endings:
                uncompiled(_end, endings)

    compiling.hide(wrapper)
    return wrapper


def _begin(
    module: object, args: tuple[object, ...], keywords: dict[str, object], endings: list[Ending]
) -> None:
    with notes.contained("record a model's call"):
        # Not a copy: the first may resume the recording, and what that adds is for this call too.
        for watcher in _watchers:
            if ending := watcher.begin(Call(module, args, keywords)):
                endings.append(ending)


def _end(endings: list[Ending]) -> None:
    with notes.contained("record a model's call"):
        for ending in reversed(endings):
            ending()
