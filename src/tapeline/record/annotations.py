"""The slow and rare parts of `span` and its kin, which are C functions."""

import contextlib
import functools
import inspect
import json
import math
import numbers
from collections.abc import AsyncGenerator, Callable, Generator
from types import ModuleType
from typing import Any

from tapeline import _native
from tapeline._native import span
from tapeline.errors import RecordingError
from tapeline.record import imports, notes, session

_DEEPEST_ARGUMENT = 8


def install() -> None:
    _native.set_annotation_helpers(_encode_args, _decorate, _on_unmatched_pop)
    imports.when_imported("torch._dynamo", _hide_from_compiler)


def _encode_args(args: dict[str, object]) -> str:
    try:
        return json.dumps(_plain(args, _DEEPEST_ARGUMENT), separators=(",", ":"))
    except Exception as error:
        notes.report("args_dropped", f"A span's arguments could not be stored: {error!r}")
        return ""


def _plain(value: Any, depth: int) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, dict | list | tuple) and depth == 0:
        return "..."
    if isinstance(value, dict):
        return {_text(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    # Printing a tensor would run operators, and wait for its device.
    if hasattr(type(value), "__torch_function__"):
        return f"{type(value).__name__}{list(value.shape)}"
    return _text(value)


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _decorate(function: Any, name: str, args: dict[str, object] | None = None) -> Any:
    """Wrap `function` in a function of the same kind, which times it until it is done."""
    args = args or {}
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorate(function.__func__, name, args))
    if not callable(function):
        raise TypeError(f"span({name!r}) can decorate a function, not {type(function).__name__}")

    def plain(*positional: Any, **keywords: Any) -> Any:
        with span(name, **args):
            return function(*positional, **keywords)

    def generator(*positional: Any, **keywords: Any) -> Generator[Any, Any, Any]:
        with span(name, **args):
            return (yield from function(*positional, **keywords))

    async def coroutine(*positional: Any, **keywords: Any) -> Any:
        with span(name, **args):
            return await function(*positional, **keywords)

    async def async_generator(*positional: Any, **keywords: Any) -> AsyncGenerator[Any, Any]:
        with span(name, **args):
            async with contextlib.aclosing(function(*positional, **keywords)) as inner:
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
    return functools.wraps(function)(wrapper)


def _on_unmatched_pop() -> None:
    message = "pop() has no push() to match on this thread. Pair them, or use `with span(...)`."
    # A program that runs without tapeline must run under `tapeline run` too.
    if not session.was_started_by_program():
        return notes.report("unmatched_pop", message)
    raise RecordingError(message)


def _hide_from_compiler(dynamo: ModuleType) -> None:
    """Make torch.compile trace annotations as doing nothing, instead of breaking the graph."""

    def substitute(original: object, stand_in: Callable[..., object]) -> None:
        dynamo.substitute_in_graph(original, skip_signature_check=True)(stand_in)

    substitute(span, lambda *positional, **keywords: contextlib.nullcontext())
    substitute(_native.is_recording, lambda: False)
    for function in (_native.push, _native.pop, _native.mark, _native.counter, _native.step):
        substitute(function, lambda *positional, **keywords: None)
