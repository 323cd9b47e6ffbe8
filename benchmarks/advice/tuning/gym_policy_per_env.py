"""A policy gradient on 16 CartPoles, written by hand with gymnasium.

Fault: the policy is called once for each environment.
Fix: call it once on all their observations.
"""

import sys
import time

import gymnasium
import torch
from torch import nn

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

envs = gymnasium.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point")
policy = nn.Sequential(
    nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2)
)
optimizer = torch.optim.Adam(policy.parameters(), 1e-3, fused=True)
observations, _ = envs.reset(seed=0)
for _ in range(40):
    states, actions, alive = [], [], []
    for _ in range(32):
        state = torch.from_numpy(observations)
        with torch.no_grad():
            logits = (
                policy(state) if fixed else torch.stack([policy(one) for one in state])
            )  # cause: unbatched
        action = torch.multinomial(logits.softmax(1), 1)
        observations, _, fell, _, _ = envs.step(action.squeeze(1).numpy())
        states.append(state)
        actions.append(action)
        alive.append(torch.from_numpy(~fell))
    returns = torch.stack(alive).float().flip(0).cumsum(0).flip(0)
    chosen = policy(torch.stack(states)).log_softmax(2).gather(2, torch.stack(actions)).squeeze(2)
    optimizer.zero_grad()
    (-chosen * (returns - returns.mean(1, keepdim=True))).mean().backward()
    optimizer.step()
    print("clock", time.perf_counter())
