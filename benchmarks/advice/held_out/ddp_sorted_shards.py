"""Trains a tagger of audio frames with DDP on two ranks.

Fault: the clips are sorted by length and cut in two, so rank 1 has all the long ones.
Fix: deal the batches out in turn.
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

FIXED = "fixed" in sys.argv[1:]


def train(rank, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    net = nn.Sequential(
        nn.Linear(40, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 12)
    )
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    lengths = [40] * 40 + [600] * 40
    mine = lengths[rank::2] if FIXED else lengths[40 * rank : 40 * (rank + 1)]
    batches = [(torch.randn(8 * n, 40), torch.randint(12, (8 * n,))) for n in mine]
    for frames, tags in batches:
        loss = F.cross_entropy(model(frames), tags)  # cause: straggler
        optimizer.zero_grad()
        loss.backward()  # cause: straggler
        optimizer.step()
        if rank == 0:
            print("clock", time.perf_counter(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (folder,), nprocs=2)
