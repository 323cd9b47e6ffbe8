"""The stand-in against torch.profiler, with the same script: at 500,000 operators, and training."""

import time
from typing import Any

import torch
from harness import best_of, check, seconds, show
from workloads import small_transformer, tiny_operators

from tapeline.compat import profiler

SIDES = {"tapeline": profiler, "torch": torch.profiler}
OPERATORS = 500_000
work, train = tiny_operators(OPERATORS), small_transformer(10)
torch.set_num_threads(1)


def stop_and_table(module: Any) -> float:
    with module.profile() as prof:
        work()
        start = time.perf_counter()
    table = prof.key_averages().table(sort_by="self_cpu_time_total")
    elapsed = time.perf_counter() - start
    assert str(OPERATORS) in table
    return elapsed


def training(module: Any) -> float:
    with module.profile(record_shapes=True, with_stack=True, profile_memory=True):
        return seconds(train)


# The first is counted too, with the imports that it needs.
first = stop_and_table(profiler)
best = best_of(2, {name: lambda side=side: stop_and_table(side) for name, side in SIDES.items()})
times = f"{best['tapeline']:.3f} s, {best['torch']:.1f} s"
show("stop and key_averages().table(): tapeline, torch.profiler", times)
check("faster by", best["torch"] / best["tapeline"], "x", at_least=50)
check("the first time in a process", best["torch"] / first, "x", at_least=50)

candidates = {name: lambda side=side: training(side) for name, side in SIDES.items()}
best = best_of(7, {"bare": lambda: seconds(train), **candidates})
slowdowns = ", ".join(f"{best[name] / best['bare']:.2f}x" for name in SIDES)
show("training with shapes, stacks and memory: tapeline, torch", slowdowns)
