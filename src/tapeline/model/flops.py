"""Floating-point operations of an operator, from its input shapes.

A multiply-add counts as two, and the conventions are those of torch's FlopCounterMode.
"""

import functools
import json
from collections.abc import Callable
from math import prod
from typing import Annotated, Any

import msgspec

from tapeline.events import Label
from tapeline.events.traits import short_name

Shape = list[int]
Formula = Callable[[list[Shape], list[Any]], int]

_MOST_DIMENSIONS = 64
_HALF_RATE_ROWS, _STACKED = 16, 32
_PLAIN_SHAPES = msgspec.json.Decoder(
    list[Annotated[Shape, msgspec.Meta(max_length=_MOST_DIMENSIONS)]]
)


def has_formula(label: Label) -> bool:
    return _formula_for(label.name) is not None


@functools.lru_cache(maxsize=1 << 10)
def _formula_for(name: str) -> Formula | None:
    return _FORMULAS.get(short_name(name))


def flops_of(label: Label) -> int | None:
    if not label.shapes or not (formula := _formula_for(label.name)):
        return None
    try:
        flops = formula(_shapes_in(label.shapes), _inputs_in(label.args))
    except (IndexError, TypeError, ValueError, ZeroDivisionError, AttributeError):
        return None  # nested or symbolic shapes
    return flops if isinstance(flops, int) and 0 <= flops < 2**63 else None


def thinness(label: Label) -> float:
    """The share of a matrix product's time that goes away if it is one of many that are stacked.

    One with few rows waits for its weights to be read, and reaches half of its rate at about 16.
    The label is one that has FLOPs.
    """
    if not label.name.endswith(("mm", "mv")):
        return 0
    matrices = [one for one in _shapes_in(label.shapes or "[]") if one][-2:]
    rows = min(min(one[-2:]) if len(one) > 1 else 1 for one in matrices)
    return 1 - (_STACKED * rows + _HALF_RATE_ROWS) / (_STACKED * (rows + _HALF_RATE_ROWS))


def _shapes_in(text: str) -> list[Any]:
    """Anything but numbers is dropped: multiplying a list or a text would repeat it."""
    try:
        return _PLAIN_SHAPES.decode(text)
    except msgspec.ValidationError:
        return [one if _are_whole(one) else None for one in json.loads(text)]


@functools.lru_cache(maxsize=1 << 10)
def _inputs_in(args: str | None) -> list[Any]:
    inputs = json.loads(args or "{}").get("inputs") or []
    return [one if _are_whole(one) or isinstance(one, int) else None for one in inputs]


def _are_whole(values: Any) -> bool:
    is_short = isinstance(values, list) and len(values) <= _MOST_DIMENSIONS
    return is_short and all(isinstance(value, int) for value in values)


def _product(first: int) -> Formula:
    """Of the matrices, or batches of them, that are inputs `first` and the next."""

    def formula(shapes: list[Shape], _: list[Any]) -> int:
        left, right = shapes[first : first + 2]
        if not left or not right:
            raise ValueError
        return 2 * prod(left) * (right[-1] if len(right) > 1 else 1)

    return formula


def _convolution(shapes: list[Shape], settings: list[Any]) -> int:
    data, weight = shapes[:2]
    transposed = settings[6]
    positions = data[2:]
    if not transposed:
        # A single value stands for every dimension.
        stride, padding, dilation = (values * len(positions) for values in settings[3:6])
        positions = [
            (size + 2 * padding[axis] - dilation[axis] * (weight[2 + axis] - 1) - 1) // stride[axis]
            + 1
            for axis, size in enumerate(positions)
        ]
    return 2 * data[0] * prod(positions) * prod(weight)


def _convolution_backward(shapes: list[Shape], settings: list[Any]) -> int:
    gradient, data, weight = shapes[:3]
    transposed, (for_data, for_weight, _) = settings[7], settings[10]
    positions = data[0] * prod((data if transposed else gradient)[2:])
    # Like FlopCounterMode, this counts a grouped weight's gradient as if there were no groups.
    ungrouped = data[1] * gradient[1] * prod(weight[2:])
    return int(2 * positions * (for_data * prod(weight) + for_weight * ungrouped))


def _attention(*, backward: bool, heads_first: bool = True) -> Formula:
    def formula(shapes: list[Shape], _: list[Any]) -> int:
        query, key, value = shapes[backward : backward + 3]
        if not heads_first and (len(query) != 4 or any(shapes[_OFFSETS[backward]])):
            raise ValueError  # packed sequences, whose lengths are data and not shapes
        scores = 2 * prod(query[:-1]) * key[-2 if heads_first else 1]
        # The backward pass computes the scores again, and then four gradients.
        return scores * (3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1])

    return formula


# Inputs of the low-level kernels that hold sequence offsets, when there are any.
_OFFSETS = {False: slice(4, 5), True: slice(6, 8)}
_FUSED_ATTENTION = [
    "_scaled_dot_product_flash_attention{}",
    "_scaled_dot_product_flash_attention_for_cpu{}",
    "_scaled_dot_product_efficient_attention{}",
    "_scaled_dot_product_cudnn_attention{}",
    "_scaled_dot_product_fused_attention_overrideable{}",
]
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"], _product(1)),
    **dict.fromkeys(["addmm_", "baddbmm_", "addbmm_", "addmv_"], _product(1)),
    **dict.fromkeys(["convolution", "_convolution", "convolution_overrideable"], _convolution),
    "convolution_backward": _convolution_backward,
    **{name.format(""): _attention(backward=False) for name in _FUSED_ATTENTION},
    **{name.format("_backward"): _attention(backward=True) for name in _FUSED_ATTENTION},
    "_scaled_dot_product_attention_math_for_mps": _attention(backward=False),
    **{
        f"_{kernel}_attention_{way}": _attention(backward=way == "backward", heads_first=False)
        for kernel in ("flash", "efficient")
        for way in ("forward", "backward")
    },
}
