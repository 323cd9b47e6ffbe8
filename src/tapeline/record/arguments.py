"""A span's arguments as JSON. They say what a thing is, and never what data it holds."""

import functools
import json
import math
import numbers
import os
import sys
from enum import Enum
from typing import Any

from tapeline.masking import MASK, is_secret_name, mask_text
from tapeline.record import notes
from tapeline.schema.health import HealthCode

_DEEPEST_ARGUMENT = 8
_SHORT_TEXT = 200
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# Classes whose str() names a setting or a moment. Looked up, since none is ours to import.
_HARMLESS = {
    "builtins": ("range",),
    "datetime": ("date", "time", "timedelta"),
    "decimal": ("Decimal",),
    "numpy": ("dtype", "bool_"),
    "torch": ("device", "dtype", "layout", "memory_format"),
    "uuid": ("UUID",),
}


def encode(args: dict[str, object]) -> str:
    try:
        # Arguments are mostly counts, and this runs for each span that has any.
        if all(type(value) is int for value in args.values()) and all(map(str.isascii, args)):
            return _encode(args)
        return _encode(_plain(args, _DEEPEST_ARGUMENT, False))
    except Exception as error:
        message = f"A span's arguments could not be stored: {notes.describe(error)}"
        notes.report(HealthCode.ARGS_DROPPED, message)
        return ""


def _plain(value: Any, depth: int, is_secret: bool) -> object:
    if value is None or isinstance(value, bool):
        return value
    if type(value) is str and len(value) < _SHORT_TEXT and not is_secret:
        return _safe_again(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, dict | list | tuple) and depth == 0:
        return "..."
    if isinstance(value, dict):
        named = ((str(_plain(key, depth - 1, False)), item) for key, item in value.items())
        return {
            name: _plain(item, depth - 1, is_secret or is_secret_name(name)) for name, item in named
        }
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1, is_secret) for item in value]
    if is_secret and not hasattr(type(value), "shape"):
        return MASK
    return _safe(_description(value))


def _safe(text: str) -> str:
    return mask_text(text).encode(errors="backslashreplace").decode()


_safe_again = functools.lru_cache(maxsize=1024)(_safe)  # names and short values repeat


def _description(value: Any) -> str:
    kind = type(value)
    if isinstance(value, Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, str | numbers.Number) or _is_harmless(value):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, type):
        return value.__name__
    if hasattr(kind, "shape"):  # a tensor, an array or a table
        return f"{kind.__name__}{list(value.shape)}"
    if isinstance(value, set | frozenset | bytes | bytearray):
        return f"{kind.__name__}[{len(value)}]"
    # Its str() could print tensors, which also runs operators and waits for their device.
    return kind.__name__


def _is_harmless(value: object) -> bool:
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ()))
        for module, names in _HARMLESS.items()
        for name in names
    )
