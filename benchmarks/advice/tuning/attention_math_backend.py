"""Trains one causal attention layer on long sequences.

Fault: attention is pinned to the math backend, as it once was to debug a NaN.
Fix: let torch choose the backend.
"""

import sys
import time
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 128)
        self.qkv = nn.Linear(128, 384)
        self.head = nn.Linear(128, 256)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(2, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        with nullcontext() if fixed else sdpa_kernel(SDPBackend.MATH):  # cause: slow_path
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)  # cause: slow_path
        return self.head(x + y.transpose(1, 2).flatten(2))


model = Attention()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for tokens in torch.randint(256, (25, 1, 1025)):
    loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
