"""Rows and columns as one compressed text, which `js/unpack.js` reads.

Before compression it is the JSON's length in four bytes, the JSON, and then the integer columns.
In the JSON, a column is `{"$column": [offset, length, planes, is_delta]}`.
"""

import base64
import json
import zlib

import numpy as np

from tapeline.events import Column


def packed(data: object) -> str:
    planes = bytearray()

    def plain(value: object) -> object:
        if not isinstance(value, np.ndarray):
            return vars(value)
        numbers, is_delta = _small_numbers(value.astype(np.int64))
        offset, count = len(planes), -(-int(numbers.max(initial=0)).bit_length() // 8)
        # All the low bytes, then all the next: the high ones are nearly all zero.
        for plane in range(count):
            planes.extend((numbers >> np.uint64(8 * plane)).astype(np.uint8).data)
        return {"$column": [offset, len(numbers), count, is_delta]}

    text = json.dumps(data, default=plain, separators=(",", ":"), allow_nan=False).encode()
    whole = len(text).to_bytes(4, "little") + text + planes
    return base64.b64encode(zlib.compress(whole, 5)).decode()


def _small_numbers(column: Column) -> tuple[Column, bool]:
    """The values or their differences, whichever are shorter, with the sign in the lowest bit."""
    whole, delta = (
        (numbers << 1 ^ numbers >> 63).view(np.uint64)
        for numbers in (column, np.diff(column, prepend=0))
    )
    is_delta = bool(np.log1p(delta[::17]).sum() < np.log1p(whole[::17]).sum())
    return delta if is_delta else whole, is_delta
