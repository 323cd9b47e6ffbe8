"""What the interpreter spends to report a call or a line, which no hook can time from within."""

import functools
import time
from collections.abc import Callable
from typing import Any

from tapeline import _native

_EVENTS = 200


def _shortest_ns(work: Callable[[], None]) -> int:
    def once() -> int:
        start = time.perf_counter_ns()
        work()
        return time.perf_counter_ns() - start

    return min(once() for _ in range(5))


def _added_ns(work: Callable[[], None], start: Callable[[], Any], stop: Callable[[], Any]) -> int:
    bare = _shortest_ns(work)
    if not start():
        return 0
    try:
        return max(0, _shortest_ns(work) - bare) // _EVENTS
    finally:
        stop()


def _nothing() -> None:
    pass


@functools.cache
def call_ns() -> int:
    """Calls of tapeline's own functions reach the hook, and are not recorded."""

    def work() -> None:
        for _ in range(_EVENTS):
            _nothing()

    return _added_ns(work, _native.trace_calls, _native.untrace_calls)


@functools.cache
def line_ns() -> int:
    """Only the user's lines are counted, so these pose as such, and are counted in memory."""
    # With some work in the line: tracing slows each of its instructions too.
    source = f"def work():\n for number in range({_EVENTS // 2}):\n  _ = number + 1"
    names: dict[str, Any] = {}
    exec(compile(source, "/rehearsal.py", "exec"), names)
    return _added_ns(names["work"], lambda: _native.trace_lines(False), _native.untrace_lines)
