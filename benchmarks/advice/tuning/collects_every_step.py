"""Trains an LSTM forecaster.

Fault: `gc.collect()` runs after every step, in the hope of saving memory.
Fix: leave collection to Python.
"""

import gc
import sys
import time

import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

lstm, head = nn.LSTM(16, 128, 2, batch_first=True), nn.Linear(128, 16)
optimizer = torch.optim.AdamW([*lstm.parameters(), *head.parameters()], fused=True)
for series in torch.randn(16, 32, 65, 16):
    loss = functional.mse_loss(head(lstm(series[:, :-1])[0]), series[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if not fixed:
        gc.collect()  # cause: gc_pause
    print("clock", time.perf_counter())
