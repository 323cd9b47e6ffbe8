"""Learns action values from a logged replay buffer, by double Q-learning."""

import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

online = nn.Sequential(
    nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 6)
)
target = copy.deepcopy(online).requires_grad_(False)
optimizer = torch.optim.Adam(online.parameters(), 3e-4, fused=True)
states, actions, rewards = (
    torch.randn(20001, 64),
    torch.randint(6, (20000, 1)),
    torch.rand(20000, 1),
)
for step in range(1, 31):
    picks = torch.randint(len(actions), (1024,))
    with torch.no_grad():
        after = states[picks + 1]
        best = online(after).argmax(1, keepdim=True)
        wanted = rewards[picks] + 0.99 * target(after).gather(1, best)
    loss = F.smooth_l1_loss(online(states[picks]).gather(1, actions[picks]), wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        target.load_state_dict(online.state_dict())
    print("clock", time.perf_counter())
