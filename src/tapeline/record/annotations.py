"""The slow and rare parts of `span` and its kin, which are C functions."""

import contextlib
import functools
import inspect
import numbers
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Generator
from types import FunctionType, ModuleType
from typing import Any

from tapeline import _native
from tapeline._native import span
from tapeline.errors import ArgumentError, RecordingError
from tapeline.record import arguments, imports, notes, session
from tapeline.schema.health import HealthCode


def install() -> None:
    _native.set_annotation_helpers(arguments.encode, _decorate, _on_unmatched_pop, _on_bad_counter)
    imports.when_imported("torch._dynamo", _hide_from_compiler)


def step(*, items: float | None = None) -> None:
    """End the current step and begin the next. `items` is how much work the step has done."""
    _native.step(0 if items is None or not _native.is_recording() else _count_of(items))
    if not _native.coast_on(None):
        session.note_declared_step()


def _count_of(items: Any) -> float:
    # No tensor is a Real. Reading one would run an operator, and wait for its device.
    with contextlib.suppress(Exception):
        if isinstance(items, numbers.Real) and 0 <= (count := float(items)) < float("inf"):
            return count
    _on_bad_number(
        "step(items=...) takes a finite number that is not negative. For a tensor, pass its item()."
    )
    return 0


def _decorate(function: Any, name: str, args: dict[str, object] | None = None) -> Any:
    """Wrap `function` in a function of the same kind, which times it until it is done."""
    args = args or {}
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorate(function.__func__, name, args))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"span({name!r}) can decorate a function, not {type(function).__name__}")

    # The wrapper will have the function's globals, so what it needs is in its closure, under names
    # that hide nothing from TorchScript.
    def tapeline_span() -> "_native.Span":
        return span(name, **args)

    tapeline_function, tapeline_closing = function, contextlib.aclosing

    def plain(*positional: Any, **keywords: Any) -> Any:
        with tapeline_span():
            return tapeline_function(*positional, **keywords)

    def generator(*positional: Any, **keywords: Any) -> Generator[Any, Any, Any]:
        with tapeline_span():
            return (yield from tapeline_function(*positional, **keywords))

    async def coroutine(*positional: Any, **keywords: Any) -> Any:
        with tapeline_span():
            return await tapeline_function(*positional, **keywords)

    async def async_generator(*positional: Any, **keywords: Any) -> AsyncGenerator[Any, Any]:
        with tapeline_span():
            async with tapeline_closing(tapeline_function(*positional, **keywords)) as inner:
                resume, value = inner.asend, None
                while True:
                    try:
                        # In a list, so that this frame does not keep the item alive.
                        item = [await resume(value)]
                    except StopAsyncIteration:
                        return
                    try:
                        resume, value = inner.asend, (yield item.pop())
                    except GeneratorExit:
                        raise
                    except BaseException as error:
                        resume, value = inner.athrow, error

    wrapper: Callable[..., Any] = plain
    if inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    # torch.compile caches by code object, and would take all decorated functions for one.
    code = wrapper.__code__.replace(co_name=getattr(function, "__name__", name))
    # TorchScript compiles the function's source, and looks its names up in the wrapper's globals.
    namespace = getattr(function, "__globals__", globals())
    return functools.wraps(function)(FunctionType(code, namespace, closure=wrapper.__closure__))


def _on_unmatched_pop() -> None:
    message = "pop() has no push() to match on this thread. Pair them, or use `with span(...)`."
    # A program that runs without tapeline must run under `tapeline run` too.
    if not session.was_started_by_program() or _is_under_compiler():
        return notes.report(HealthCode.UNMATCHED_POP, message)
    raise RecordingError(message)


def _on_bad_counter(name: str) -> None:
    _on_bad_number(f"The counter {name} takes a number, or a tensor with one element.")


def _on_bad_number(message: str) -> None:
    if not session.was_started_by_program():
        return notes.report(HealthCode.BAD_COUNTER, message)
    raise ArgumentError(message)


def _is_under_compiler() -> bool:
    """There, a push can be compiled away while its pop, after a graph break, really runs."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" for frame, _ in frames)


def _hide_from_compiler(dynamo: ModuleType) -> None:
    """Make torch.compile trace annotations as doing nothing, instead of breaking the graph."""
    if not hasattr(dynamo, "substitute_in_graph"):  # before torch 2.5
        return

    def substitute(original: object, stand_in: Callable[..., object]) -> None:
        dynamo.substitute_in_graph(original, skip_signature_check=True)(stand_in)

    substitute(span, lambda *positional, **keywords: contextlib.nullcontext())
    substitute(_native.is_recording, lambda: False)
    for function in (_native.push, _native.pop, _native.mark, _native.counter, step):
        substitute(function, lambda *positional, **keywords: None)

    # A span that was made outside the compiled code. There is no public way to register a type.
    def as_nothing(builder: Any, _: object) -> object:
        builder.install_guards(dynamo.guards.GuardBuilder.TYPE_MATCH)
        return dynamo.variables.ctx_manager.NullContextVariable()

    with contextlib.suppress(AttributeError):
        dynamo.variables.builder.VariableBuilder._type_dispatch()[type(span(""))] = as_nothing
