"""Fits an actor and a critic to logged episodes, by advantage-weighted regression.

Fault: advantages are worked out one element of a tensor at a time.
Fix: work on all the episodes at once.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

EPISODES, LENGTH = 48, 48


def advantages_of(deltas):
    result = torch.zeros(EPISODES, LENGTH + 1)
    if FIXED:
        for t in reversed(range(LENGTH)):
            result[:, t] = deltas[:, t] + 0.94 * result[:, t + 1]
    else:
        for e in range(EPISODES):
            for t in reversed(range(LENGTH)):
                result[e, t] = deltas[e, t] + 0.94 * result[e, t + 1]  # cause: tiny_ops
    return result[:, :-1]


net = nn.Sequential(
    nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 5)
)
optimizer = torch.optim.Adam(net.parameters(), 3e-4, fused=True)
for states in torch.randn(24, EPISODES, LENGTH + 1, 16):
    actions, rewards = torch.randint(4, (EPISODES, LENGTH)), torch.rand(EPISODES, LENGTH)
    outputs = net(states)
    logits, values = outputs[:, :-1, :4], outputs[..., 4]
    with torch.no_grad():
        advantages = advantages_of(rewards + 0.99 * values[:, 1:] - values[:, :-1])
        returns, weights = advantages + values[:, :-1], advantages.exp().clamp(max=20)
    surprise = F.cross_entropy(logits.transpose(1, 2), actions, reduction="none")
    loss = (weights * surprise).mean() + F.mse_loss(values[:, :-1], returns)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
