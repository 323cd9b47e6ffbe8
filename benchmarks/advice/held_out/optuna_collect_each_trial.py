"""Sweeps the learning rate and weight decay of a small regressor with Optuna.

Fault: for fear of running out of memory, every short trial ends with a full garbage collection.
Fix: leave that out; nothing here makes cycles that matter.
"""

import gc
import sys
import time

import optuna
import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

optuna.logging.set_verbosity(optuna.logging.WARNING)
features = torch.randn(2560, 64)
targets = features[:, :8].sin().sum(1, keepdim=True)


def objective(trial):
    rate = trial.suggest_float("rate", 1e-4, 1e-1, log=True)
    decay = trial.suggest_float("decay", 1e-6, 1e-2, log=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    for _ in range(10):
        loss = F.mse_loss(model(features[:2048]), targets[:2048])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        error = F.mse_loss(model(features[2048:]), targets[2048:]).item()
    if not FIXED:
        gc.collect()  # cause: gc_pause
    print("clock", time.perf_counter())
    return error


study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
study.optimize(objective, n_trials=15)
