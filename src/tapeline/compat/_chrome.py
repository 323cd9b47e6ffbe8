"""An excerpt as Chrome JSON in torch's dialect, which is what downstream tools read."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tapeline.compat._excerpt import Excerpt
from tapeline.events import NONE, Column, Label, Thread, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.readers.chrome.vocabulary import DEVICE_TYPES, DTYPES, MEMORY_EVENT

_CATEGORIES = {
    Kind.OPERATOR: "cpu_op",
    Kind.USER: "user_annotation",
    Kind.COMPILE: "user_annotation",
    Kind.RUNTIME: "cuda_runtime",
    Kind.KERNEL: "kernel",
    Kind.MEMCPY: "gpu_memcpy",
    Kind.MEMSET: "gpu_memset",
}
_CPP_TYPES = {python: cpp for cpp, python in DTYPES.items() if "__" not in cpp}
_CPP_TYPES |= {"int64": "long int", "bfloat16": "c10::BFloat16"}
_DEVICE_NUMBERS = {name: number for number, name in reversed(DEVICE_TYPES.items())}
# torch counts from the start of the quarter, which gives the ranks of a job one time axis.
_QUARTER_NS = 7_889_238 * 10**9
_BATCH = 1 << 14


class ChromeWriter:
    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self._events, self._spans = excerpt, excerpt.events, excerpt.spans
        self._process = self._events.processes[0]
        self._quarter, self._shift_ns = divmod(self._process.epoch_ns or 0, _QUARTER_NS)
        self._tracks = [self._track(thread) for thread in self._events.threads]
        self._places = [f'"pid": {pid}, "tid": {tid}' for pid, tid in self._tracks]

    def chunks(self, metadata: Mapping[str, object]) -> Iterator[str]:
        header = {
            "schemaVersion": 1,
            "deviceProperties": [],
            "host_name": self._process.host,
            "displayTimeUnit": "ms",
            **metadata,
            "baseTimeNanoseconds": self._quarter * _QUARTER_NS,
        }
        # With spaces: HolisticTraceAnalysis finds a file's rank by searching for `"rank": `.
        yield json.dumps(header)[:-1] + ', "traceEvents": [\n'
        yield from self._names()
        yield from self._complete_events()
        forward, nodes = self._excerpt.structure.backward_links
        yield from self._flows("fwdbwd", forward, nodes, nodes + 1)
        launcher, launched = self._excerpt.launches
        yield from self._flows("ac2g", launcher, launched, launcher + 1)
        yield from self._memory_events()
        yield (
            '{"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", '
            f'"ts": {self._time(self._excerpt.end_ns)}}}\n]}}\n'
        )

    def _track(self, thread: Thread) -> tuple[int, int]:
        """A device is a process, and each of its streams a thread."""
        if thread.device:
            return int(thread.device.partition(":")[2] or 0), thread.stream or 0
        return self._process.pid or 0, thread.tid or 0

    def _time(self, time_ns: int) -> str:
        return _microseconds(time_ns + self._shift_ns)

    def _names(self) -> Iterator[str]:
        named: dict[tuple[str, int, int], dict[str, str]] = {}
        for index in np.unique(self._spans.thread[self._excerpt.is_kept]).tolist():
            thread, (pid, tid) = self._events.threads[index], self._tracks[index]
            named["process_name", pid, 0] = {"name": self._process.name or "python"}
            named["process_labels", pid, 0] = {"labels": f"GPU {pid}" if thread.device else "CPU"}
            title = f"stream {tid}" if thread.device else thread.name or f"thread {tid}"
            named["thread_name", pid, tid] = {"name": title}
        start = float(self._time(self._excerpt.start_ns))
        for (name, pid, tid), args in named.items():
            event = {"ph": "M", "name": name, "ts": start, "pid": pid, "tid": tid, "args": args}
            yield json.dumps(event) + ",\n"

    def _complete_events(self) -> Iterator[str]:
        excerpt, spans, config = self._excerpt, self._spans, self._excerpt.request.config
        launcher, launched = excerpt.launches
        # An operator's id stands also on its runtime calls and on their device work.
        is_call = excerpt.structure.of_kind(Kind.RUNTIME)
        external = nesting.nearest(excerpt.is_kept & ~is_call & ~excerpt.on_device, spans.parent)
        external[launched] = external[launcher]
        correlation = np.where(is_call | excerpt.on_device, np.arange(len(spans)), NONE)
        correlation[launched] = correlation[launcher] = launcher
        has_stack = ~is_call & ~excerpt.on_device & (config.with_stack or config.with_modules)
        stacks = spans.stack * has_stack

        head = functools.lru_cache(1 << 15)(self._head)
        kept = np.flatnonzero(excerpt.is_kept)
        columns = (spans.label, spans.thread, stacks, spans.start_ns, excerpt.dur_ns)
        for batch in _batches(kept, *columns, external, correlation, excerpt.sequence_numbers):
            lines = []
            for label, thread, stack, start, dur, operator, call, sequence in batch:
                args = f'"External id": {operator + 1}'
                if call != NONE:
                    args += f', "correlation": {call + 1}'
                if sequence != NONE:
                    is_node = self._events.labels[label].is_autograd_node
                    args += f', "Sequence number": {sequence}, "Fwd thread id": {is_node:d}'
                before, after = head(label, thread, stack)
                times = f'"ts": {self._time(start)}, "dur": {_microseconds(dur)}'
                lines.append(f'{before}, {times}, "args": {{{args}{after}}}}},\n')
            yield "".join(lines)

    def _head(self, index: int, thread: int, stack: int) -> tuple[str, str]:
        """An event's first fields, and the arguments that it shares with others."""
        label, config = self._events.labels[index], self._excerpt.request.config
        args = {
            name: value
            for name, value in json.loads(label.args or "{}").items()
            if name not in ("inputs", "Fwd thread id")
        }
        if shapes := self._excerpt.shapes(label):
            args["Input Dims"] = shapes
            args["Input type"] = [_cpp_type(dtype) for dtype in json.loads(label.dtypes or "[]")]
        if self._events.threads[thread].device:
            args["device"], args["stream"] = self._tracks[thread]
        if config.with_stack and stack:
            args["Call stack"] = "".join(f"{entry};" for entry in self._excerpt.stack(stack))
        if config.with_modules and (module := self._excerpt.module(stack)):
            args["Module Hierarchy"] = module
        fields = json.dumps({"ph": "X", "cat": _category(label), "name": label.name})[:-1]
        return f"{fields}, {self._places[thread]}", f", {json.dumps(args)[1:-1]}" if args else ""

    def _flows(self, name: str, source: Column, target: Column, number: Column) -> Iterator[str]:
        is_kept, spans = self._excerpt.is_kept, self._spans
        whole = np.flatnonzero(is_kept[source] & is_kept[target])
        # A call that launches many kernels has one start for all their arrows.
        starts = whole[np.unique(number[whole], return_index=True)[1]]
        for phase, ends, chosen in (('"s"', source, starts), ('"f", "bp": "e"', target, whole)):
            for batch in _batches(chosen, number, spans.thread[ends], spans.start_ns[ends]):
                yield "".join(
                    f'{{"ph": {phase}, "id": {flow}, "cat": "{name}", "name": "{name}", '
                    f'{self._places[thread]}, "ts": {self._time(time)}}},\n'
                    for flow, thread, time in batch
                )

    def _memory_events(self) -> Iterator[str]:
        changes, excerpt = self._excerpt.changes, self._excerpt
        if not len(changes.bytes):
            return
        allocations, free_ns = self._events.allocations, self._events.outcomes.free_ns
        was_alive = allocations.alloc_ns < excerpt.start_ns
        was_alive &= (free_ns == NONE) | (free_ns >= excerpt.start_ns)
        total, devices = np.zeros_like(changes.bytes), []
        for index, device in enumerate(self._events.devices):
            before = allocations.bytes[was_alive & (allocations.device == index)].sum()
            is_there = changes.device == index
            total[is_there] = before + np.cumsum(changes.bytes[is_there])
            kind, _, number = device.partition(":")
            code = _DEVICE_NUMBERS.get(kind, _DEVICE_NUMBERS["privateuseone"])
            devices.append(f'"Device Type": {code}, "Device Id": {number or -1}')
        pid = self._process.pid or 0
        places = [*self._places, f'"pid": {pid}, "tid": {pid}']  # the last is for NONE
        threads = at(self._spans.thread, changes.span, NONE)
        for batch in _batches(np.arange(len(total)), threads, total, *changes[:4]):
            yield "".join(
                f'{{"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "{MEMORY_EVENT}", '
                f'{places[thread]}, "ts": {self._time(time)}, "args": {{{devices[device]}, '
                f'"Addr": {allocation + 1}, "Bytes": {size}, "Total Allocated": {allocated}}}}},\n'
                for thread, allocated, time, size, allocation, device in batch
            )


def _batches(rows: Column, *columns: Column) -> Iterator[Iterator[tuple[int, ...]]]:
    for first in range(0, len(rows), _BATCH):
        batch = rows[first : first + _BATCH]
        yield zip(*(column[batch].tolist() for column in columns), strict=True)


def _microseconds(ns: int) -> str:
    return f"{ns // 1000}.{ns % 1000:03d}"


def _category(label: Label) -> str:
    is_driver = label.name.startswith("cu") and label.name[2:3].isupper()
    return "cuda_driver" if label.kind == Kind.RUNTIME and is_driver else _CATEGORIES[label.kind]


def _cpp_type(dtype: Any) -> str:
    if isinstance(dtype, list):
        return "TensorList"
    return _CPP_TYPES.get(dtype, dtype or "")
