"""Spans for torch.compile, whose own ranges fire only under torch's profiler."""

import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from tapeline import _native
from tapeline.record import optimizer_steps
from tapeline.record.patches import Patches

_compiling = threading.local()


def time_compiling(patches: Patches, dynamo: ModuleType) -> None:
    if not hasattr(dynamo, "callback_handler"):  # before torch 2.3
        return

    def opening(run: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: Any) -> None:
            _compiling.span = _span_for(args[0] if args else None).__enter__()
            run(*args)

        return wrapper

    def closing(run: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: Any) -> None:
            if span := vars(_compiling).pop("span", None):
                span.__exit__(None, None, None)
            run(*args)

        return wrapper

    # Not register_start_callback: torch._dynamo.reset() would drop it.
    patches.wrap(dynamo.callback_handler, "run_start_callbacks", opening)
    patches.wrap(dynamo.callback_handler, "run_end_callbacks", closing)


def _span_for(args: Any) -> "_native.Span":
    # "3/1" is the second compilation of the fourth frame.
    compile_id = str(getattr(args, "compile_id", ""))
    trigger = getattr(getattr(args, "callback_trigger", None), "name", "DYNAMO")
    if trigger != "DYNAMO":
        name = f"compile ({trigger.lower().replace('_', ' ')})"
    else:
        name = "compile" if compile_id.rpartition("/")[2] in ("", "0") else "recompile"
    return _native.compile_span(name, id=compile_id)


def time_compiled_regions(patches: Patches, output_code: ModuleType) -> None:
    """Inductor's kernels are no operators. Other backends run operators, which are seen anyway."""

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(graph: Any, inputs: Any) -> Any:
            if owner := _owner_of_graph(sys._getframe(1)):
                optimizer_steps.note_graph(owner)
            with (
                optimizer_steps.range_around_graph(owner),
                _native.operator_span(_region_name(owner)),
            ):
                return call(graph, inputs)

        return wrapper

    patches.wrap(output_code.CompiledFxGraph, "__call__", timed)


def _owner_of_graph(frame: FrameType | None) -> FrameType | None:
    rewritten = sys.modules["torch._dynamo.utils"].orig_code_map
    while frame and frame.f_code not in rewritten and frame.f_code.co_name != "backward":
        frame = frame.f_back
    return frame


def _region_name(owner: FrameType | None) -> str:
    if not owner:
        return "compiled graph"
    code = owner.f_code
    if code not in sys.modules["torch._dynamo.utils"].orig_code_map:
        return "compiled backward"
    function = code.co_name.removeprefix("torch_dynamo_resume_in_")
    return f"compiled {code.co_qualname if function == code.co_name else function}"
