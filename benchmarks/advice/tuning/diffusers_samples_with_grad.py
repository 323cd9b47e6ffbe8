"""Samples images from a small UNet with a diffusers scheduler.

Fault: the denoising loop runs with gradients on, and builds one graph through all its steps.
Fix: `torch.no_grad()`.
"""

import sys
import time
from contextlib import nullcontext

import torch
from diffusers import DDIMScheduler, UNet2DModel

fixed = "fixed" in sys.argv
torch.set_num_threads(1)
torch.manual_seed(0)

unet = UNet2DModel(
    sample_size=32,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=8,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
    add_attention=False,
).eval()
scheduler = DDIMScheduler()
scheduler.set_timesteps(30)
images = torch.randn(8, 3, 32, 32)
with torch.no_grad() if fixed else nullcontext():
    for timestep in scheduler.timesteps:
        noise = unet(images, timestep).sample  # cause: needless_grad
        images = scheduler.step(noise, timestep, images).prev_sample
        print("clock", time.perf_counter())
