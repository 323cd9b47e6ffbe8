"""The overhead that `summary` states, against what paired runs measure. Also a pause's."""

import contextlib
import gc
import shutil
import statistics
from collections.abc import Callable
from typing import Any

import torch
from harness import check, seconds, show
from workloads import small_transformer, tiny_operators

import tapeline

PAIRS, STEPS = 15, 8


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def count() -> None:
    total = 0
    for number in range(20_000):
        total += number


def spans() -> None:
    for _ in range(10_000):
        with tapeline.span("empty"):
            pass


def step_ns(work: Callable[[], object], profiler: Any) -> float:
    with profiler:
        times = []
        for _ in range(STEPS):
            times.append(seconds(work))
            tapeline.step()
    return statistics.median(times[1:]) * 1e9


def paired(work: Callable[[], object], **options: Any) -> tuple[float, ...]:
    """Medians of the bare step, what recording added, what it said of that, and the stated step.

    The last is over the bare step of the same round.
    """
    rounds = []
    for _ in range(PAIRS):
        recording = tapeline.profile(**options)
        before = step_ns(work, contextlib.nullcontext())
        recorded = step_ns(work, recording)
        bare = (before + step_ns(work, contextlib.nullcontext())) / 2
        summary = recording.trace.summary().data
        overhead, steps = summary["overhead"], summary["steps"]
        shutil.rmtree(recording.path)
        said = overhead["ns"] if overhead else 0, steps["median_ns"] / bare if steps else 0
        rounds.append((bare, recorded - bare, *said))
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


torch.set_num_threads(1)
gc.disable()
transformer = small_transformer(1)
for title, work, options in (
    ("one tiny add", tiny_operators(2000), {}),
    ("a small transformer", transformer, {}),
    ("a wider one", small_transformer(1, width=128), {}),
    ("empty spans", spans, {}),
    ("--calls on fib", lambda: fibonacci(17), {"calls": True}),
    ("--lines on a tight loop", count, {"lines": True}),
):
    bare, added, stated, step = paired(work, **options)
    said = f"states {stated / added:.2f} of that, and a step of {step:.2f} of the unrecorded"
    show(title, f"adds {added / bare:.0%}; {said}")
    if work is transformer:
        check("its stated step is off by", 100 * abs(step - 1), "%", at_most=10)
with tapeline.profile() as recording:
    tiny_operators(2000)()
    spans()
for event in recording.trace.summary().data["overhead"]["events"]:
    check(f"the stated cost of each {event['event']}", event["each_ns"], " ns", at_most=30_000)
bare, added, *_ = paired(transformer, paused=True)
show("a small transformer, paused", f"adds {added / bare:.1%}")
