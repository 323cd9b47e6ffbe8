"""Trains a classifier with one convolutional branch for each of five sensors.

Fault: the branch for sound, with 16 times the samples, keeps the stride of the slow sensors.
Fix: stride its first layer, so that it works at the rate of the others.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

SAMPLES = {"motion": 128, "spin": 128, "sound": 2048, "pulse": 128, "heat": 128}


class Branch(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stem = nn.Conv1d(1, 48, 17, stride, padding=8)
        self.body = nn.Conv1d(48, 48, 9, padding=4)

    def forward(self, signal):
        return self.body(self.stem(signal).relu()).relu().mean(-1)  # cause: hot_module


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        strides = {name: count // 128 if FIXED else 1 for name, count in SAMPLES.items()}
        branches = {name: Branch(step) for name, step in strides.items()}  # cause: hot_module
        self.branches = nn.ModuleDict(branches)
        self.head = nn.Linear(48 * len(SAMPLES), 6)

    def forward(self, signals):
        parts = []
        for name, branch in self.branches.items():
            parts.append(branch(signals[name]))  # cause: hot_module
        return self.head(torch.cat(parts, 1))


model = Fusion()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for labels in torch.randint(6, (16, 16)):
    signals = {name: torch.randn(16, 1, count) for name, count in SAMPLES.items()}
    loss = F.cross_entropy(model(signals), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
