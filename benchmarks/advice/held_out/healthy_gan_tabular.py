"""Trains a GAN that makes rows of a table."""

import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 512),
        nn.LeakyReLU(0.2),
        nn.Linear(512, 512),
        nn.LeakyReLU(0.2),
        nn.Linear(512, outputs),
    )


generator, critic = network(64, 128), network(128, 1)
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, fused=True)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, fused=True)
for real in torch.randn(24, 512, 128):
    fake = generator(torch.randn(len(real), 64))
    critic_optimizer.zero_grad()
    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    F.softplus(-critic(fake)).mean().backward(inputs=list(generator.parameters()))
    generator_optimizer.step()
    print("clock", time.perf_counter())
