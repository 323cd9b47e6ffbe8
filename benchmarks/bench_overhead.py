"""Time and disk added per operator, beside torch.profiler and an empty callback."""

import contextlib
import functools
import gc
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import best_of, check, seconds, show
from torch.profiler import profile
from workloads import EVERYTHING_OFF, empty_callback, small_transformer, tiny_operators

import tapeline

ROUNDS = 22
TORCH_STACKS = {"record_shapes": True, "with_stack": True, "with_modules": True}
PROFILERS: dict[str, Callable[[], Any]] = {
    "bare": contextlib.nullcontext,
    "floor": lambda: empty_callback(False),
    "floor, with inputs": lambda: empty_callback(True),
    "tapeline, all off": lambda: tapeline.profile(**EVERYTHING_OFF),
    "tapeline, shapes": lambda: tapeline.profile(**{**EVERYTHING_OFF, "shapes": True}),
    "tapeline, defaults but memory": lambda: tapeline.profile(memory=False),
    "tapeline, defaults": tapeline.profile,
    "torch, default": profile,
    "torch, shapes": lambda: profile(record_shapes=True),
    "torch, shapes, stack and modules": lambda: profile(**TORCH_STACKS),
    "torch, every option": lambda: profile(**TORCH_STACKS, profile_memory=True, with_flops=True),
}


def timed_under(make_profiler: Callable[[], Any], work: Callable[[], None]) -> float:
    # Or torch's earlier profiles would pile up, and each new one would pay for fresh pages.
    gc.collect()
    with make_profiler() as profiler:
        work()  # each profiler first meets the names, shapes and stacks
        elapsed = min(seconds(work) for _ in range(3))
    if isinstance(profiler, tapeline.Recording):
        shutil.rmtree(profiler.path)
    return elapsed


def operators_and_bytes(work: Callable[[], None], repeats: int, **options: bool) -> tuple[int, int]:
    with tapeline.profile(**options) as recording:
        for _ in range(repeats):
            work()
    ((operators,),) = recording.trace.sql(
        "select count(*) from spans where kind != 'gc'"
    ).fetchall()
    return operators, sum(file.stat().st_size for file in Path(recording.path).iterdir())


def compare(title: str, work: Callable[[], None], all_off_target: float) -> None:
    work()
    operators, _ = operators_and_bytes(work, 1, **EVERYTHING_OFF)
    gc.collect()
    gc.freeze()
    best = best_of(
        ROUNDS,
        {name: functools.partial(timed_under, make, work) for name, make in PROFILERS.items()},
    )
    added = {name: (time - best["bare"]) / operators * 1e9 for name, time in best.items()}
    print(f" {title}: {best['bare'] / operators * 1e9:,.0f} ns per operator, bare")
    for name in list(PROFILERS)[1:]:
        show(f"added by {name}", f"{added[name]:,.0f} ns")
    for ours, theirs, target in (
        ("all off", "default", all_off_target),
        ("shapes", "shapes", 0.5),
        ("defaults but memory", "shapes, stack and modules", 0.35),
        ("defaults", "every option", 0.45),
        ("defaults", "default", 1),
    ):
        ratio = added[f"tapeline, {ours}"] / added[f"torch, {theirs}"]
        check(f"{ours}, against torch's {theirs}", ratio, "x", at_most=target)
    for name, options, limit in (
        ("with shapes", {**EVERYTHING_OFF, "shapes": True}, 48),
        ("with the defaults", {}, 128),
    ):
        count, size = operators_and_bytes(work, 500_000 // operators, **options)
        check(f"disk per operator {name}", size / count, " B", at_most=limit)


warnings.simplefilter("ignore")
torch.set_num_threads(1)
gc.disable()  # a collection would land on one profiler and not the others
compare("one tiny add", tiny_operators(4000), 0.4)
compare("a small transformer, training", small_transformer(1), 0.7)
