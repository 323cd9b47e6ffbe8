"""Labels the points of scans with a network of single-head attention blocks.

Fault: with no axis for heads, the inputs of attention miss the fused kernel.
Fix: give them an axis of one head.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, points):
        q, k, v = self.qkv(self.norm(points)).chunk(3, -1)
        if FIXED:
            mixed = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)  # cause: slow_path
        return points + self.out(mixed)


model = nn.Sequential(nn.Linear(3, 32), Block(32), Block(32), nn.Linear(32, 8)).eval()
labels = []
with torch.inference_mode():
    for scans in torch.randn(18, 2, 1536, 3):
        labels.append(model(scans).argmax(-1))
        print("clock", time.perf_counter())
