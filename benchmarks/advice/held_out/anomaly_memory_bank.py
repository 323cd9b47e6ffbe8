"""Scores parts for defects by the distance of their features to a bank of good ones.

Fault: broadcasting makes every difference of every pair, a temporary of 160 MB.
Fix: `torch.cdist`.
"""

import sys
import time

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(96, 256), nn.ReLU(), nn.Linear(256, 128)).eval()
scores = []
with torch.inference_mode():
    bank = encoder(torch.randn(2560, 96))
    for patches in torch.randn(15, 128, 96):
        features = encoder(patches)
        if FIXED:
            distances = torch.cdist(features, bank)
        else:
            distances = (features[:, None] - bank[None]).norm(dim=-1)  # cause: memory_peak
        scores.append(distances.amin(1).max().item())
        print("clock", time.perf_counter())
