"""Tells of each optimizer's step, and gives a compiled one the range that torch leaves out.

torch.compile traces an optimizer's hooks, and runs nothing of them later but what they store in
Python objects. So a traced hook stores the optimizer in a module, whose setter does the rest. That
adds nothing to any graph.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from tapeline import _native
from tapeline.record import compiling, imports, notes

Listener = Callable[[Any], None]

STEP_RANGE = "Optimizer.step#"
_STEPPING = "Optimizer.profile_hook_step.<locals>.wrapper"
_RESUMED = "torch_dynamo_resume_in_wrapper"


class _Range(NamedTuple):
    span: "_native.Span"
    awaits_hook: bool  # it was opened for a graph that runs before the hook's store


class _Thread(threading.local):
    def __init__(self) -> None:
        self.ranges: dict[int, _Range] = {}  # by the id of the optimizer


# Not in a program that has to be left as it was. A reader then goes by torch's own ranges.
may_add_hooks = True

_thread = _Thread()
_listeners: list[Listener] = []
_hooked: set[ModuleType] = set()
_compiler_config: object = None
# Where the compiler can be told to trace it as false, which `annotations` does.
_is_recording_untraced: Callable[[], bool] | None = None


def install() -> None:
    """The hooks are there for good: compiled steps would be compiled again if they came or went."""
    imports.when_imported("torch._dynamo", _meet_compiler)


def _meet_compiler(dynamo: ModuleType) -> None:
    global _compiler_config, _is_recording_untraced
    if hasattr(dynamo, "substitute_in_graph"):
        _is_recording_untraced = _native.is_recording
    _compiler_config = dynamo.config
    _hook(sys.modules["torch"])


def watch(torch: ModuleType, listener: Listener) -> None:
    """`listener` gets the optimizer as its step ends, unless that is within another's step."""
    if may_add_hooks:
        _hook(torch)
    _listeners.append(listener)


def unwatch(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)


def step_span(name: str, optimizer: object) -> "_native.Span":
    # Two optimizers of one class, as in a GAN, give their ranges the same name.
    return _native.span(name, optimizer=id(optimizer))


def note_graph(frame: FrameType) -> None:
    """`frame` is about to run a compiled graph, which may be a whole step with both its hooks."""
    is_step = frame.f_code.co_qualname == _STEPPING and "beginning" in frame.f_code.co_names
    if is_step and (args := frame.f_locals.get("args")):
        _open_range(args[0], awaits_hook=True)


def range_around_graph(frame: FrameType | None) -> "AbstractContextManager[object]":
    """With no hooks, a graph that an optimizer's own `step` runs is all there is to see of that."""
    if frame and not _hooked and frame.f_code.co_name == "step":
        optimizer = frame.f_locals.get("self")
        if sys.modules["torch"].optim.Optimizer in type(optimizer).__mro__:
            return _span_of(optimizer)
    return nullcontext()


def _span_of(optimizer: object) -> "_native.Span":
    return step_span(f"{STEP_RANGE}{type(optimizer).__name__}.step", optimizer)


def _hook(torch: ModuleType) -> None:
    if torch in _hooked:
        return
    _hooked.add(torch)
    is_compiling, uncompiled = compiling.compiler_test(torch), compiling.bypass(torch)

    def on_store(_: object, name: str, optimizer: object) -> None:
        # torch.export runs the hooks themselves.
        if (_listeners or _thread.ranges) and not is_compiling():
            caller = sys._getframe(1)
            is_eager = caller.f_code is after_step.__code__ or caller.f_code is before_step.__code__
            if name == "ending":
                uncompiled(_end, optimizer, caller.f_back if is_eager else caller)
            elif not is_eager:
                uncompiled(_begin, optimizer)

    stores: Any = type("Stores", (ModuleType,), {"__setattr__": on_store})("stores")

    def may_store() -> bool:
        # Only then is the compiler asked: it would compile a frame that asks, even an empty one.
        is_strict = getattr(_compiler_config, "side_effect_replay_policy", "") in ("warn", "error")
        return not (is_strict and is_compiling())

    def end_eagerly(optimizer: object) -> None:
        if not is_compiling():  # torch.export runs the hooks themselves
            _end(optimizer, sys._getframe(3))

    # A recording that skips steps pays for little but these, so they have a short way.
    def before_step(optimizer: object, *_: object) -> None:
        if not (_is_recording_untraced and _is_recording_untraced()) and may_store():
            stores.beginning = optimizer

    def after_step(optimizer: object, *_: object) -> None:
        if _is_recording_untraced and _is_recording_untraced():
            if not _native.coast_on(optimizer):
                uncompiled(end_eagerly, optimizer)
        elif may_store():
            stores.ending = optimizer

    for function in (on_store, may_store, before_step, after_step):
        compiling.hide(function)
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(after_step)


def _begin(optimizer: object) -> None:
    opened = _thread.ranges.get(id(optimizer))
    if opened and opened.awaits_hook:
        _thread.ranges[id(optimizer)] = opened._replace(awaits_hook=False)
    else:
        _open_range(optimizer, awaits_hook=False)


def _end(optimizer: object, frame: FrameType) -> None:
    if _listeners and not _is_within_a_step(frame):
        for listener in _listeners:
            listener(optimizer)
    _close_range(optimizer)


def _open_range(optimizer: object, *, awaits_hook: bool) -> None:
    with notes.contained("time a compiled optimizer"):
        _close_range(optimizer)  # that of a step that raised
        if _native.is_recording():
            _thread.ranges[id(optimizer)] = _Range(_span_of(optimizer).__enter__(), awaits_hook)


def _close_range(optimizer: object) -> None:
    if opened := _thread.ranges.pop(id(optimizer), None):
        opened.span.__exit__(None, None, None)


def _is_within_a_step(caller: FrameType) -> bool:
    """As when an optimizer wraps another, or calls its base class's step."""
    frame: FrameType | None = caller
    while frame and frame.f_code.co_name.startswith(_RESUMED):
        frame = frame.f_back
    # The step's own frame, unless that was compiled into its caller's.
    while frame and (frame := frame.f_back):
        if frame.f_code.co_qualname == _STEPPING:
            return True
    return False
