"""Scores lists of search results with a compiled ranker.

Fault: `dynamic=False` compiles the ranker again for each new length of list.
Fix: `dynamic=True`.
"""

import sys
import time

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Sequential(
            nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256)
        )
        self.score = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 1))

    def forward(self, results):
        hidden = self.item(results)
        return self.score(hidden - hidden.mean(0)).squeeze(1)


# This backend needs no C++ compiler.
ranker = torch.compile(Ranker().eval(), backend="aot_eager", dynamic=FIXED)  # cause: recompile
lists = [torch.randn(1000 + 50 * (n // 6), 128) for n in range(30)]
best = []
with torch.no_grad():
    for results in lists:
        scores = ranker(results)  # cause: recompile
        best.append(scores.topk(10).indices)
        print("clock", time.perf_counter())
