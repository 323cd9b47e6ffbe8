"""Microseconds, as a file spells them, to exact integer nanoseconds."""

import re
from decimal import Decimal

import msgspec
import numpy as np
from msgspec import Raw

from tapeline.events import Column
from tapeline.readers.chrome.event import REJECTED

MISSING = np.iinfo(np.int64).min
# With these, no difference of two times, plus a duration, overflows.
_EARLIEST_US, _LATEST_US, _LONGEST_US = -(2**60) / 1000, 2**62 / 1000, 2**60 / 1000
# Below this, a double is within half a nanosecond of the text.
_EXACT_US = 2**43
_THREE_DECIMALS = re.compile(rb"(?:\d++\.\d{3},)*+")

_floats = msgspec.json.Decoder(list[float | None]).decode
_integers = msgspec.json.Decoder(list[int]).decode


def timestamps(texts: list[Raw]) -> Column:
    joined = b"[%b]" % b",".join(texts)
    try:
        us = np.array(_floats(joined), np.float64)
        is_plain = b"." not in joined and b"e" not in joined and b"E" not in joined
    except REJECTED:
        us, is_plain = np.array([_float(text) for text in texts], np.float64), False
    ns = _rounded(us, (us > _EARLIEST_US) & (us < _LATEST_US))
    if not is_plain and len(rows := np.flatnonzero((np.abs(us) >= _EXACT_US) & (ns != MISSING))):
        ns[rows] = _exact([texts[row] for row in rows.tolist()])
    return ns


def durations(values: list[float | None]) -> Column:
    us = np.array(values, np.float64)
    return _rounded(us, (us >= 0) & (us < _LONGEST_US))


def _rounded(us: Column, is_valid: Column) -> Column:
    us = np.where(is_valid, us, 0)
    whole = np.floor(us)
    ns = whole.astype(np.int64) * 1000 + np.rint((us - whole) * 1000).astype(np.int64)
    ns[~is_valid] = MISSING
    return ns


def _float(text: Raw) -> float | None:
    try:
        return msgspec.json.decode(text, type=float, strict=False)
    except REJECTED:
        return None


def _exact(texts: list[Raw]) -> list[int]:
    joined = b",".join(texts)
    if _THREE_DECIMALS.fullmatch(joined + b","):
        return _integers(b"[%b]" % joined.replace(b".", b""))
    numbers = msgspec.json.decode(b"[%b]" % joined, type=list[Decimal])
    return [round(number.scaleb(3)) for number in numbers]
