"""Spans for steps, phases and layers, where no engine records operators.

They go into the tape like any other span, so every limit and switch of a recording holds for them.
"""

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import compiling
from tapeline.record.patches import Patches
from tapeline.schema.layout import BACKWARD_SPAN, FORWARD_SPAN

_Function = Callable[..., Any]


class _Thread(threading.local):
    is_in_model = False


class PhaseSpans:
    """Hooks would do less harm to tracebacks, but torch walks them while a pause removes them."""

    can_pause = True

    def __init__(self, torch: ModuleType, names_layers: bool) -> None:
        self._names_layers = names_layers
        self._is_compiling = compiling.compiler_test(torch)
        self._is_on = True  # a wrapper stays in place if another has wrapped it since
        self._thread = _Thread()
        self._ranges: dict[int, _native.Span] = {}
        self._patches = Patches()

        self._wrap(torch.nn.Module, "_call_impl", self._timing_models)
        has_engine = hasattr(torch.autograd, "_engine_run_backward")  # since torch 2.3
        backward = "_engine_run_backward" if has_engine else "backward"
        self._wrap(torch.autograd, backward, self._timing_backward)
        # Optimizers and loaders open these ranges, as the program may.
        self._wrap(torch.autograd.profiler.record_function, "__enter__", self._opening)
        self._wrap(torch.autograd.profiler.record_function, "__exit__", self._closing)

    def continue_in_child(self) -> None:
        """The wrappers are inherited."""

    def finish(self) -> None:
        self._is_on = False
        self._patches.undo()

    def _wrap(self, owner: object, name: str, wrap: Callable[[_Function], _Function]) -> None:
        self._patches.wrap(owner, name, wrap)
        compiling.hide(getattr(owner, name))

    # Each wrapper asks about the compiler first, so that it traces nothing else of tapeline's.

    def _timing_models(self, call: _Function) -> _Function:
        is_compiling = self._is_compiling

        def wrapper(module: object, /, *args: Any, **keywords: Any) -> Any:
            if is_compiling() or not self._is_on:
                return call(module, *args, **keywords)
            if self._thread.is_in_model:
                if self._names_layers:
                    _native.name_running_modules()
                return call(module, *args, **keywords)
            try:
                self._thread.is_in_model = True
                with _native.internal_span(FORWARD_SPAN):
                    return call(module, *args, **keywords)
            finally:
                self._thread.is_in_model = False

        return wrapper

    def _timing_backward(self, run: _Function) -> _Function:
        is_compiling = self._is_compiling

        def wrapper(*args: Any, **keywords: Any) -> Any:
            if is_compiling() or not self._is_on:
                return run(*args, **keywords)
            with _native.internal_span(BACKWARD_SPAN):
                return run(*args, **keywords)

        return wrapper

    def _opening(self, enter: _Function) -> _Function:
        is_compiling = self._is_compiling

        def wrapper(opened: Any) -> Any:
            result = enter(opened)
            if not is_compiling() and self._is_on:
                name = str(opened.name)
                # Two optimizers of one class, as in a GAN, give their ranges the same name.
                is_step = name.startswith("Optimizer.step#")
                args = {"optimizer": id(sys._getframe(1).f_locals.get("self"))} if is_step else {}
                self._ranges[id(opened)] = _native.span(name, **args).__enter__()
            return result

        return wrapper

    def _closing(self, leave: _Function) -> _Function:
        is_compiling = self._is_compiling

        def wrapper(opened: object, *args: Any, **keywords: Any) -> Any:
            if not is_compiling() and (span := self._ranges.pop(id(opened), None)):
                span.__exit__(None, None, None)
            return leave(opened, *args, **keywords)

        return wrapper
