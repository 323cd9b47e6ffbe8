"""Trains a convolutional classifier of comments.

Fault: nothing is truncated, so the odd pasted log pads its whole batch to thousands of tokens.
Fix: truncate to 128 tokens.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

embedding = nn.Embedding(2000, 64, padding_idx=0)
classifier = nn.Sequential(
    nn.Conv1d(64, 128, 5), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(128, 2)
)
optimizer = torch.optim.AdamW([*embedding.parameters(), *classifier.parameters()], fused=True)
lengths = [2500 if n % 400 == 250 else 60 + n % 60 for n in range(1024)]
comments = [torch.randint(1, 2000, (length,)) for length in lengths]
limit = 128 if FIXED else None
for number, labels in enumerate(torch.randint(2, (32, 32))):
    rows = [comment[:limit] for comment in comments[32 * number : 32 * (number + 1)]]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logits = classifier(embedding(tokens).transpose(1, 2))  # cause: slow_step
    loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()  # cause: slow_step
    optimizer.step()
    print("clock", time.perf_counter())
