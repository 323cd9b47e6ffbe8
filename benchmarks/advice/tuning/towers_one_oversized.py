"""Trains one convolutional tower for each of four sensors.

Fault: the audio tower was left with a stride of 1, though its signal is 16 times as long.
Fix: a stride of 16, which brings it to the others' rate.
"""

import sys
import time

import torch
from torch import nn
from torch.nn import functional

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)


class Tower(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.stem = nn.Conv1d(1, 32, 17, stride, padding=8)
        self.mix = nn.Conv1d(32, 32, 5, padding=2)

    def forward(self, signal):
        return self.mix(self.stem(signal).relu()).relu().mean(2)  # cause: hot_module


class Fusion(nn.Module):
    def __init__(self, strides):
        super().__init__()
        self.towers = nn.ModuleDict({name: Tower(stride) for name, stride in strides.items()})
        self.head = nn.Linear(32 * len(strides), 6)

    def forward(self, signals):
        parts = [tower(signals[name]) for name, tower in self.towers.items()]  # cause: hot_module
        return self.head(torch.cat(parts, 1))


lengths = {"motion": 256, "pulse": 256, "audio": 4096, "pressure": 256}
model = Fusion(dict.fromkeys(lengths, 1) | {"audio": 16 if fixed else 1})
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for labels in torch.randint(6, (30, 16)):
    signals = {name: torch.randn(16, 1, length) for name, length in lengths.items()}
    loss = functional.cross_entropy(model(signals), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
