"""Trains a GAN on feature vectors and follows their Frechet distance.

Fault: the distance takes SciPy's general matrix square root, of which only the trace is wanted.
Fix: get that trace from the eigenvalues of a small symmetric matrix.
"""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from scipy import linalg
from threadpoolctl import threadpool_limits
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

threadpool_limits(1)
data = torch.randn(4096, 256)
real_mean, real_cov = data.mean(0).numpy(), np.cov(data.numpy(), rowvar=False)
factor = np.linalg.cholesky(real_cov)


def frechet(samples):
    cov = np.cov(samples, rowvar=False)
    if FIXED:
        cross = np.sqrt(np.linalg.eigvalsh(factor.T @ cov @ factor).clip(0)).sum()
    else:
        cross = linalg.sqrtm(real_cov @ cov).trace().real  # cause: library_bound
    return ((samples.mean(0) - real_mean) ** 2).sum() + real_cov.trace() + cov.trace() - 2 * cross


generator = nn.Sequential(nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 256))
critic = nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, fused=True)
critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, fused=True)
distances = []
for _ in range(24):
    real = data[torch.randint(len(data), (512,))]
    fake = generator(torch.randn(512, 64))
    critic_optimizer.zero_grad()
    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    F.softplus(-critic(fake)).mean().backward(inputs=list(generator.parameters()))
    generator_optimizer.step()
    distances.append(frechet(fake.detach().numpy()))
    print("clock", time.perf_counter())
