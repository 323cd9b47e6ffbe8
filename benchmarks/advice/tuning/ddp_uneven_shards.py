"""Trains a token tagger on two ranks with DDP.

Fault: the documents are sorted by length and cut in half, so one rank gets all the long ones.
Fix: deal them out in turn.
"""

import os
import sys
import tempfile
import time

import torch
from torch import distributed, nn
from torch.nn import functional

fixed = "fixed" in sys.argv


def train(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    documents = [torch.randn(length, 128) for length in [128] * 30 + [2560] * 30]
    mine = documents[rank::2] if fixed else documents[rank * 30 : rank * 30 + 30]
    layers = nn.Sequential(
        nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 256), nn.GELU(), nn.Linear(256, 8)
    )
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for tokens in mine:
        scores = model(tokens)  # cause: straggler
        loss = functional.cross_entropy(scores, tokens[:, :8].argmax(1))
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
