"""Trains a diffusers UNet to fill round holes in pictures.

Fault: the masks are drawn pixel by pixel in Python, at the size of the source pictures.
Fix: draw them with tensor operations.
"""

import math
import random
import sys
import time

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

FIXED = "fixed" in sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(0)

random.seed(0)
SIZE = 96


def draw_mask(holes):
    if FIXED:
        grid = torch.arange(float(SIZE))
        inside = [torch.hypot(grid - cx, grid[:, None] - cy) < r for cx, cy, r in holes]
        return torch.stack(inside).any(0).float()
    rows = [[0.0] * SIZE for _ in range(SIZE)]
    for cx, cy, r in holes:
        for y in range(SIZE):
            for x in range(SIZE):  # cause: python_bound
                if math.sqrt((x - cx) ** 2 + (y - cy) ** 2) < r:  # cause: python_bound
                    rows[y][x] = 1.0
    return torch.tensor(rows)


def pick_holes():
    return [(random.randrange(SIZE), random.randrange(SIZE), 20) for _ in range(5)]


unet = UNet2DModel(
    sample_size=16,
    in_channels=7,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=8,
    add_attention=False,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters(), 1e-4, fused=True)
for pictures in torch.randn(16, 4, 3, 16, 16):
    masks = torch.stack([draw_mask(pick_holes()) for _ in pictures])
    masks = F.adaptive_avg_pool2d(masks[:, None], 16)
    noise, times = torch.randn_like(pictures), torch.randint(1000, (len(pictures),))
    inputs = torch.cat(
        [scheduler.add_noise(pictures, noise, times), pictures * (1 - masks), masks], 1
    )
    loss = F.mse_loss(unet(inputs, times).sample, noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("clock", time.perf_counter())
