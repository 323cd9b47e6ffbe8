"""A GPT-2 training step with all defaults, against no profiler."""

import ctypes
import statistics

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


def recorded() -> float:
    # A fresh recording each time, so the step also pays for defining its names and stacks.
    with tapeline.profile():
        return seconds(step)


step()
recorded()
pairs = [
    (seconds(step), recorded()) if n % 2 else (recorded(), seconds(step))[::-1]
    for n in range(PAIRS)
]
low, middle, high = statistics.quantiles(ours / bare for bare, ours in pairs)
show("median step without a profiler", f"{statistics.median(bare for bare, _ in pairs):.2f} s")
show("middle half of the paired ratios", f"{low:.3f}x to {high:.3f}x")
check("median ratio", middle, "x", at_most=1.02)
