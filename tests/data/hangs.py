"""Jobs of three gloo ranks, each with one planted fault.

For each line of its input, with a job's name and a folder, it forks that job and prints its pid.
So torch is imported once. The job is recorded to NAME.tape.
"""

import datetime
import json
import os
import signal
import sys
import time

import torch
import torch._dynamo  # which DDP would import in each rank
import torch.distributed as dist

import tapeline

OPTIONS = {
    "in_a_ring": {"ring": "1MB"},
    "unsampled": {"sample": False},
    "without_shapes": {"shapes": False},
    "resumed": {"paused": True},
    "renumbered": {"paused": True},
}


def rest():
    time.sleep(600)  # rests


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.05)


def skipped(rank, x):
    if rank == 1:
        rest()
    dist.all_reduce(x)  # reduces


unsampled = without_shapes = timed_out = resumed = skipped


def busy(rank, x, operators=80_000):
    for _ in range(operators * (rank == 1)):
        x.add_(0)
    open(f"{NAME}.worked{rank}", "w").close()
    while rank == 1:
        time.sleep(0.001)
        x.add_(0)  # works
    dist.all_reduce(x)


in_a_ring = busy


def other_name(rank, x):
    if rank == 1:
        dist.barrier()  # barrier
    dist.all_reduce(x)  # not a barrier


def other_size(rank, x):
    dist.all_reduce(torch.ones(800 if rank == 1 else 400))


def other_dtype(rank, x):
    dist.all_reduce(torch.ones(400, dtype=torch.float64 if rank == 1 else torch.float32))


def other_root(rank, x):
    dist.broadcast(x, 1 if rank == 1 else 0)
    rest()


def circle(rank, x):
    pair = dist.new_group([0, 1])
    if rank == 0:
        dist.all_reduce(x, group=pair)
    dist.barrier()


def chain(rank, x):
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    if rank == 2:
        rest()
    if rank == 1:
        dist.all_reduce(x, group=second)
    dist.all_reduce(x, group=first)


def asynchronous(rank, x):
    if rank == 1:
        rest()
    for work in [dist.all_reduce(x.clone(), async_op=True) for _ in range(5)]:  # starts
        work.wait()


def unreceived(rank, x):
    pair = dist.new_group([1, 2])
    if rank == 1:
        dist.send(x, 2, group=pair, tag=7)  # sends
    rest()


def other_tag(rank, x):
    if rank == 0:
        dist.send(x, 1, tag=1)
    if rank == 1:
        dist.recv(x, 0, tag=2)
    rest()


def unanswered(rank, x):
    for turn in range(3):
        if rank == 0:
            sent, answer = dist.isend(x, 1), dist.irecv(x.clone(), 1)
            answer.wait()
            sent.wait()
        if rank == 1:
            dist.recv(x, 0)
            if turn < 2:
                dist.send(x, 0)
    rest()


def monitored(rank, x):
    if rank == 2:
        rest()
    dist.monitored_barrier()


def fewer_batches(rank, x):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(4 if rank == 1 else 5):
        model(x).sum().backward()  # backward
    dist.barrier()


def exited(rank, x):
    if rank != 1:
        dist.all_reduce(x)


def killed(rank, x):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(x)


def stopped(rank, x):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(x)


def renumbered(rank, x):
    """gloo counts these, unseen, and on two ranks only."""
    for _ in range(2 * (rank != 1)):
        (dist.send if rank else dist.recv)(x, 2 - rank)
    open(f"{NAME}.sent{rank}", "w").close()
    wait_for(f"{NAME}.go")
    for size in range(1, 6):
        time.sleep(0.2)
        dist.all_reduce(torch.ones(size))
    if rank == 0:
        rest()
    dist.barrier()


def healthy(rank, x):
    pair = dist.new_group([0, 2])
    early = dist.irecv(x.clone(), 1) if rank == 0 else None  # noqa: F841 - for the job's end
    while True:
        time.sleep(0.05 * (rank == 1))
        if rank != 1:
            dist.all_reduce(x, group=pair)
        dist.all_gather_object([None] * 3, "x" * rank)
        dist.broadcast(x, 1)


def finished(rank, x):
    dist.barrier()
    dist.destroy_process_group()


def never_began(rank, x):
    raise AssertionError("rank 2 is not started")


def run_rank(rank):
    timeout = datetime.timedelta(seconds=2)
    store = "file://" + os.path.abspath(f"{NAME}.store")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=3)
    group = dist.new_group(timeout=timeout) if NAME == "timed_out" else None
    x = torch.zeros(4)
    for _ in range(3):
        dist.all_reduce(x)
    open(f"{NAME}.ready{rank}", "w").close()
    if group and rank != 1:
        dist.all_reduce(x, group=group)
    globals()[NAME](rank, x)
    sys.exit()


torch.set_num_threads(1)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
for line in sys.stdin:
    NAME, folder = json.loads(line)
    if leader := os.fork():
        print(leader, flush=True)
        continue
    os.chdir(folder)
    tapeline.start(f"{NAME}.tape", memory=False, **OPTIONS.get(NAME, {}))
    for rank in range(2 if NAME == "never_began" else 3):
        if not os.fork():
            run_rank(rank)
    time.sleep(600)
