"""Trains a small convolutional GAN, on two threads."""

import time

import torch
from torch import nn
from torch.nn import functional

torch.set_num_threads(2)
torch.manual_seed(0)

generator = nn.Sequential(
    nn.ConvTranspose2d(64, 128, 4),
    nn.BatchNorm2d(128),
    nn.ReLU(),
    nn.ConvTranspose2d(128, 64, 4, 2, 1),
    nn.BatchNorm2d(64),
    nn.ReLU(),
    nn.ConvTranspose2d(64, 3, 4, 2, 1),
    nn.Tanh(),
)
critic = nn.Sequential(
    nn.Conv2d(3, 64, 4, 2, 1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(64, 128, 4, 2, 1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(128, 1, 4),
)
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999), fused=True)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, (0.5, 0.999), fused=True)
for real in torch.rand(30, 64, 3, 16, 16) * 2 - 1:
    fake = generator(torch.randn(64, 64, 1, 1))
    loss = functional.softplus(-critic(real)) + functional.softplus(critic(fake.detach()))
    critic_optimizer.zero_grad()
    loss.mean().backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    functional.softplus(-critic(fake)).mean().backward(inputs=list(generator.parameters()))
    generator_optimizer.step()
    print("clock", time.perf_counter())
