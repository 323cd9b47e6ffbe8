"""What a label's name says about it. This is the one place that knows what torch calls things."""

import functools
import re
from enum import IntFlag, auto

from tapeline.events import kernels
from tapeline.events.kinds import Kind
from tapeline.schema.layout import (
    BACKWARD_SPAN,
    FETCH_SPAN,
    FORWARD_SPAN,
    RECEIVE_SPAN,
    WORKERS_END_SPAN,
    WORKERS_START_SPAN,
)

_EVALUATE_NODE = "autograd::engine::evaluate_function"
_LOADER_NEXT = "enumerate(DataLoader)"
_NCCL = "(?i:.*[nr]ccl)"
PROFILER_STEP_NAME = "ProfilerStep"  # followed by # and a number
# Categories that torch's profiler puts on a stream's row, although they are no work of the device.
DRAWN_OVER_STREAMS = ("gpu_user_annotation", "cuda_sync", "cuda_profiler_range")
WHOLE_PROFILE = "Trace"  # the category of a span that lasts as long as torch's profiler ran
UNIT, TURN = "tapeline_unit", "tapeline_turn"  # categories too


class Trait(IntFlag):
    """Something that a span's kind alone does not tell. A label can have several."""

    # The parts of a step.
    PROFILER_STEP = auto()
    LOADER_NEXT = auto()  # the loop's wait for a batch
    LOADER_TURNOVER = auto()  # and for an epoch's workers to start or to end
    BATCH_FETCH = auto()
    BATCH_RECEIVE = auto()
    FORWARD_PASS = auto()  # a whole pass, where operators were not recorded
    BACKWARD_PASS = auto()
    OPTIMIZER_RANGE = auto()
    OPTIMIZER_STEP = auto()
    ZERO_GRAD = auto()
    DDP_RANGE = auto()
    # Units of work that the trace states. Each one's link is the unit's number.
    UNIT = auto()
    TURN = auto()  # in which its thread works for the unit
    # Autograd.
    NODE_WRAPPER = auto()  # the engine's span around a node, which also sums the node's results
    NAMED_AS_NODE = auto()
    STORES_GRADIENT = auto()
    # Operators.
    ATEN = auto()
    ONLY_ALLOCATES = auto()
    COPIES = auto()
    MAY_UPDATE_WEIGHTS = auto()
    SHAPED_BY_DATA = auto()
    MAY_WAIT_FOR_DEVICE = auto()
    RECOMPILATION = auto()
    UNLISTED_BY_TORCH = auto()  # its profiler records these, and leaves them out of its events
    # Communication.
    COLLECTIVE_CALL = auto()
    FUNCTIONAL_COLLECTIVE = auto()
    COLLECTIVE_ON_HOST = auto()  # the work itself, on a thread of the backend's
    PEER_TRANSFER = auto()  # but that of a send or receive is a range on the calling thread
    COLLECTIVE_KERNEL = auto()  # any that communicates
    CUSTOM_COLLECTIVE = auto()  # such a kernel that is not NCCL's
    COLLECTIVE_DETAILS = auto()  # inside the call
    # Devices.
    BLOCKING_CALL = auto()
    COPY_CALL = auto()
    PAGEABLE_COPY = auto()
    UPLOAD = auto()
    # What torch's profiler draws, although it is no work.
    WHOLE_PROFILE = auto()
    DRAWN_OVER_STREAM = auto()

    LOOP_RANGE = PROFILER_STEP | LOADER_NEXT | OPTIMIZER_RANGE
    BATCH_HANDOVER = BATCH_FETCH | BATCH_RECEIVE
    NO_ACTIVITY = BATCH_HANDOVER | TURN | WHOLE_PROFILE  # there only to be read by tapeline
    COLLECTIVE_PART = COLLECTIVE_CALL | COLLECTIVE_ON_HOST | COLLECTIVE_KERNEL | COLLECTIVE_DETAILS
    COMMUNICATION = COLLECTIVE_CALL | FUNCTIONAL_COLLECTIVE | COLLECTIVE_ON_HOST


# Each is matched at the start of a name.
_OF_ANY_KIND = {
    Trait.PROFILER_STEP: f"{PROFILER_STEP_NAME}#",
    Trait.LOADER_NEXT: re.escape(f"{_LOADER_NEXT}#"),
    Trait.OPTIMIZER_RANGE: r"Optimizer\.",
    Trait.OPTIMIZER_STEP: r"Optimizer\.step#",
    Trait.ZERO_GRAD: r"Optimizer\.zero_grad#",
    Trait.DDP_RANGE: r"DistributedDataParallel\.",
    Trait.NODE_WRAPPER: _EVALUATE_NODE,
    Trait.NAMED_AS_NODE: r"[\w:]+Backward\d*\Z"
    r"|torch::autograd::(AccumulateGrad|Copy\w+|GraphRoot|CppNode.*)\Z",
    Trait.STORES_GRADIENT: r".*::AccumulateGrad\Z",
    Trait.ATEN: "aten::",
    Trait.ONLY_ALLOCATES: "aten::(empty|resize_|new_empty)",
    Trait.COPIES: r"aten::(to|_to_copy|copy_)\Z",
    Trait.MAY_UPDATE_WEIGHTS: r"aten::(add|sub|addc(mul|div)|lerp|copy|_(foreach|fused)_\w+)_\Z",
    Trait.SHAPED_BY_DATA: "aten::(index|masked_select|nonzero)",
    Trait.MAY_WAIT_FOR_DEVICE: r"aten::(item|_local_scalar_dense|is_nonzero|nonzero|equal|index"
    r"|masked_select|_?unique\w*|repeat_interleave|bincount|to|_to_copy|copy_)\Z",
    Trait.UNLISTED_BY_TORCH: "aten::(is_leaf|output_nr|_version)|profiler::_record_function_",
    Trait.COLLECTIVE_CALL: "c10d::|nccl:",
    Trait.FUNCTIONAL_COLLECTIVE: "_c10d_functional::",
    Trait.COLLECTIVE_ON_HOST: "gloo:|mpi:",
    Trait.PEER_TRANSFER: "(gloo|mpi):(send|recv)",
    Trait.COLLECTIVE_DETAILS: r"record_param_comms\Z",
}
_OF_ONE_KIND = {
    Kind.OTHER: {
        Trait.LOADER_TURNOVER: rf"({WORKERS_START_SPAN}|{WORKERS_END_SPAN})\Z",
        Trait.BATCH_FETCH: rf"{FETCH_SPAN}\Z",
        Trait.BATCH_RECEIVE: rf"{RECEIVE_SPAN}\Z",
        Trait.FORWARD_PASS: rf"{FORWARD_SPAN}\Z",
        Trait.BACKWARD_PASS: rf"{BACKWARD_SPAN}\Z",
    },
    Kind.COMPILE: {Trait.RECOMPILATION: r"recompile\Z"},
    Kind.KERNEL: {Trait.COLLECTIVE_KERNEL: _NCCL},
    Kind.RUNTIME: {
        Trait.BLOCKING_CALL: r".*([Ss]ynchronize|Memcpy(?!\w*Async))",
        Trait.COPY_CALL: ".*Memcpy",
    },
    Kind.MEMCPY: {Trait.PAGEABLE_COPY: ".*Pageable", Trait.UPLOAD: ".*HtoD"},
}
_OF_CATEGORY: dict[str | None, Trait] = {
    UNIT: Trait.UNIT,
    TURN: Trait.TURN,
    WHOLE_PROFILE: Trait.WHOLE_PROFILE,
    **dict.fromkeys(DRAWN_OVER_STREAMS, Trait.DRAWN_OVER_STREAM),
}


@functools.cache
def _patterns(kind: Kind) -> tuple[re.Pattern[str], list[tuple[Trait, re.Pattern[str]]]]:
    """One that matches if any does, which spares most names the rest; and then each trait's."""
    texts = _OF_ANY_KIND | _OF_ONE_KIND.get(kind, {})
    each = [(trait, re.compile(text, re.DOTALL)) for trait, text in texts.items()]
    return re.compile("|".join(texts.values()), re.DOTALL), each


@functools.lru_cache(maxsize=1 << 14)
def traits_of(kind: Kind, name: str, category: str | None = None) -> Trait:
    found, (any_of_them, each) = _OF_CATEGORY.get(category, Trait(0)), _patterns(kind)
    for trait, pattern in each if any_of_them.match(name) else ():
        if pattern.match(name):
            found |= trait
    if kind == Kind.KERNEL and _is_custom_collective(name):
        found |= Trait.COLLECTIVE_KERNEL | Trait.CUSTOM_COLLECTIVE
    return found


def _is_custom_collective(kernel: str) -> bool:
    return kernels.communicates(kernel) and not re.match(_NCCL, kernels.function_of(kernel))


def has_trait(name: str, trait: Trait) -> bool:
    """For a row of an answer, which keeps the name alone."""
    return bool(traits_of(Kind.OPERATOR, name) & trait)


def plain_name(name: str) -> str:
    """Without the parts of torch's names that tell a reader nothing."""
    if has_trait(name, Trait.LOADER_NEXT):
        return _LOADER_NEXT
    return name.removeprefix(f"{_EVALUATE_NODE}: ")


def optimizer_class(step: str) -> str:
    """From the name of its step's range."""
    return step.partition("#")[2].removesuffix(".step")


def distinct_name(name: str) -> str:
    """Plain, for a table that lists both a node and the span around it."""
    return "evaluate " * name.startswith(f"{_EVALUATE_NODE}: ") + plain_name(name)


def short_name(name: str) -> str:
    return plain_name(name).removeprefix("aten::")
