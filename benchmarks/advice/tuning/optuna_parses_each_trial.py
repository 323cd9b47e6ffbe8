"""An Optuna sweep over the learning rate of a tabular model.

Fault: every trial parses the CSV file again.
Fix: parse it once.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import optuna
import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)
optuna.logging.set_verbosity(optuna.logging.WARNING)


def load(path):
    table = np.genfromtxt(path, delimiter=",", dtype=np.float32)  # cause: library_bound
    return torch.from_numpy(table[:, 1:]), torch.from_numpy(table[:, :1])


if fixed:
    load = functools.cache(load)


def objective(trial):
    features, targets = load(path)
    model = nn.Sequential(
        nn.Linear(39, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True))
    for x, y in zip(features.split(500), targets.split(500), strict=True):
        loss = functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("clock", time.perf_counter())
    return loss.item()


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "table.csv")
    np.savetxt(path, np.random.default_rng(0).normal(size=(4000, 40)), "%.4f", ",")
    optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).optimize(objective, n_trials=20)
