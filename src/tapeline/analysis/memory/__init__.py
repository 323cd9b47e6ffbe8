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
from tapeline.analysis.memory.heaps import heap_in, peaks_of
from tapeline.analysis.time.lines import source_line
from tapeline.errors import ArgumentError
from tapeline.events import NONE, Column
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.model.blocks import Blocks
from tapeline.model.choosing import choices
from tapeline.model.run import Reduction, Run
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window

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


def memory_of(whole: Run, run: Run, process: int | None, device: str | None) -> Memory:
    """Where the choice is open: a device that ran out of memory, else a GPU, else the CPU; and of
    those, the one with the highest peak. `run` is the part of `whole` that is asked about.
    """
    mine = run if process is None else run.only(Selection(processes=[process]))
    # Only a refusal needs the other processes.
    candidates = peaks_of(mine) or peaks_of(run)
    if not candidates and peaks_of(whole):
        raise ArgumentError("No tensor was alive in those steps. Choose later ones.")
    if not candidates:
        raise ArgumentError(
            "The trace has no tensor allocations. Record a program that uses torch to a tape, "
            "without --no-memory; in torch.profiler, set profile_memory=True."
        )
    if process not in (None, candidates[0].process):
        having = [run.events.processes[one] for one in {peak.process for peak in candidates}]
        raise ArgumentError(f"Process {process} has no allocations. Choose from {choices(having)}.")
    wanted = (device or "").lower()
    chosen = [peak for peak in candidates if wanted in ("", peak.device, peak.device.split(":")[0])]
    if not chosen:
        names = ", ".join(sorted({peak.device for peak in candidates}))
        raise ArgumentError(f"Nothing was allocated on {device!r}. Choose from {names}.")
    failures = _failures(run)
    failed = {(one.process, one.device) for one in failures}
    peak = min(
        chosen, key=lambda one: ((one.process, one.device) not in failed, one.device == "cpu")
    )
    skeleton = run.skeleton(peak.process)
    info, times = skeleton.process, skeleton.times
    start_ns, end_ns = max(int(times.start[0]), info.start_ns), int(times.end[-1]) - 1
    last_ns = min(end_ns, info.end_ns)
    edges = np.linspace(start_ns, last_ns + 1, _CURVE_POINTS + 1).astype(np.int64)
    failures = [one for one in failures if one.process == peak.process][-_MOST_FAILURES:]
    # The curve goes on through the time between the chosen steps.
    through = whole if len(times.start) > 1 else run
    curve = _Curve(peak.device, tuple(edges.tolist()))
    end, causes = _AliveAt(peak.device, end_ns), [_Cause(one) for one in failures]
    run.gather(peak.process, end, *causes, *[curve] * (through is run))
    return Memory(
        peak.process,
        info.name,
        info.complete,
        alive_at_peak(skeleton, peak),
        alive_at(skeleton, peak.device, last_ns, run.result(end, peak.process)),
        through.result(curve, peak.process),
        [DevicePeak(one.device, one.bytes) for one in candidates if one.process == peak.process],
        [run.result(cause, peak.process) for cause in causes],
    )


class _Failure(NamedTuple):
    time_ns: int
    process: int
    thread: int
    device: str
    bytes: int
    free_bytes: int


def _failures(run: Run) -> list[_Failure]:
    events, found = run.events, []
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
        return bool(run.skeleton(one.process).times.index_of(np.array([one.time_ns])) != NONE)

    return sorted(filter(is_selected, found))


@dataclass(frozen=True)
class _AliveAt(Reduction[list[Blocks], Blocks]):
    device: str
    time_ns: int
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> list[Blocks]:
        is_here = window.start_ns <= self.time_ns < window.end_ns
        heap = heap_in(window, self.device) if is_here else None
        return [heap.alive_at(self.time_ns)] if heap else []

    def finish(self, partial: list[Blocks], skeleton: Skeleton) -> Blocks:
        return Blocks.joined(partial)


@dataclass(frozen=True)
class _Cause(Reduction[list[tuple[int, int]], FailedRequest]):
    """The site of the operator that a request failed in, and the bytes that were alive."""

    failure: _Failure
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> list[tuple[int, int]]:
        time_ns, spans = self.failure.time_ns, window.spans
        if not window.start_ns <= time_ns < window.end_ns:
            return []
        around = (spans.thread == self.failure.thread) & (spans.start_ns <= time_ns)
        around &= spans.start_ns + spans.dur_ns >= time_ns
        sites = window.site[around & window.structure.is_operator]
        heap = heap_in(window, self.failure.device)
        alive = int(heap.bytes_at(np.array([time_ns]))[0]) if heap else 0
        return [(int(sites[-1]) if len(sites) else 0, alive)]

    def finish(self, partial: list[tuple[int, int]], skeleton: Skeleton) -> FailedRequest:
        ((site, alive),), failure = partial, self.failure
        frame, time_ns = skeleton.glossary.place(site).line, failure.time_ns
        return FailedRequest(
            failure.device,
            time_ns,
            skeleton.step_at(time_ns),
            failure.bytes,
            failure.free_bytes,
            alive,
            highest(*reserved(skeleton, failure.device), np.array([time_ns, time_ns]))[0],
            frame.file if frame else None,
            frame.line if frame else None,
            source_line(skeleton.events.sources, frame.file, frame.line) if frame else None,
        )


@dataclass(frozen=True)
class _Curve(Reduction[Column, list[CurvePoint]]):
    device: str
    edges: tuple[int, ...]
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> Column:
        most, edges = np.zeros(_CURVE_POINTS, np.int64), np.array(self.edges)
        if heap := heap_in(window, self.device):
            before = np.append(edges[0], edges[1:-1] - 1)
            most = heap.bytes_at(before) * ((before >= window.start_ns) & (before < window.end_ns))
            points, _, totals = heap.highest(Intervals(edges[:-1], edges[1:]))
            np.maximum.at(most, points, totals)
        return most

    def merge(self, earlier: Column, later: Column) -> Column:
        return np.maximum(earlier, later)

    def finish(self, partial: Column, skeleton: Skeleton) -> list[CurvePoint]:
        edges = np.array(self.edges)
        residents = highest(*resident(skeleton, self.device), edges)
        reserves = highest(*reserved(skeleton, self.device), edges)
        return list(map(CurvePoint, self.edges, partial.tolist(), residents, reserves))
