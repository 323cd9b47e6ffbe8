"""Trains a forecaster with DDP on two ranks, each with an equal share of the windows."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn


def train(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    net = nn.Sequential(
        nn.Linear(96, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 24)
    )
    model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(1 + rank)
    for windows in torch.randn(16, 6144, 120):
        loss = F.mse_loss(model(windows[:, :96]), windows[:, 96:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print("clock", time.perf_counter(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (folder,), nprocs=2)
