"""Generated runs of a small model, with machine noise and changes of a known size."""

from dataclasses import dataclass, replace

import numpy as np
from support import MIB, MS

from tapeline import events as model
from tapeline.api.reading import Trace
from tapeline.events import NONE, Frame, Label, Module, Process, Thread
from tapeline.schema.layout import Origin

SAMPLE_NS = 2 * MS


@dataclass(frozen=True)
class Job:
    """One line of the program. It runs an operator, or else Python or a sleep."""

    source: str
    ms: float
    operator: str | None = None
    module: str | None = None
    shapes: str = "[[8, 8]]"
    sleeps: bool = False
    steps: range | None = None  # in which it runs, if not in all
    keeps: int = 0  # bytes, until the step ends
    leaks: int = 0
    device_ms: float = 0
    kind: str = "op"


PROGRAM = [
    Job("x = self.embed(text)", 0.5, "aten::embedding", "embed"),
    Job("x = self.blocks[0].fc(x)", 2, "aten::addmm", "blocks.0.fc", keeps=4 * MIB),
    Job("x = self.blocks[0].act(x)", 1, "aten::gelu", "blocks.0.act"),
    Job("x = self.blocks[1].fc(x)", 2, "aten::addmm", "blocks.1.fc", keeps=4 * MIB),
    Job("x = self.blocks[1].act(x)", 1, "aten::gelu", "blocks.1.act"),
    Job("x = self.norm(x)", 0.5, "aten::layer_norm", "norm"),
    Job("loss = x.softmax(-1)", 1, "aten::softmax", keeps=MIB),
    Job("loss.backward()", 2, "autograd::engine::evaluate_function: MmBackward0"),
]  # 10 ms


def changed(index, program=PROGRAM, **fields):
    return [replace(job, **fields) if n == index else job for n, job in enumerate(program)]


def run(*ranks, steps=40, seed=0, path="/old/train.py", above="", source=True, **options):
    """`ranks` are programs. The options are those of `_Writer.process`."""
    ranks = ranks or [PROGRAM]
    writer = _Writer(path, above.count("\n") + 1, np.random.default_rng(seed))
    for rank, program in enumerate(ranks):
        writer.process(rank if len(ranks) > 1 else None, program, steps, **options)
    if source:
        writer.events.sources[path] = above + "\n".join(job.source for job in ranks[0])
    return Trace(writer.finish(), path)


class _Writer:
    def __init__(self, path, first_line, random):
        self.events, self.path, self.first_line = model.Events(), path, first_line
        self.random, self.points = random, []
        self.spans, self.samples, self.allocations, self.launches = [], [], [], []

    def process(
        self, rank, program, steps, slowness=1.0, noise=0.01, stalls=0.0, stacks=True, **facts
    ):
        """`slowness` is that of all computing; `stalls` is the chance that a line loses its core.

        The host waits for the device every `sync_every` steps, and ends without waiting. A second
        Python thread computes for the share `helper` of the time.
        """
        sync_every, helper = facts.pop("sync_every", 1), facts.pop("helper", 0)
        events, random, number = self.events, self.random, len(self.events.processes)
        thread = events.threads.add(Thread(number, 100 + number, "MainThread"))
        stack = [self._stack(n, job) if stacks else 0 for n, job in enumerate(program)]
        own = {job.operator: random.lognormal(0, noise) for job in program}
        now, drift, edges, stretches, kernels = 0, 0.0, [0], [], []
        device_free = 0
        for step in range(steps):
            drift = 0.9 * drift + random.normal(0, noise)  # neighbouring steps are alike
            pace = slowness * np.exp(drift) * (5 if step == 0 else 1)
            kept = []
            for job, frame in zip(program, stack, strict=True):
                if job.steps and step not in job.steps:
                    continue
                ns = job.ms * MS * (1 if job.sleeps else pace * own[job.operator])
                ns = round(ns * random.lognormal(0, noise))
                stall = 4 * MS * (random.random() < stalls)
                stretches += [(now + stall, frame, True, 0)]
                stretches += [(now + stall + ns, frame, not job.sleeps, not job.sleeps)]
                if job.operator:
                    label = events.labels.add(Label(job.kind, job.operator, job.shapes))
                    self.spans.append((thread, now, stall + ns, label, frame))
                    if job.keeps or job.leaks:
                        size = job.keeps or job.leaks
                        row = [number, now + 1, size, len(self.spans) - 1, frame, NONE]
                        self.allocations.append(row)
                        kept += [row] * bool(job.keeps)
                now += stall + ns
                if job.device_ms:
                    start, ns = max(now, device_free), round(job.device_ms * MS)
                    kernels.append((len(self.spans) - 1, start, ns, job.operator))
                    device_free = start + ns
            now = (now if (step + 1) % sync_every else max(now, device_free)) + 10
            for row in kept:
                row[-1] = now - 1
            edges.append(now)
        if facts.pop("is_cut", False):
            kernels = [kernel for kernel in kernels if kernel[1] < now]
        self._add_kernels(number, kernels)
        if not kernels or stalls:
            self._sample(thread, stretches)
        if helper:
            other = events.threads.add(Thread(number, 200 + number, "helper"))
            self._sample(other, [(now, stack[0], True, helper)])
        if busy := facts.pop("busy_threads", 0):
            label = events.labels.add(Label("busy", "busy"))
            self.points.append((thread, now // 2, label, busy))
        if steps > 1:
            label = events.labels.add(Label("step", "step"))
            self.points += [(thread, end, label, 0) for end in edges[1:]]
        events.processes.append(Process(number, 100 + number, rank, end_ns=now, **facts))

    def _stack(self, index, job):
        module = job.module and self.events.modules.add(Module("Net", job.module, None))
        frame = Frame(0, self.path, "train", self.first_line + index, Origin.USER, module or 0)
        return self.events.frames.add(frame)

    def _add_kernels(self, process, kernels):
        for launcher, start, ns, operator in kernels:
            stream = self.events.threads.add(Thread(process, None, None, "cuda:0", 7))
            label = self.events.labels.add(Label("kernel", f"kernel of {operator}"))
            self.launches.append((launcher, len(self.spans)))
            self.spans.append((stream, start, ns, label, 0))

    def _sample(self, thread, stretches):
        end, frame, running, has_core = np.array(stretches).T
        times = np.cumsum(self.random.uniform(0.5, 1.5, int(end[-1]) // SAMPLE_NS * 2) * SAMPLE_NS)
        times = times[times < end[-1]]
        cpu = np.interp(times, [0, *end], [0, *np.cumsum(np.diff(end, prepend=0) * has_core)])
        where = np.searchsorted(end, times)
        self.samples.append(
            model.Samples.of(
                len(times),
                thread=thread,
                time_ns=times,
                weight_ns=np.diff(times, prepend=0),
                cpu_ns=np.diff(cpu, prepend=0),
                running=running[where],
                stack=frame[where],
            )
        )

    def finish(self):
        events = self.events
        thread, start, ns, label, stack = np.array(self.spans, np.int64).reshape(-1, 5).T
        events.spans = model.Spans.of(
            len(ns),
            thread=thread,
            start_ns=start,
            dur_ns=ns,
            self_ns=ns,
            parent=NONE,
            label=label,
            stack=stack,
        )
        thread, time, label, value = np.array(self.points, np.int64).reshape(-1, 4).T
        events.points = model.Points.of(
            len(time), thread=thread, time_ns=time, label=label, value=value
        )
        events.samples = model.Samples.joined(self.samples)
        source, target = np.array(self.launches, np.int64).reshape(-1, 2).T
        events.flows = model.Flows.of(len(source), source=source, target=target)
        process, made, size, span, stack, freed = np.array(self.allocations).reshape(-1, 6).T
        events.allocations = model.Allocations.of(
            len(size), process=process, alloc_ns=made, bytes=size, span=span, stack=stack
        )
        events.outcomes = model.AllocationOutcomes.of(len(size), free_ns=freed)
        return events
