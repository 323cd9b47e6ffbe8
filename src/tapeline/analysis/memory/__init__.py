"""What was alive when a process used the most memory, and at its end."""

import contextlib
import json
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.memory.alive import (
    Alive,
    alive_at,
    alive_at_peak,
    highest,
    reserved,
    resident,
)
from tapeline.analysis.memory.heaps import Heap
from tapeline.analysis.time.lines import source_line
from tapeline.errors import ArgumentError
from tapeline.events import NONE
from tapeline.events.kinds import Kind
from tapeline.model.choosing import choices
from tapeline.model.whole import Whole

_CURVE_POINTS = 60
_MOST_FAILURES = 10
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class CurvePoint:
    """The highest values from this time to the next point's."""

    time_ns: int
    bytes: int
    resident_bytes: int | None
    reserved_bytes: int | None


@dataclass(frozen=True)
class FailedRequest:
    """An allocation for which a device had no room."""

    device: str
    time_ns: int
    step: int | None
    bytes: int
    free_bytes: int  # on the device, outside the allocator
    allocated_bytes: int
    reserved_bytes: int | None
    file: str | None
    line: int | None
    source: str | None


@dataclass(frozen=True)
class DevicePeak:
    device: str
    bytes: int


@dataclass(frozen=True)
class Memory:
    process: int
    process_name: str | None
    complete: bool | None
    peak: Alive
    end: Alive
    curve: list[CurvePoint]
    devices: list[DevicePeak]  # all that the process allocated on
    out_of_memory: list[FailedRequest]


def memory_of(
    whole: Whole, candidates: list[Heap], process: int | None = None, device: str | None = None
) -> Memory:
    """Where the choice is open: a device that ran out of memory, else a GPU, else the CPU; and of
    those, the one with the highest peak.
    """
    if not candidates and len(whole.events.allocations):
        raise ArgumentError("No tensor was alive in those steps. Choose later ones.")
    if not candidates:
        raise ArgumentError(
            "The trace has no tensor allocations. Record a program that uses torch to a tape, "
            "without --no-memory; in torch.profiler, set profile_memory=True."
        )
    of_process = [heap for heap in candidates if process in (None, heap.process)]
    if not of_process:
        numbers = choices(list({one.process: one.skeleton.process for one in candidates}.values()))
        raise ArgumentError(f"Process {process} has no allocations. Choose from {numbers}.")
    wanted = (device or "").lower()
    chosen = [heap for heap in of_process if wanted in ("", heap.device, heap.device.split(":")[0])]
    if not chosen:
        names = ", ".join(sorted({heap.device for heap in of_process}))
        raise ArgumentError(f"Nothing was allocated on {device!r}. Choose from {names}.")
    failed = {(one.process, one.device) for one in _failures(whole)}
    heap = min(
        chosen, key=lambda one: ((one.process, one.device) not in failed, one.device == "cpu")
    )
    info = heap.skeleton.process
    start_ns, end_ns = int(heap.times.start[0]), int(heap.times.end[-1]) - 1
    start_ns, last_ns = max(start_ns, info.start_ns), min(end_ns, info.end_ns)
    siblings = {one.device: one for one in candidates if one.process == heap.process}
    return Memory(
        heap.process,
        info.name,
        info.complete,
        alive_at_peak(heap.skeleton, heap.peak),
        alive_at(heap.skeleton, heap.device, last_ns, heap.alive_at(end_ns)),
        _curve(heap, start_ns, last_ns),
        [DevicePeak(one.device, one.peak_bytes) for one in siblings.values()],
        [
            _failed_request(whole, one, siblings.get(one.device))
            for one in _failures(whole)
            if one.process == heap.process
        ][-_MOST_FAILURES:],
    )


class _Failure(NamedTuple):
    time_ns: int
    process: int
    thread: int
    device: str
    bytes: int
    free_bytes: int


def _failures(whole: Whole) -> list[_Failure]:
    events, found = whole.events, []
    for index, label in enumerate(events.labels):
        if (label.kind, label.name) != (Kind.MARK, OUT_OF_MEMORY):
            continue
        # A program may make a mark of its own with this name.
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            args, points = json.loads(label.args or ""), events.points
            request = str(args["device"]), int(args["bytes"]), int(args["free_bytes"])
            for row in np.flatnonzero(points.label == index):
                thread = int(points.thread[row])
                owner = events.threads[thread].process
                found.append(_Failure(int(points.time_ns[row]), owner, thread, *request))

    def is_selected(one: _Failure) -> bool:
        return bool(whole.run.skeleton(one.process).times.index_of(np.array([one.time_ns])) != NONE)

    return sorted(filter(is_selected, found))


def _failed_request(whole: Whole, failure: _Failure, heap: Heap | None) -> FailedRequest:
    events, time_ns, spans = whole.events, failure.time_ns, whole.events.spans
    around = (spans.thread == failure.thread) & (spans.start_ns <= time_ns)
    around &= spans.start_ns + spans.dur_ns >= time_ns
    innermost = np.flatnonzero(around & whole.structure.is_operator)[-1:]
    sites = whole.structure.charged_stack[innermost]
    frame = whole.glossary.place(sites[0]).line if len(sites) else None
    skeleton = whole.run.skeleton(failure.process)
    return FailedRequest(
        failure.device,
        time_ns,
        skeleton.step_at(time_ns),
        failure.bytes,
        failure.free_bytes,
        int(heap.bytes_at(np.array([time_ns]))[0]) if heap else 0,
        highest(*reserved(skeleton, failure.device), np.array([time_ns, time_ns]))[0],
        frame.file if frame else None,
        frame.line if frame else None,
        source_line(events.sources, frame.file, frame.line) if frame else None,
    )


def _curve(heap: Heap, start_ns: int, end_ns: int) -> list[CurvePoint]:
    edges = np.linspace(start_ns, end_ns + 1, _CURVE_POINTS + 1).astype(np.int64)
    totals, firsts = heap.totals(), np.searchsorted(heap.made, edges)
    at_edges = heap.bytes_at(np.append(edges[0], edges[1:] - 1))
    residents = highest(*resident(heap.skeleton, heap.device), edges)
    reserves = highest(*reserved(heap.skeleton, heap.device), edges)
    return [
        CurvePoint(
            int(edges[i]),
            int(totals[firsts[i] : firsts[i + 1]].max(initial=at_edges[i])),
            residents[i],
            reserves[i],
        )
        for i in range(_CURVE_POINTS)
    ]
