"""The fields that torch's dialect of Chrome JSON gives an excerpt. Downstream tools read it."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from tapeline.compat._excerpt import Excerpt
from tapeline.events import NONE, Column, Label, Thread, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.readers.chrome.vocabulary import DEVICE_TYPES, DTYPES, MEMORY_EVENT
from tapeline.writers.chrome import text
from tapeline.writers.timeline import zipped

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


class TorchDialect:
    """Gives an excerpt's events the categories, ids and arguments that torch would."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self._events, self._spans = excerpt, excerpt.events, excerpt.spans
        self._process = self._events.processes[0]
        self._quarter, self._shift_ns = divmod(self._process.epoch_ns or 0, _QUARTER_NS)
        self._tracks = [self._track(thread) for thread in self._events.threads]
        self._places = [text.place(*track) for track in self._tracks]

    def chunks(self, metadata: Mapping[str, object]) -> Iterator[bytes]:
        header = {
            "schemaVersion": 1,
            "deviceProperties": [],
            "host_name": self._process.host,
            "displayTimeUnit": "ms",
            **metadata,
            "baseTimeNanoseconds": self._quarter * _QUARTER_NS,
        }
        # With spaces: HolisticTraceAnalysis finds a file's rank by searching for `"rank": `.
        chunks = text.document(json.dumps(header).encode(), self._all_events())
        # The writer leaves DEL raw for Perfetto's sake. These files go to other tools.
        return (chunk.replace(b"\x7f", rb"\u007f") for chunk in chunks)

    def _all_events(self) -> Iterator[bytes]:
        yield from self._names()
        yield from self._complete_events()
        forward, nodes = self._excerpt.structure.backward_links
        yield from self._flows("fwdbwd", forward, nodes, nodes + 1)
        launcher, launched = self._excerpt.launches
        yield from self._flows("ac2g", launcher, launched, launcher + 1)
        yield from self._memory_events()
        end = self._time(self._excerpt.end_ns)
        yield text.event(ph="i", s="g", name="Record Window End", pid="", tid="", ts=end)

    def _track(self, thread: Thread) -> tuple[int, int]:
        """A device is a process, and each of its streams a thread."""
        if thread.device:
            return int(thread.device.partition(":")[2] or 0), thread.stream or 0
        return self._process.pid or 0, thread.tid or 0

    def _time(self, time_ns: int) -> orjson.Fragment:
        return text.timestamp(time_ns + self._shift_ns)

    def _names(self) -> Iterator[bytes]:
        named: dict[tuple[str, int, int], dict[str, str]] = {}
        for index in np.unique(self._spans.thread[self._excerpt.is_kept]).tolist():
            thread, (pid, tid) = self._events.threads[index], self._tracks[index]
            named["process_name", pid, 0] = {"name": self._process.name or "python"}
            named["process_labels", pid, 0] = {"labels": f"GPU {pid}" if thread.device else "CPU"}
            title = f"stream {tid}" if thread.device else thread.name or f"thread {tid}"
            named["thread_name", pid, tid] = {"name": title}
        start = self._time(self._excerpt.start_ns)
        for (name, pid, tid), args in named.items():
            yield text.event(ph="M", name=name, ts=start, pid=pid, tid=tid, args=args)

    def _complete_events(self) -> Iterator[bytes]:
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
        columns = (spans.label, spans.thread, stacks, external, correlation)
        for rows in _batches(np.flatnonzero(excerpt.is_kept)):
            heads, middles = [], []
            values = zipped(*(column[rows] for column in (*columns, excerpt.sequence_numbers)))
            for label, thread, stack, operator, call, sequence in values:
                args = b"%d" % (operator + 1)
                if call != NONE:
                    args += b',"correlation":%d' % (call + 1)
                if sequence != NONE:
                    is_node = self._events.labels[label].is_autograd_node
                    args += b',"Sequence number":%d,"Fwd thread id":%d' % (sequence, is_node)
                heads.append(head(label, thread, stack))
                middles.append(text.middle(args, self._places[thread]))
            start_ns = spans.start_ns[rows] + self._shift_ns
            yield from text.complete_events(heads, middles, start_ns, excerpt.dur_ns[rows])

    def _head(self, index: int, thread: int, stack: int) -> bytes:
        """With the arguments that it shares with others."""
        label, config = self._events.labels[index], self._excerpt.request.config
        args = {
            name: value
            for name, value in json.loads(label.args or "{}").items()
            if name not in ("inputs", "Fwd thread id", "External id")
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
        # By the standard library, since a user's number can be too large for orjson.
        args = {name: orjson.Fragment(json.dumps(value)) for name, value in args.items()}
        return text.head("X", label.name, _category(label), args | {"External id": text.LEFT_OPEN})

    def _flows(self, name: str, source: Column, target: Column, number: Column) -> Iterator[bytes]:
        is_kept, spans = self._excerpt.is_kept, self._spans
        whole = np.flatnonzero(is_kept[source] & is_kept[target])
        # A call that launches many kernels has one start for all their arrows.
        starts = whole[np.unique(number[whole], return_index=True)[1]]
        for ends, chosen in ((source, starts), (target, whole)):
            for rows in _batches(chosen):
                yield b"".join(
                    text.flow_ends(
                        [text.flow_title(name, name)] * len(rows),
                        number[rows].tolist(),
                        [self._places[thread] for thread in spans.thread[ends[rows]].tolist()],
                        spans.start_ns[ends[rows]] + self._shift_ns,
                        is_start=chosen is starts,
                    )
                )

    def _memory_events(self) -> Iterator[bytes]:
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
            devices.append({"Device Type": code, "Device Id": int(number or -1)})
        pid = self._process.pid or 0
        tracks = [*self._tracks, (pid, pid)]  # the last is for NONE
        columns = (at(self._spans.thread, changes.span, NONE), total, *changes[:4])
        for rows in _batches(np.arange(len(total))):
            values = zipped(*(column[rows] for column in columns))
            yield b"".join(
                text.event(
                    ph="i",
                    cat="cpu_instant_event",
                    s="t",
                    name=MEMORY_EVENT,
                    pid=tracks[thread][0],
                    tid=tracks[thread][1],
                    ts=self._time(time),
                    args=devices[device]
                    | {"Addr": allocation + 1, "Bytes": size, "Total Allocated": allocated},
                )
                for thread, allocated, time, size, allocation, device in values
            )


def _batches(rows: Column) -> Iterator[Column]:
    return (rows[first : first + _BATCH] for first in range(0, len(rows), _BATCH))


def _category(label: Label) -> str:
    is_driver = label.name.startswith("cu") and label.name[2:3].isupper()
    return "cuda_driver" if label.kind == Kind.RUNTIME and is_driver else _CATEGORIES[label.kind]


def _cpp_type(dtype: Any) -> str:
    if isinstance(dtype, list):
        return "TensorList"
    return _CPP_TYPES.get(dtype, dtype or "")
