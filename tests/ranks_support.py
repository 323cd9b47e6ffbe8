"""Made-up jobs whose every wait is known, written as torch's profiler would."""

import json
import random
from pathlib import Path

US = 1000
EPOCH_US = 1_700_000_000_000_000
TRANSFER_US = 300


class Job:
    """Ranks compute and meet, on true time. `save` then writes each with its own clock."""

    def __init__(self, size, seed=0):
        self.size, self.random = size, random.Random(seed)
        self.now = [0] * size
        self.events = [[] for _ in range(size)]
        self.truth = [[] for _ in range(size)]  # of each collective: start, wait and late rank
        self._counts = {}

    def add(self, rank, category, name, start, end, args=(), *, pid=1, tid=1):
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events[rank].append({**event, "ts": start, "dur": end - start, "args": dict(args)})

    def compute(self, rank, us, name="aten::mm"):
        self.add(rank, "cpu_op", name, self.now[rank], self.now[rank] + us)
        self.now[rank] += us

    def meet(self, ranks=None, *, group="0", name="allreduce", numbered=True):
        ranks = range(self.size) if ranks is None else ranks
        seq = self._counts[group] = self._counts.get(group, 0) + 1
        late = max(ranks, key=self.now.__getitem__)
        last = self.now[late] + 10
        for rank in ranks:
            self.launch(rank, last + TRANSFER_US, name, (group, seq) if numbered else None)
            self.truth[rank].append((self.now[rank] + 10, last - self.now[rank] - 10, late))
        for rank in ranks:
            self.now[rank] = last + TRANSFER_US + 5

    def launch(self, rank, end, name, number):
        now, link = self.now[rank], {"correlation": len(self.events[rank]) + 1}
        about = {"Collective name": name, "In msg nelems": 256, "dtype": "Float"}
        if number:
            about |= {"Process Group Name": number[0], "Seq": number[1]}
        self.add(rank, "cpu_op", f"c10d::{name}_", now, now + 4)
        self.add(rank, "cuda_runtime", "cudaLaunchKernel", now + 1, now + 3, link)
        self.add(rank, "kernel", "ncclDevKernel_Generic", now + 10, end, link | about, pid=0, tid=7)

    def hand_over(self, sender, receiver, backend="gloo", group="0"):
        """Both block until the later of them has come."""
        end = max(self.now[sender], self.now[receiver]) + 10 + TRANSFER_US
        for rank, name in ((sender, "send"), (receiver, "recv")):
            self.exchange(rank, end, name, backend, group)

    def exchange(self, rank, end, name, backend, group):
        now, link = self.now[rank], {"correlation": len(self.events[rank]) + 1}
        self.add(rank, "cpu_op", f"c10d::{name}", now, now + 4)
        if backend == "gloo":
            self.add(rank, "user_annotation", f"gloo:{name}", now + 2, end)
        else:
            if backend == "nccl batch":
                now, name = now + 5, "coalesced"
                self.add(rank, "user_annotation", "nccl:coalesced", now, now + 4)
            about = link | {"Collective name": name, "Process Group Name": group}
            kernel = "ncclDevKernel_Generic" if name == "coalesced" else "ncclDevKernel_SendRecv"
            self.add(rank, "cuda_runtime", "cudaLaunchKernel", now + 1, now + 3, link)
            self.add(rank, "kernel", kernel, now + 5, end, about, pid=0, tid=7)
        self.now[rank] = end + 5

    def train(self, steps, extra_us=lambda rank, step: 0, **options):
        for step in range(steps):
            starts = list(self.now)
            for rank, us in enumerate(self.random.sample(range(10_000, 10_600), self.size)):
                self.compute(rank, us)
                if extra := extra_us(rank, step):
                    self.compute(rank, extra, "aten::sort")
            self.meet(**options)
            self.end_step(step, starts)
        return self

    def end_step(self, step, starts):
        for rank, start in enumerate(starts):
            self.add(rank, "user_annotation", f"ProfilerStep#{step}", start, self.now[rank])

    def save(self, folder="job", *, clock=lambda rank, us: us, keep=lambda rank, us: True):
        Path(folder).mkdir()
        for rank, events in enumerate(self.events):
            kept = [
                {**event, "ts": EPOCH_US + round(clock(rank, event["ts"]))}
                for event in events
                if keep(rank, event["ts"])
            ]
            about = {"rank": rank, "world_size": self.size}
            document = {"schemaVersion": 1, "distributedInfo": about, "traceEvents": kept}
            Path(folder, f"rank{rank}.json").write_text(json.dumps(document))
        return folder
