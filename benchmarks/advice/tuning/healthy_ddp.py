"""Trains a regressor on two ranks with DDP, with equal shards and one thread each."""

import os
import tempfile
import time

import torch
from torch import distributed, nn
from torch.nn import functional


def train(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layers = nn.Sequential(
        nn.Linear(64, 512), nn.SiLU(), nn.Linear(512, 512), nn.SiLU(), nn.Linear(512, 1)
    )
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for features in torch.randn(40, 1536, 64):
        loss = functional.mse_loss(model(features), features.sum(1, keepdim=True).sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print("clock", time.perf_counter(), flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (folder,), 2, start_method="fork")
