"""Serves a compiled encoder on batches of varying length.

Fault: with `dynamic=False`, every new length is compiled again.
Fix: `dynamic=True`.
"""

import sys
import time

import torch
from torch import nn

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

blocks = [
    nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
    for _ in range(4)
]
# This backend traces as the default does, and needs no C++ compiler.
model = torch.compile(nn.Sequential(*blocks).eval(), backend="aot_eager", dynamic=fixed)
with torch.inference_mode():
    for length in [24, 40, 32, 56, 48, 64, 72] * 8:
        encoded = model(torch.randn(8, length, 128))  # cause: recompile
        print("clock", time.perf_counter())
