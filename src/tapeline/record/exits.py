"""The ways out of a process that run no exit handler."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record.patches import ModulePatches, Patches


def exit_hooks(is_remote: bool) -> ModulePatches:
    return ModulePatches("os", functools.partial(_patch, is_remote))


def _patch(is_remote: bool, patches: Patches, os: ModuleType) -> None:
    # The other exec functions call these two.
    for name in ("execv", "execve"):
        patches.wrap(os, name, _ending_the_recording)
    if is_remote:
        patches.wrap(os, "_exit", _flushing)


def _ending_the_recording(execute: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **keywords: Any) -> Any:
        _native.expect_exit(True)
        try:
            return execute(*args, **keywords)
        finally:
            _native.expect_exit(False)

    return wrapper


def _flushing(leave: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **keywords: Any) -> Any:
        _native.flush()
        return leave(*args, **keywords)

    return wrapper
