"""The ways out of a process that run no exit handler."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record.errands import Errands
from tapeline.record.patches import ModulePatches, Patches


def exit_hooks(errands: Errands) -> ModulePatches:
    return ModulePatches("os", functools.partial(_patch, errands))


def _patch(errands: Errands, patches: Patches, os: ModuleType) -> None:
    # The other exec functions call these two.
    for name in ("execv", "execve"):
        patches.wrap(os, name, functools.partial(_ending_the_recording, errands))
    if errands.is_remote:
        patches.wrap(os, "_exit", functools.partial(_flushing, errands))


def _ending_the_recording(errands: Errands, execute: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **keywords: Any) -> Any:
        errands.finish()
        _native.expect_exit(True)
        try:
            return execute(*args, **keywords)
        finally:
            _native.expect_exit(False)

    return wrapper


def _flushing(errands: Errands, leave: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **keywords: Any) -> Any:
        errands.finish()
        _native.flush()
        return leave(*args, **keywords)

    return wrapper
