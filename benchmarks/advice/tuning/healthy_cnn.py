"""Trains a convolutional classifier on images that are already in memory."""

import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(0)


def stage(before, after):
    return nn.Sequential(
        nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
    )


model = nn.Sequential(
    stage(3, 32),
    stage(32, 64),
    stage(64, 128),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(128, 10),
)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True)
loader = DataLoader(
    TensorDataset(torch.randn(640, 3, 32, 32), torch.randint(10, (640,))), 64, shuffle=True
)
for _ in range(5):
    for images, labels in loader:
        loss = functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("clock", time.perf_counter())
