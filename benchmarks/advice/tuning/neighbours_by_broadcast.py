"""Labels embeddings by their nearest neighbour in a bank.

Fault: the distances are worked out by broadcasting, through a tensor of queries x bank x width.
Fix: `torch.cdist`.
"""

import sys
import time

import torch
from torch import nn

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


def distances(queries, bank):
    if fixed:
        return torch.cdist(queries, bank)
    return (queries[:, None] - bank[None]).norm(dim=2)  # cause: memory_peak


encoder = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 128)).eval()
bank, labels = torch.randn(2000, 128), torch.randint(10, (2000,))
with torch.inference_mode():
    for images in torch.rand(16, 128, 784):
        predicted = labels[distances(encoder(images), bank).argmin(1)]
        print("clock", time.perf_counter())
