"""Trains a transformer encoder with accelerate, with gradient accumulation and clipping."""

import time

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(0)

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in range(3)]
model = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 9))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
tagged = TensorDataset(torch.randint(1000, (400, 64)), torch.randint(9, (400, 64)))
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tagged, 8))
for tokens, tags in loader:
    with accelerator.accumulate(model):
        accelerator.backward(functional.cross_entropy(model(tokens).flatten(0, 1), tags.flatten()))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print("clock", time.perf_counter())
