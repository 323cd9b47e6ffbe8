"""Distils a frozen teacher into a narrower student with accelerate."""

import time

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def network(width):
    return nn.Sequential(
        nn.Linear(256, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 100)
    )


accelerator = Accelerator(cpu=True)
teacher, student = network(768).eval(), network(512)
optimizer = torch.optim.AdamW(student.parameters(), fused=True)
student, optimizer = accelerator.prepare(student, optimizer)
for batch in torch.randn(24, 1024, 256):
    with torch.no_grad():
        wanted = teacher(batch).softmax(-1)
    accelerator.backward(F.cross_entropy(student(batch), wanted))
    optimizer.step()
    optimizer.zero_grad()
    print("clock", time.perf_counter())
