"""A host that queues work for one stream, on a made-up clock, written as torch's profiler would."""

import contextlib
import itertools
import json
from pathlib import Path

import tapeline

US = 1000
CALL_US, LATENCY_US = 4, 3


class Machine:
    """Times are microseconds. Without `has_calls` the trace is that of device events."""

    def __init__(self, has_calls=True):
        self.now = self.device_free = 0
        self._has_calls, self._events, self._ids = has_calls, [], itertools.count(1)

    @contextlib.contextmanager
    def span(self, cat, name, **args):
        event = {"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": 9, "ts": self.now}
        self._events.append(event | {"args": args})
        event = self._events[-1]
        self.now += 1
        yield
        self.now += 1
        event["dur"] = self.now - event["ts"]

    def line(self, number):
        return self.span("python_function", f"train.py({number}): step{number}")

    def module(self, name):
        return self.span("python_function", f"nn.Module: {name}")

    def python(self, us):
        self.now += us

    def kernel(self, us, operator="aten::mul", **args):
        with self.span("cpu_op", operator, **args):
            self.launch(us)

    def launch(self, us, cat="kernel", name="kernel", call="cudaLaunchKernel", waits=False):
        number = next(self._ids)
        start = max(self.device_free, self.now + CALL_US + LATENCY_US)
        self.device_free = start + us
        place = {"pid": 0, "tid": 7, "ts": start}
        if self._has_calls:
            with self.span("cuda_runtime", call, correlation=number):
                self.now = self.device_free if waits else self.now + CALL_US - 2
        else:
            arrow = {"cat": "ac2g", "name": "ac2g", "id": number}
            self._events.append(arrow | {"ph": "s", "pid": 9, "tid": 9, "ts": self.now})
            self._events.append(arrow | place | {"ph": "f", "bp": "e"})
            self.now = self.device_free if waits else self.now + CALL_US
            cat, name = "kernel", "operator"
        args = {"correlation": number}
        self._events.append(place | {"ph": "X", "cat": cat, "name": name, "dur": us, "args": args})

    def synchronize(self, call="cudaDeviceSynchronize"):
        with self.span("cuda_runtime", call) if self._has_calls else contextlib.nullcontext():
            self.now = max(self.now, self.device_free)

    def copy(self, us, way, memory, operator="aten::to", blocking=True):
        ends = f"{memory} -> Device" if way == "HtoD" else f"Device -> {memory}"
        with self.span("cpu_op", operator), self.span("cpu_op", "aten::copy_"):
            name = f"Memcpy {way} ({ends})"
            self.launch(us, "gpu_memcpy", name, "cudaMemcpyAsync", waits=memory == "Pageable")
            if blocking:
                self.synchronize("cudaStreamSynchronize")

    def item(self):
        self.copy(2, "DtoH", "Pinned", "aten::item")

    def run(self, step, count=12):
        """Sets `step_ns`: how long a step after the first takes, until the device has done it."""
        ends = []
        for number in range(count):
            with self.span("user_annotation", f"ProfilerStep#{number}"):
                step(self, number)
            ends.append(max(self.now, self.device_free))
        self.step_ns = (ends[-1] - ends[0]) * US / (count - 1)
        return self

    def trace(self):
        Path("made.json").write_text(json.dumps(self._events))
        return tapeline.load("made.json")
