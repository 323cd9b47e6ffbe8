"""Trains a convolutional autoencoder.

Fault: the count of threads was written for a workstation with eight cores.
Fix: take it from the cores that the process may use.
"""

import os
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(len(os.sched_getaffinity(0)) if FIXED else 8)  # cause: oversubscribed
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 4, 2, 1),
    nn.GELU(),
    nn.Conv2d(16, 32, 4, 2, 1),
    nn.GELU(),
    nn.ConvTranspose2d(32, 16, 4, 2, 1),
    nn.GELU(),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for pictures in torch.rand(20, 32, 1, 32, 32):
    loss = F.mse_loss(model(pictures), pictures)  # cause: oversubscribed
    optimizer.zero_grad()
    loss.backward()  # cause: oversubscribed
    optimizer.step()
    print("clock", time.perf_counter())
