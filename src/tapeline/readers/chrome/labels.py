"""What a template means: its kind, shapes and arguments."""

import contextlib
from typing import Any

import msgspec

from tapeline.events import Label
from tapeline.events.kinds import SPAN_KINDS, Kind
from tapeline.events.traits import Trait, has_trait
from tapeline.readers.chrome import limits
from tapeline.readers.chrome.event import REJECTED, encode, lenient, text_of, whole
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.outline import outline_of
from tapeline.readers.chrome.records import Template
from tapeline.readers.chrome.vocabulary import (
    DTYPES,
    LEGACY_DEVICE,
    LEGACY_HOST,
    TORCH_KINDS,
    VIZTRACER_CALLS,
)
from tapeline.schema.health import HealthCode

UNNAMED = "(unnamed)"
# Older files do not tell record_function's ranges from operators.
_RANGES = Trait.LOOP_RANGE | Trait.DDP_RANGE
_DESCRIBED = ("Input Dims", "Input dims", "Input type", "Call stack")
_NOT_TENSORS = ("", "Scalar", "ScalarList", "TensorList", "GenericList")
_raw_args = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def args_of(template: Template, losses: Losses) -> dict[str, Any]:
    text = template.args
    if len(text) > 2 * limits.NESTING and text.count(b"[") + text.count(b"{") > limits.NESTING:
        outline_of(text)  # refuses what is too deep
    try:
        return msgspec.json.decode(text)
    except REJECTED:
        pass
    try:
        return lenient(text, losses)
    except ValueError:
        losses.add(HealthCode.DAMAGED)
        return {}


def json_of(value: Any) -> str | None:
    return None if value is None or value == {} else encode(value).decode()


def own_label(template: Template, args: dict[str, Any]) -> Label:
    """Of an event that tapeline exported."""
    kind = args.get("kind", template.cat)
    return Label(
        Kind(kind) if kind in SPAN_KINDS else Kind.OTHER,
        template.name or "",
        json_of(_shapes(args["shapes"]) if "shapes" in args else None),
        json_of(_list(args.get("dtypes"))),
        _own_args(template, args["args"]) if "args" in args else None,
        template.cat if "kind" in args or kind not in SPAN_KINDS else None,
        is_autograd_node=args.get("node") is True,
    )


def _own_args(template: Template, value: Any) -> str | None:
    """Spelled as in the file, so that the tables of an export equal those of the original."""
    with contextlib.suppress(*REJECTED, KeyError):
        text = bytes(_raw_args(template.args)["args"]).decode()
        if isinstance(value, dict) and msgspec.json.decode(text) == value:
            return text
    return json_of(value if isinstance(value, dict) else {"value": value})


def foreign_label(template: Template, args: dict[str, Any], kind: Kind | None = None) -> Label:
    name, category = template.name or UNNAMED, template.cat
    kind = kind or _kind(template)
    if kind not in (Kind.OPERATOR, Kind.USER) or not (
        category in TORCH_KINDS or template.pid == LEGACY_HOST
    ):
        return Label(kind, name, args=json_of(args), category=category)

    is_node = kind == Kind.OPERATOR and not has_trait(name, Trait.NODE_WRAPPER)
    is_node &= bool(whole(args.get("Fwd thread id")) or has_trait(name, Trait.NAMED_AS_NODE))
    if not is_node and (has_trait(name, _RANGES) or (category == "Operator" and "::" not in name)):
        kind = Kind.USER
    dims = args.get("Input Dims", args.get("Input dims"))
    shapes = _shapes(dims) if dims else None
    dtypes = _list(args.get("Input type"))
    rest = {key: value for key, value in args.items() if key not in _DESCRIBED}
    if dims and shapes is None:
        rest["Input Dims"] = dims
    if "convolution" in name and (inputs := _list(args.get("Concrete Inputs"))):
        rest["inputs"] = [_setting(value) for value in inputs]
    return Label(
        kind,
        name,
        json_of(shapes or None),
        json_of([_dtype(dtype) for dtype in dtypes] if dtypes else None),
        json_of(rest),
        category,
        is_node,
    )


def _kind(template: Template) -> Kind:
    if template.pid == LEGACY_DEVICE:
        return Kind.KERNEL
    if template.pid == LEGACY_HOST or template.cat == "Op":
        return Kind.OPERATOR
    if template.cat in VIZTRACER_CALLS:
        return Kind.PYTHON
    return TORCH_KINDS.get(template.cat, Kind.USER)


def _list(value: Any) -> list[Any] | None:
    return value if isinstance(value, list) else None


def _shapes(value: Any) -> list[Any] | None:
    """For each input, its sizes, or those of each tensor in a list. Analyses rely on that."""
    try:
        # Not strictly: a tool that rewrites a file may spell 2 as 2.0 or "2".
        return msgspec.convert(value, list[list[int | list[int]]], strict=False)
    except msgspec.ValidationError:
        return None


def _dtype(value: Any) -> str | None:
    name = text_of(value) or ""
    if name in _NOT_TENSORS:
        return None
    return DTYPES.get(name) or (name[5:].lower() if name.startswith("c10::") else name)


def _setting(value: Any) -> Any:
    """torch writes `[1, 1]` and `False` inside strings."""
    try:
        setting = msgspec.json.decode((text_of(value) or "").lower()[:200])
    except REJECTED:
        return None
    items = setting if isinstance(setting, list) else [setting]
    return setting if all(isinstance(item, int) for item in items) else None
