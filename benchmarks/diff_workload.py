"""The training run that `bench_diff.py` edits and reruns: `diff_workload.py TAPE STEPS DRAG`.

DRAG is `diff_drag.c`, compiled. The run says when it is ready, and starts once its input is closed.
"""

import contextlib
import ctypes
import os
import statistics
import sys
import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional

import tapeline

WIDTH = 64


class Budget:
    """30% of the processor time of this run's usual step, for a planted slowdown to use up."""

    def __init__(self) -> None:
        self.seconds, self._spent, self._since = 0.0, 0.0, time.thread_time()
        self._steps: list[float] = []
        self._blocks: list[float] = []

    def end_step(self) -> None:
        now = time.thread_time()
        self._steps.append(now - self._since - self._spent)
        self._spent, self._since = 0.0, now
        self.seconds = 0.3 * statistics.median_low(self._steps[1:][-9:] or [0])

    def __iter__(self) -> Iterator[None]:
        start = time.thread_time()
        while time.thread_time() - start < self.seconds:
            yield
        self._spent += time.thread_time() - start

    @contextlib.contextmanager
    def spread(self) -> Iterator[None]:
        """Uses it up evenly, all through the block."""
        share = self.seconds / statistics.median_low(self._blocks[-9:] or [1])
        start = time.thread_time()
        drag.start_drag(share)
        yield
        drag.stop_drag()
        self._blocks.append((time.thread_time() - start) / (1 + share))
        self._spent += share * self._blocks[-1]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        # in a block
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(text)))


torch.set_num_threads(1)
model, square, budget = Net(), torch.randn(160, 160), Budget()
drag = ctypes.CDLL(sys.argv[3])
drag.start_drag.argtypes = [ctypes.c_double]
with tapeline.profile(sys.argv[1]):
    print("ready", flush=True)
    sys.stdin.read()
    # before the loop
    for _ in range(int(sys.argv[2])):
        text = torch.randint(256, (4, 65))
        # in the loop
        logits = model(text[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        # By hand, since an optimizer imports the compiler, which doubles the time of a run.
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad.sign(), alpha=-1e-3)
            parameter.grad = None
        budget.end_step()
        tapeline.step()
os._exit(0)  # unloading torch takes as long as the steps
