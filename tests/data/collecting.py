"""A small training loop whose time goes to garbage collections."""

import gc

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(6):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    gc.collect()
