"""Trains a next-word model, and reports its accuracy at the end of the epoch.

Fault: every step's logits are kept for that.
Fix: keep only the predicted words.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

embed, head = nn.Embedding(8000, 96), nn.Linear(96, 8000)
optimizer = torch.optim.AdamW([*embed.parameters(), *head.parameters()], fused=True)
words = torch.randint(8000, (50, 257))
kept = []
for line in words:
    logits = head(embed(line[:-1]))  # cause: memory_growth
    optimizer.zero_grad()
    functional.cross_entropy(logits, line[1:]).backward()
    optimizer.step()
    kept.append(logits.argmax(1) if fixed else logits.detach())  # cause: memory_growth
    print("clock", time.perf_counter())
predicted = torch.stack(kept if fixed else [logits.argmax(1) for logits in kept])
print("accuracy", (predicted == words[:, 1:]).float().mean().item())
