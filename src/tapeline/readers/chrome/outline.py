"""Where the values in a stretch of JSON begin and end, so that the decoder gets whole ones."""

from typing import NamedTuple

import numpy as np

from tapeline.readers.chrome import limits

_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1
_MARKS = np.zeros(256, bool)
_MARKS[list(b'[]{}"\n')] = True
_PIECE = 1 << 22


class Outline(NamedTuple):
    values: list[tuple[int, int]]  # the whole objects and arrays at the outermost level
    end: int | None  # the bracket that closes what the text is inside


def outline_of(text: bytes) -> Outline:
    codes = np.frombuffer(text.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    edges: list[int] = []
    end, depth, in_string = None, 0, 0
    for first in range(0, len(codes), _PIECE):
        places = np.flatnonzero(_MARKS[codes[first : first + _PIECE]]) + first
        if not len(places):
            continue
        marks = codes[places]
        # No string holds a line break, so a stray quote spoils one line and no more.
        quotes = np.cumsum(marks == ord('"')) + in_string
        quotes -= np.maximum.accumulate(np.where(marks == ord("\n"), quotes, 0))
        steps = np.where(quotes & 1, 0, _STEP[marks])
        depths = np.cumsum(steps) + depth
        if len(closing := np.flatnonzero(depths < 0)):
            end = int(places[closing[0]])
            places, steps, depths = (column[: closing[0]] for column in (places, steps, depths))
        if depths.max(initial=0) > limits.NESTING:
            raise limits.too_deep()
        edges += places[((steps > 0) & (depths == 1)) | ((steps < 0) & (depths == 0))].tolist()
        if end is not None:
            break
        depth, in_string = int(depths[-1]), int(quotes[-1]) & 1
    return Outline([(a, b + 1) for a, b in zip(edges[::2], edges[1::2], strict=False)], end)
