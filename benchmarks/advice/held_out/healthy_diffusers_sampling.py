"""Draws a batch of pictures from a diffusers UNet with DDIM."""

import time

import torch
from diffusers import DDIMScheduler, UNet2DModel

torch.set_num_threads(1)
torch.manual_seed(0)

unet = UNet2DModel(
    sample_size=16,
    block_out_channels=(32, 64),
    layers_per_block=1,
    norm_num_groups=8,
    add_attention=False,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
).eval()
scheduler = DDIMScheduler()
scheduler.set_timesteps(20)
with torch.inference_mode():
    pictures = torch.randn(16, 3, 16, 16)
    for moment in scheduler.timesteps:
        pictures = scheduler.step(unet(pictures, moment).sample, moment, pictures).prev_sample
        print("clock", time.perf_counter())
