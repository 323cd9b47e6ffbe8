"""Trains a deep MLP as a pipeline of two stages, with torch.distributed.pipelining.

Fault: the cut leaves one block in the first stage and eleven in the second.
Fix: six in each.
"""

import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

FIXED = "fixed" in sys.argv[1:]


def train(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(12)]
    cut = 6 if FIXED else 1
    part = nn.Sequential(*(blocks[cut:] if rank else blocks[:cut]))
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=12, loss_fn=F.mse_loss)
    optimizer = torch.optim.AdamW(part.parameters(), fused=True)
    for batch in torch.randn(15, 1920, 256):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch)  # cause: straggler
        else:
            schedule.step(target=batch)  # cause: straggler
        optimizer.step()
        if rank == 0:
            print("clock", time.perf_counter(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (folder,), nprocs=2)
