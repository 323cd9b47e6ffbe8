"""Spans for steps, phases and layers, where no engine records operators.

They go into the tape like any other span, so every limit and switch of a recording holds for them.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import backward_passes, compiling, model_calls, optimizer_steps
from tapeline.record.patches import Patches
from tapeline.schema.layout import BACKWARD_SPAN, FORWARD_SPAN

_Function = Callable[..., Any]


def _time_model(_: model_calls.Call) -> model_calls.Ending:
    span = _native.internal_span(FORWARD_SPAN).__enter__()
    return lambda: span.__exit__(None, None, None)


class PhaseSpans:
    """Hooks would do less harm to tracebacks, but torch walks them while a pause removes them."""

    can_pause = True

    def __init__(self, torch: ModuleType, names_layers: bool) -> None:
        self._is_compiling = compiling.compiler_test(torch)
        self._is_on = True  # a wrapper stays in place if another has wrapped it since
        self._ranges: dict[int, _native.Span] = {}
        self._patches = Patches()

        naming = _native.name_running_modules if names_layers else None
        self._models = model_calls.Watcher(_time_model, naming)
        model_calls.watch(torch, self._models)
        self._wrap(torch.autograd, backward_passes.entry_point(torch), self._timing_backward)
        # Optimizers and loaders open these ranges, as the program may.
        self._wrap(torch.autograd.profiler.record_function, "__enter__", self._opening)
        self._wrap(torch.autograd.profiler.record_function, "__exit__", self._closing)

    def continue_in_child(self) -> None:
        """The wrappers are inherited."""

    def finish(self) -> None:
        self._is_on = False
        model_calls.unwatch(self._models)
        self._patches.undo()

    def _wrap(self, owner: object, name: str, wrap: Callable[[_Function], _Function]) -> None:
        self._patches.wrap(owner, name, wrap)
        compiling.hide(getattr(owner, name))

    # Each wrapper asks about the compiler first, so that it traces nothing else of tapeline's.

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
                if name.startswith(optimizer_steps.STEP_RANGE):
                    span = optimizer_steps.step_span(name, sys._getframe(1).f_locals.get("self"))
                else:
                    span = _native.span(name)
                self._ranges[id(opened)] = span.__enter__()
            return result

        return wrapper

    def _closing(self, leave: _Function) -> _Function:
        is_compiling = self._is_compiling

        def wrapper(opened: object, *args: Any, **keywords: Any) -> Any:
            if not is_compiling() and (span := self._ranges.pop(id(opened), None)):
                span.__exit__(None, None, None)
            return leave(opened, *args, **keywords)

        return wrapper
