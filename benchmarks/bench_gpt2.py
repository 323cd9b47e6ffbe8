"""A GPT-2 training step with all defaults, against no profiler."""

import contextlib
import ctypes
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from harness import check, seconds, show

import tapeline

PAIRS = 40

# Faulting in fresh pages varies by more than any profiler costs, so have glibc keep freed memory
# (M_TRIM_THRESHOLD and M_MMAP_MAX).
ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
ctypes.CDLL(None).mallopt(-4, 0)
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
tokens = torch.randint(50_000, (1, 64))


def step() -> None:
    optimizer.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()


def two_steps(profiler: Callable[[], Any]) -> tuple[float, float]:
    """The first step of a recording also pays for defining its names and stacks."""
    with profiler():
        return seconds(step), seconds(step)


two_steps(tapeline.profile)
bare, ours = [], []
for number in range(PAIRS):
    turns = [(bare, contextlib.nullcontext), (ours, tapeline.profile)]
    for times, profiler in turns[:: 1 if number % 2 else -1]:
        times.append(two_steps(profiler))
first, later = ([a[n] / b[n] for a, b in zip(ours, bare, strict=True)] for n in (0, 1))
low, middle, high = statistics.quantiles(later)
show("median step without a profiler", f"{statistics.median(times[1] for times in bare):.2f} s")
show("a recording's first step, median ratio", f"{statistics.median(first):.3f}x")
show("later steps, middle half of the paired ratios", f"{low:.3f}x to {high:.3f}x")
check("later steps, median ratio", middle, "x", at_most=1.02)
