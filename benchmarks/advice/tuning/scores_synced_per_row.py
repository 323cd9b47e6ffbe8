"""Scores transactions, and writes the results to a file that must survive a crash.

Fault: the file is synced to disk after every row.
Fix: sync it once for each batch.
"""

import os
import sys
import tempfile
import time

import torch
from torch import nn

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

model = nn.Sequential(
    nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 1)
).eval()
with tempfile.TemporaryFile("w", buffering=1) as results, torch.inference_mode():
    for batch in torch.randn(60, 96, 256):
        for score in model(batch).sigmoid().flatten().tolist():
            results.write(f"{score:.5f}\n")
            if not fixed:
                os.fsync(results.fileno())  # cause: disk_wait
        if fixed:
            os.fsync(results.fileno())
        print("clock", time.perf_counter())
