"""A sample's reason where a builtin calls native code on the program's behalf."""

import functools
import itertools
import time
import zlib

import numpy as np
import pytest
from support import rows

import tapeline

ARRAYS = [np.linspace(0, 1, 100_000)] * 20
TEXTS = [ARRAYS[0].tobytes()]
NUMBERS = ARRAYS[0].tolist()
NUMPY, PYTHON, UNKNOWN = ("library", "numpy"), ("python", None), (None, None)


def in_a_loop():
    for _ in map(np.sin, ARRAYS):
        pass


WORK = {
    "map": (lambda: list(map(np.sin, ARRAYS)), NUMPY),
    "loop": (in_a_loop, NUMPY),
    "method": (lambda: [].extend(map(np.sin, ARRAYS)), NUMPY),
    "chained": (lambda: sum(map(len, filter(len, map(np.sin, ARRAYS)))), NUMPY),
    "starmap": (lambda: list(itertools.starmap(np.power, [(ARRAYS[0], 1.7)] * 20)), NUMPY),
    "standard library": (lambda: list(map(zlib.compress, TEXTS)), ("library", "zlib")),
    "key": (lambda: sorted(NUMBERS[:9999], reverse=True, key=np.sin), UNKNOWN),
    "method's key": (lambda: NUMBERS[:9999].sort(key=np.sin), UNKNOWN),
    "reduce": (lambda: functools.reduce(np.hypot, ARRAYS), UNKNOWN),
    "map of a builtin": (lambda: list(map(str, NUMBERS)), PYTHON),
    "builtin key": (lambda: max(NUMBERS, key=str), PYTHON),
}


@pytest.mark.parametrize("way", WORK)
def test_the_function_that_a_builtin_applies_decides(way):
    work, expected = WORK[way]
    with tapeline.profile() as recording:
        end = time.thread_time() + 0.3
        while time.thread_time() < end:
            work()
    commonest = f"""select reason, library from samples
        where stack[-1] like '{work.__name__} (%' and reason is distinct from 'starved'
        group by all order by count(*) desc limit 1"""
    assert rows(recording.trace, commonest) == [expected]
