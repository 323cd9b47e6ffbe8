"""Keeps torch.compile from tracing tapeline's wrappers and hooks."""

import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from tapeline.record import imports


def compiler_test(torch: ModuleType) -> Callable[[], bool]:
    """Whether torch.compile or torch.export is tracing the caller."""
    holders = (getattr(torch, "compiler", None), torch._utils)
    found = (
        holder.is_compiling for holder in holders if holder and hasattr(holder, "is_compiling")
    )
    return next(found, lambda: False)


def bypass(torch: ModuleType) -> Callable[..., Any]:
    """Makes calls that the compiler does not take up, as it does all those around compiled code."""
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    def uncompiled(function: Callable[..., Any], *args: object) -> Any:
        compiler = set_compiler(None)
        try:
            return function(*args)
        finally:
            set_compiler(compiler)

    hide(uncompiled)
    return uncompiled


def has_compiled() -> bool:
    """Whether torch.compile has traced anything, or may have."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return bool(compiler and getattr(compiler, "FRAME_COUNTER", True))


def hide(function: Callable[..., Any]) -> None:
    """The compiler never begins a graph in it, nor in a function that shares its code."""
    code = function.__code__
    if code not in _hidden:
        _hidden.add(code)
        imports.when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(code))


# For good: the mark is on the code object, which is tapeline's own.
_hidden: set[CodeType] = set()
