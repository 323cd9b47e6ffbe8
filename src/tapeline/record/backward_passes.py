"""Tells of each backward pass that finds the gradients for an update."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline.record import compiling
from tapeline.record.patches import Patches


def entry_point(torch: ModuleType) -> str:
    """The function of `torch.autograd` that they all pass. Before torch 2.3, `grad` does not."""
    return "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"


def watch(torch: ModuleType, patches: Patches, on_end: Callable[[], None]) -> None:
    is_compiling, uncompiled = compiling.compiler_test(torch), compiling.bypass(torch)

    def after_pass(args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if _is_for_an_update(torch, args, keywords):
            on_end()

    def telling(run: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **keywords: Any) -> Any:
            result = run(*args, **keywords)
            if not is_compiling():
                uncompiled(after_pass, args, keywords)
            return result

        compiling.hide(wrapper)
        return wrapper

    patches.wrap(torch.autograd, entry_point(torch), telling)


def _is_for_an_update(torch: ModuleType, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    # A reentrant checkpoint runs a pass within another, perhaps on the engine's own thread.
    if torch._C._current_graph_task_id() != -1:
        return False
    if keywords.get("accumulate_grad", True):
        return True
    # Of `grad`. A penalty is itself differentiated, and an attack or a saliency map is of an input.
    match args:
        case (_, _, _, creates_graph, tuple(inputs), *_):
            return not creates_graph and any(
                torch.nn.Parameter in type(one).__mro__ for one in inputs
            )
    return False
