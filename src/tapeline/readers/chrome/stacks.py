"""Python frames and modules, from the names of traced calls and from `Call stack` arguments."""

import re
import sys
from typing import Any

import numpy as np

from tapeline.events import NONE, Events, Frame, Module, SpanFlag, Spans, nesting
from tapeline.events.kinds import Kind
from tapeline.readers.chrome import limits
from tapeline.readers.chrome.event import text_of, whole
from tapeline.readers.chrome.losses import Losses
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import Origin

_TORCH_CALL = re.compile(r"(?P<file>.+?)\((?P<line>\d{1,9})\): (?P<function>.+)")
_VIZTRACER_CALL = re.compile(r"(?P<function>\S+) \((?P<file>.+):(?P<line>\d{1,9})\)")
_MODULE_CALL = "nn.Module: "
_INSTALLED = re.compile(r"(?:site|dist)-packages/")
_STANDARD = re.compile(r"/lib(?:64)?/python\d|/Python\d+/Lib/")
# torch cuts sys.path off each file's name, and then only the package's name tells whose it is.
_LIBRARIES = frozenset(
    {
        *("accelerate", "apex", "click", "datasets", "deepspeed", "diffusers", "einops"),
        *("flash_attn", "hydra", "IPython", "ipykernel", "lightning", "numpy", "pandas", "peft"),
        *("PIL", "pytorch_lightning", "ray", "scipy", "sklearn", "sympy", "timm", "torchaudio"),
        *("torchrec", "torchvision", "tqdm", "transformers", "triton", "vllm", "xformers"),
        *("_pytest", "pluggy", "typing_extensions"),
    }
)


def origin_of(file: str, function: str = "") -> Origin:
    parts = _INSTALLED.split(file.replace("\\", "/"))
    package = parts[-1].split("/")[0].removesuffix(".py")
    if package == "tapeline" or "/src/tapeline/" in parts[-1]:
        return Origin.TAPELINE
    if package == "torch" or file.startswith("<frozen "):
        return Origin.RUNTIME
    if len(parts) > 1 or package in _LIBRARIES:
        return Origin.LIBRARY
    # A script may well be called profile.py or code.py.
    is_standard = package in sys.stdlib_module_names and function != "<module>"
    return Origin.RUNTIME if is_standard or _STANDARD.search(parts[-1]) else Origin.USER


def stated_stack(events: Events, args: dict[str, Any], losses: Losses) -> int:
    """That of a `Call stack` argument, which lists the innermost frame first."""
    stack = 0
    calls = (text_of(args.get("Call stack")) or "").split(";")
    losses[HealthCode.STACK_CUT] |= len(calls) > limits.STACK_FRAMES
    for call in reversed(calls[: limits.STACK_FRAMES]):
        stack = _called(events, stack, call.strip())
    return stack


def own_stack(events: Events, args: dict[str, Any]) -> int:
    """A single frame for the place that tapeline exported."""
    file, model = text_of(args.get("file")), text_of(args.get("model"))
    if file is None and model is None:
        return 0
    path, function = (text_of(args.get(key)) or "" for key in ("module", "function"))
    module = 0 if model is None else events.modules.add(Module(model, path, None))
    origin = Origin.RUNTIME if file is None else Origin.USER
    if file == "<string>":
        events.sources.setdefault(file, "")  # which marks it as the user's program
    line = whole(args.get("line"), 2**31) or 0
    return events.frames.add(Frame(0, file or "", function, line, origin, module))


def add_traced_stacks(events: Events, spans: Spans, losses: Losses) -> None:
    """Gives each span the stack of the traced Python calls that it lies in."""
    is_call = events.labels.are(Kind.PYTHON)[spans.label]
    calls = np.flatnonzero(is_call)
    if not len(calls):
        return
    # For each span, the innermost call's place among the calls.
    within = nesting.at(np.cumsum(is_call) - 1, nesting.nearest(is_call, spans.parent), NONE)
    callers = nesting.at(within, spans.parent[calls], NONE)
    found = [0] * (len(calls) + 1)  # the last is for NONE
    known: dict[tuple[int, int], int] = {}
    depths = {0: 0}
    for index, (caller, label) in enumerate(
        zip(callers.tolist(), spans.label[calls].tolist(), strict=True)
    ):
        key = (found[caller], label)
        if (stack := known.get(key)) is None:
            outer, name = key[0], events.labels[label].name
            if depths[outer] < limits.STACK_FRAMES:
                stack = _called(events, outer, name)
                depths[stack] = depths[outer] + (stack != outer)
            else:
                stack = _called_too_deep(events, outer, depths[outer], name)
                depths.setdefault(stack, limits.STACK_FRAMES + 1)
                losses[HealthCode.STACK_CUT] = 1
            known[key] = stack
        found[index] = stack
    stacks = np.array(found, np.int32)
    spans.stack = np.where(spans.stack, spans.stack, stacks[within])
    in_module = np.array([frame.module != 0 for frame in events.frames])
    enters_model = in_module[stacks[:-1]] & ~in_module[stacks[callers]]
    spans.flags[calls[enters_model]] |= np.uint8(SpanFlag.STARTS_MODEL_CALL)


def _called(events: Events, caller: int, name: str) -> int:
    """The stack inside this call. A built-in function adds no frame."""
    module = events.frames[caller].module
    if name.startswith(_MODULE_CALL):
        module = _entered(events, module, name.removeprefix(_MODULE_CALL))
        return events.frames.add(Frame(caller, "nn.Module", name, 0, Origin.RUNTIME, module))
    if not (call := _parsed(name)):
        return caller
    file, function = call["file"], call["function"]
    origin = origin_of(file, function)
    return events.frames.add(Frame(caller, file, function, int(call["line"]), origin, module))


def _called_too_deep(events: Events, caller: int, depth: int, name: str) -> int:
    """Past the limit there is one more frame: the innermost of the user's own."""
    call = _parsed(name)
    if not call or origin_of(call["file"], call["function"]) != Origin.USER:
        return caller
    is_extra = depth > limits.STACK_FRAMES
    return _called(events, events.frames[caller].caller if is_extra else caller, name)


def _parsed(name: str) -> re.Match[str] | None:
    if len(name) >= 4096:
        return None
    return _TORCH_CALL.fullmatch(name) or _VIZTRACER_CALL.fullmatch(name)


def _entered(events: Events, outer: int, instance: str) -> int:
    """torch names a module by its class and a count, as in Linear_3, and not by its attribute."""
    class_name = instance.rpartition("_")[0] or instance
    if not outer:
        return events.modules.add(Module(instance.removesuffix("_0"), "", class_name))
    model, path, _ = events.modules[outer]
    if instance in path.split("."):  # a module that calls itself
        return outer
    return events.modules.add(Module(model, f"{path}.{instance}".lstrip("."), class_name))
