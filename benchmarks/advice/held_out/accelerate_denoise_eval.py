"""Scores an image denoiser on a validation set with accelerate.

Fault: `model.eval()` is taken to turn gradients off, so every batch builds and keeps a graph.
Fix: turn them off.
"""

import sys
import time

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

accelerator = Accelerator(cpu=True)
layers = [nn.Conv2d(3, 16, 1)]
for _ in range(6):
    layers += [
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.SiLU(inplace=True),
        nn.Conv2d(16, 16, 1),
        nn.Hardswish(inplace=True),
    ]
model = nn.Sequential(*layers, nn.Conv2d(16, 3, 1)).to(memory_format=torch.channels_last)
clean = torch.rand(160, 3, 96, 96)
pairs = torch.utils.data.TensorDataset(clean + 0.1 * torch.randn_like(clean), clean)
model, loader = accelerator.prepare(model, torch.utils.data.DataLoader(pairs, batch_size=8))
model.eval()
if FIXED:
    torch.set_grad_enabled(False)
errors = []
for noisy, target in loader:
    restored = model(noisy)  # cause: needless_grad
    errors.append(F.mse_loss(restored, target).item())
    print("clock", time.perf_counter())
print("error", sum(errors) / len(errors))
