"""span(), --calls and --lines, beside their peers."""

import contextlib
import cProfile
import functools
from collections.abc import Callable, Iterator
from typing import Any

import line_profiler
import viztracer
from harness import best_of, check, seconds, show
from workloads import floor

import tapeline

ROUNDS = 25
BLOCKS, TURNS = 50_000, 50_000
FIB, FIB_CALLS = 23, 92_735


def with_span() -> None:
    for _ in range(BLOCKS):
        with tapeline.span("x"):
            pass


def with_nothing() -> None:
    for _ in range(BLOCKS):
        with contextlib.nullcontext():
            pass


def fib(n: int) -> int:
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def tight_loop() -> None:
    total = 0
    for number in range(TURNS):
        total += number


@contextlib.contextmanager
def empty_hook(switch: Callable[[int], None]) -> Iterator[None]:
    switch(1)
    yield
    switch(0)


@contextlib.contextmanager
def viztracer_without_saving() -> Iterator[None]:
    tracer = viztracer.VizTracer(verbose=0, tracer_entries=2 * FIB_CALLS)
    tracer.start()
    yield
    tracer.stop()


def under(profiler: Callable[[], Any], work: Callable[[], object]) -> float:
    with profiler():
        return seconds(work)


def added_ns(
    work: Callable[[], object], events: int, unit: str, **profilers: Any
) -> dict[str, float]:
    profilers["bare"] = contextlib.nullcontext
    best = best_of(
        ROUNDS, {name: functools.partial(under, p, work) for name, p in profilers.items()}
    )
    added = {name: (best[name] - best["bare"]) / events * 1e9 for name in best if name != "bare"}
    show(f"ns added per {unit}", ", ".join(f"{name} {ns:.0f}" for name, ns in added.items()))
    return added


best = best_of(
    ROUNDS,
    {
        "nullcontext": lambda: seconds(with_nothing),
        "off": lambda: seconds(with_span),
        "on": lambda: under(tapeline.profile, with_span),
    },
)
show("ns per `with` block", ", ".join(f"{name} {s / BLOCKS * 1e9:.0f}" for name, s in best.items()))
for state in ("off", "on"):
    check(f"span, {state}, against nullcontext", best[state] / best["nullcontext"], "x", at_most=1)

calls = added_ns(
    lambda: fib(FIB),
    FIB_CALLS,
    "call",
    floor=lambda: empty_hook(floor().set_empty_profile_hook),
    tapeline=lambda: tapeline.profile(calls=True),
    cProfile=cProfile.Profile,
    VizTracer=viztracer_without_saving,
)
for peer in ("cProfile", "VizTracer"):
    check(f"--calls, against {peer}", calls["tapeline"] / calls[peer], "x", at_most=1)

lines = added_ns(
    tight_loop,
    2 * TURNS,
    "line",
    floor=lambda: empty_hook(floor().set_empty_trace_hook),
    tapeline=lambda: tapeline.profile(lines=True),
    line_profiler=lambda: line_profiler.LineProfiler(tight_loop),
)
check(
    "--lines, against line_profiler", lines["tapeline"] / lines["line_profiler"], "x", at_most=0.5
)
