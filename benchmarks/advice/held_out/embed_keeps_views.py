"""Embeds documents, keeping the vector of the first token of each.

Fault: that vector is a view, which keeps the hidden states of the whole batch alive.
Fix: clone it.
"""

import sys
import time

import torch
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5000, 32)
        self.project = nn.Linear(32, 512)

    def forward(self, tokens):
        words = self.embedding(tokens)
        return self.project(words + words.mean(1, keepdim=True)).tanh_()  # cause: memory_growth


encoder = Encoder().eval()
vectors = []
with torch.inference_mode():
    for tokens in torch.randint(5000, (80, 16, 256)):
        hidden = encoder(tokens)  # cause: memory_growth
        vectors.append(hidden[:, 0].clone() if FIXED else hidden[:, 0])  # cause: memory_growth
        print("clock", time.perf_counter())
print("embedded", len(torch.cat(vectors)))
