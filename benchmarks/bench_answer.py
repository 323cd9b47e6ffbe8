"""From the end of the program to a table by operator, at 500,000 operators."""

import time
from collections.abc import Callable
from typing import Any

import torch
from harness import check, show
from workloads import tiny_operators

import tapeline

ROUNDS = 2
work = tiny_operators(500_000)


def stop_and_table(
    profiler: Any, table: Callable[[Any], str] | None, repeats: int = 1
) -> tuple[float, float]:
    with profiler:
        for _ in range(repeats):
            work()
        start = time.perf_counter()
    stopped = time.perf_counter()
    assert table is None or "aten::add" in table(profiler)
    return stopped - start, time.perf_counter() - start


ours, theirs = [], []
for _ in range(ROUNDS):
    ours.append(stop_and_table(tapeline.profile(), lambda done: str(done.trace.top())))
    theirs.append(
        stop_and_table(torch.profiler.profile(), lambda done: done.key_averages().table())
    )
(our_stop, our_table), (their_stop, their_table) = (map(min, *runs) for runs in (ours, theirs))
long_stop, _ = stop_and_table(tapeline.profile(), None, repeats=10)

show("stop and table: tapeline, torch.profiler", f"{our_table:.3f} s, {their_table:.1f} s")
check("stop and table, faster by", their_table / our_table, "x", at_least=50)
show("stop alone: tapeline, torch.profiler", f"{our_stop * 1e3:.2f} ms, {their_stop * 1e3:,.0f} ms")
check("stop alone", 100 * our_stop / their_stop, "%", at_most=1)
check("stop alone, after ten times as many operators", 100 * long_stop / their_stop, "%", at_most=1)
