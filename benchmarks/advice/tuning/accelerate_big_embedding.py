"""Trains a recommender with accelerate.

Fault: the default AdamW makes a dozen passes over two large embedding tables.
Fix: `fused=True`.
"""

import sys
import time

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(50_000, 64)
        self.items = nn.Embedding(30_000, 64)
        self.head = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, user, item):
        return self.head(torch.cat([self.users(user), self.items(item)], 1)).squeeze(1)


count = 40 * 128
ratings = TensorDataset(
    torch.randint(50_000, (count,)), torch.randint(30_000, (count,)), torch.rand(count)
)
accelerator = Accelerator(cpu=True)
model = Recommender()
options = {"fused": True} if fixed else {}
optimizer = torch.optim.AdamW(model.parameters(), **options)  # cause: slow_optimizer
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ratings, 128))
for user, item, rating in loader:
    accelerator.backward(functional.mse_loss(model(user, item), rating))
    optimizer.step()  # cause: slow_optimizer
    optimizer.zero_grad()
    print("clock", time.perf_counter())
