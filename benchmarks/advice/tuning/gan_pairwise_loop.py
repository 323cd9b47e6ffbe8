"""Trains a GAN whose generator is penalised for samples that resemble one another.

Fault: the penalty is summed pair by pair.
Fix: `torch.pdist`.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


def crowding(samples):
    if fixed:
        return torch.exp(-torch.pdist(samples, 1)).sum()
    rows, total = samples.unbind(), 0
    for i in range(len(rows)):
        for j in range(i):
            total = total + torch.exp(-(rows[i] - rows[j]).abs().sum())  # cause: tiny_ops
    return total


generator = nn.Sequential(
    nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 16)
)
critic = nn.Sequential(
    nn.Linear(16, 512), nn.LeakyReLU(), nn.Linear(512, 512), nn.LeakyReLU(), nn.Linear(512, 1)
)
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, fused=True)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, fused=True)
for real in torch.randn(40, 32, 16):
    fake = generator(torch.randn(32, 32))
    loss = functional.softplus(-critic(real)) + functional.softplus(critic(fake.detach()))
    critic_optimizer.zero_grad()
    loss.mean().backward()
    critic_optimizer.step()
    loss = functional.softplus(-critic(fake)).mean() + 0.01 * crowding(fake)
    generator_optimizer.zero_grad()
    loss.backward()
    generator_optimizer.step()
    print("clock", time.perf_counter())
