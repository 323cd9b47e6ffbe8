"""`tapeline ranks` on 100 and 1,024 ranks, made by cloning the two of a real DDP job.

Also what recording adds to a collective.
"""

import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import best_of, check, show

SIZES = (100, 1024)
LATE_RANK, RANKS_PER_HOST, WALL_CLOCK_AT = 77, 8, 64
# Each ends by restating who it is in four digits, which a clone then overwrites.
JOB = """
import os, time, torch, torch.distributed as dist, tapeline
from tapeline.record import notes

def per_call():
    x, start = torch.ones(1), time.perf_counter()
    for _ in range(2000):
        dist.all_reduce(x, group=alone)
    return (time.perf_counter() - start) / 2000

def work(rank):
    global alone
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.02)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tapeline.profile(f"{rank}.tape", memory=False):
        for _ in range(50):
            time.sleep(0.01 * rank)
            model(torch.ones(8, 64)).sum().backward()
            optimizer.step()
        notes.describe_process(rank=9999, world_size=9999, host="host-9999")
    alone = dist.new_group([0])
    if rank == 0:
        times = []
        for _ in range(7):
            with tapeline.profile():
                recorded = per_call()
            times.append((per_call(), recorded))
        print(*map(min, zip(*times)))

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def clone(folder: Path, size: int) -> Path:
    """Each host's clock is a second ahead of the last one's."""
    usual, late = (
        next((folder / f"{rank}.tape").glob("*.tapeline")).read_bytes() for rank in (0, 1)
    )
    tape = folder / f"{size}-ranks.tape"
    tape.mkdir()
    for rank in range(size):
        host = rank // RANKS_PER_HOST
        data = bytearray(late if rank == LATE_RANK else usual)
        for text, number in (
            (b'"rank": %4d', rank),
            (b'"world_size": %4d', size),
            (b"host-%04d", host),
        ):
            data = data.replace(text % 9999, text % number)
        (wall_ns,) = struct.unpack_from("<q", data, WALL_CLOCK_AT)
        struct.pack_into("<q", data, WALL_CLOCK_AT, wall_ns + host * 10**9)
        (tape / f"{rank}.tapeline").write_bytes(data)
    return tape


def peak_bytes(pid: int, peaks: dict[int, int]) -> None:
    """Notes the highest resident size so far of a process and of each of its children."""
    try:
        peaks[pid] = (
            int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        )
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            peak_bytes(int(child), peaks)
    except (OSError, IndexError):  # it has ended
        pass


def run(tape: Path, memory: dict[Path, int]) -> float:
    peaks: dict[int, int] = {}
    start = time.perf_counter()
    with tempfile.TemporaryFile() as printed:
        command = [sys.executable, "-m", "tapeline", "ranks", tape, "--json"]
        running = subprocess.Popen(command, stdout=printed, stderr=subprocess.DEVNULL)
        while running.poll() is None:
            peak_bytes(running.pid, peaks)
            time.sleep(0.01)
        elapsed = time.perf_counter() - start
        printed.seek(0)
        found = json.load(printed)
    assert (found["straggler"]["rank"], found["health"]) == (LATE_RANK, []), found["health"]
    memory[tape] = sum(peaks.values())
    return elapsed


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "job.py").write_text(JOB)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "job.py"], cwd=folder, env=env)
    bare, recorded = map(float, printed.split()[-2:])
    show(
        "an all_reduce in a group of one: bare, recorded",
        f"{bare * 1e6:.1f} µs, {recorded * 1e6:.1f} µs",
    )

    memory: dict[Path, int] = {}
    tapes = [clone(folder, size) for size in SIZES]
    best = best_of(3, {tape.name: lambda tape=tape: run(tape, memory) for tape in tapes})
    small, large = best.values()
    megabytes = (tapes[0] / "0.tapeline").stat().st_size / 1e6
    show(f"100 and 1,024 ranks of {megabytes:.1f} MB and 50 steps", f"{small:.2f} s, {large:.2f} s")
    check("1,024 ranks against 100", large / small, "x", at_most=12)
    check("1,024 ranks, memory of all processes", memory[tapes[1]] / 2**30, " GiB", at_most=2)
