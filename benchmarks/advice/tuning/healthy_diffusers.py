"""Trains a small UNet from diffusers to predict noise."""

import time

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch.nn import functional

torch.set_num_threads(1)
torch.manual_seed(0)

unet = UNet2DModel(
    sample_size=16,
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(unet.parameters(), 1e-4, fused=True)
for images in torch.rand(20, 8, 3, 16, 16):
    noise, timesteps = torch.randn_like(images), torch.randint(1000, (len(images),))
    predicted = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
    optimizer.zero_grad()
    functional.mse_loss(predicted, noise).backward()
    optimizer.step()
    print("clock", time.perf_counter())
