"""Trains a perceptron with a thread count that was copied from a large server.

Fault: it asks for 16 threads for each core.
Fix: one thread for each core.
"""

import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
cores = len(os.sched_getaffinity(0))
torch.set_num_threads(cores if fixed else 16 * cores)  # cause: oversubscribed
torch.manual_seed(0)

blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(6)]
model = nn.Sequential(*blocks, nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for x, y in zip(torch.randn(60, 256, 256), torch.randint(10, (60, 256)), strict=True):
    loss = functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
