"""What was alive when a process used the most memory, and at its end."""

import contextlib
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.time.lines import source_line
from tapeline.errors import ArgumentError
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.model.private_tables import allocation_sites
from tapeline.model.tables import Tables
from tapeline.schema.layout import Role

_CURVE_POINTS = 60
_MOST_FAILURES = 10
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class RoleBytes:
    role: str
    bytes: int


@dataclass(frozen=True)
class LineBytes:
    file: str | None
    line: int | None
    source: str | None
    bytes: int


@dataclass(frozen=True)
class ModuleBytes:
    model: str | None
    module: str | None
    bytes: int


@dataclass(frozen=True)
class Alive:
    """Each of the three groupings adds up to `bytes`."""

    device: str
    time_ns: int
    step: int | None
    bytes: int
    resident_bytes: int | None
    by_role: list[RoleBytes]
    by_line: list[LineBytes]
    by_module: list[ModuleBytes]
    reserved_bytes: int | None = None  # what a device's allocator held, in use or not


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


class Heap:
    """One process's allocations on one device."""

    def __init__(self, tables: Tables, process: int, rows: slice) -> None:
        self.process, self.first_row = process, rows.start
        self.device = tables.events.devices[tables.events.allocations.device[rows.start]]
        self.made = tables.events.allocations.alloc_ns[rows]
        self.bytes = tables.events.allocations.bytes[rows]
        self.freed = tables.events.outcomes.free_ns[rows]
        totals = self.totals()
        self.peak_index = int(totals.argmax())
        self.peak_bytes = int(totals[self.peak_index])
        # What was there from the start all counts as made in one moment.
        self.peak_ns = int(self.made[self.peak_index])

    def totals(self, without: Column | None = None) -> Column:
        """The bytes alive just after each allocation."""
        changes = np.append(self.bytes, 0)
        if without is not None:
            changes[:-1][without] = 0
        for first in range(0, len(self.made), 1 << 18):
            block = slice(first, first + (1 << 18))
            is_freed = self.freed[block] != NONE
            if without is not None:
                is_freed &= ~without[block]
            next_made = np.searchsorted(self.made, self.freed[block][is_freed])
            np.subtract.at(changes, next_made, self.bytes[block][is_freed])
        return np.cumsum(changes, out=changes)[:-1]

    def bytes_at(self, time_ns: int) -> int:
        is_alive = (self.made <= time_ns) & ((self.freed == NONE) | (self.freed > time_ns))
        return int(self.bytes[is_alive].sum())

    def alive_at_peak(self) -> Column:
        """Indices within this heap."""
        freed = self.freed[: self.peak_index + 1]
        return np.flatnonzero((freed == NONE) | (freed > self.peak_ns))


def heaps(tables: Tables) -> list[Heap]:
    """Highest peak first."""
    allocations = tables.events.allocations
    found = (
        Heap(tables, process, slice(rows.start + part.start, rows.start + part.stop))
        for process, rows in nesting.runs(allocations.process)
        for _, part in nesting.runs(allocations.device[rows])
    )
    return sorted(found, key=lambda heap: -heap.peak_bytes)


def memory_of(tables: Tables, process: int | None = None, device: str | None = None) -> Memory:
    """Where the choice is open: a device that ran out of memory, else a GPU, else the CPU; and of
    those, the one with the highest peak.
    """
    candidates = heaps(tables)
    if not candidates:
        raise ArgumentError(
            "The trace has no tensor allocations. Record a program that uses torch, "
            "without --no-memory; in torch.profiler, set profile_memory=True."
        )
    of_process = [heap for heap in candidates if process in (None, heap.process)]
    if not of_process:
        numbers = ", ".join(map(str, sorted({heap.process for heap in candidates})))
        raise ArgumentError(f"Process {process} has no allocations. Choose from {numbers}.")
    wanted = (device or "").lower()
    chosen = [heap for heap in of_process if wanted in ("", heap.device, heap.device.split(":")[0])]
    if not chosen:
        names = ", ".join(sorted({heap.device for heap in of_process}))
        raise ArgumentError(f"Nothing was allocated on {device!r}. Choose from {names}.")
    failed = {(one.process, one.device) for one in _failures(tables)}
    heap = min(
        chosen, key=lambda one: ((one.process, one.device) not in failed, one.device == "cpu")
    )
    info = tables.events.processes[heap.process]
    siblings = {one.device: one for one in candidates if one.process == heap.process}
    return Memory(
        heap.process,
        info.name,
        info.complete,
        peak_of(tables, heap),
        _alive(tables, heap, info.end_ns, np.flatnonzero(heap.freed == NONE)),
        _curve(tables, heap),
        [DevicePeak(one.device, one.peak_bytes) for one in siblings.values()],
        [
            _failed_request(tables, one, siblings.get(one.device))
            for one in _failures(tables)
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


def _failures(tables: Tables) -> list[_Failure]:
    events, found = tables.events, []
    for index, label in enumerate(events.labels):
        if label[:2] != ("mark", OUT_OF_MEMORY):
            continue
        # A program may make a mark of its own with this name.
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            args, points = json.loads(label.args or ""), events.points
            request = str(args["device"]), int(args["bytes"]), int(args["free_bytes"])
            for row in np.flatnonzero(points.label == index):
                thread = int(points.thread[row])
                owner = events.threads[thread].process
                found.append(_Failure(int(points.time_ns[row]), owner, thread, *request))
    return sorted(found)


def _failed_request(tables: Tables, failure: _Failure, heap: Heap | None) -> FailedRequest:
    events, time_ns, spans = tables.events, failure.time_ns, tables.events.spans
    around = (spans.thread == failure.thread) & (spans.start_ns <= time_ns)
    around &= spans.start_ns + spans.dur_ns >= time_ns
    innermost = np.flatnonzero(around & tables.structure.is_operator)[-1:]
    own = [tables.structure.sites[site].own for site in tables.structure.charged_stack[innermost]]
    frame = events.frames[own[0]] if own and own[0] else None
    reserved = _reserved(tables, failure.process, failure.device)
    return FailedRequest(
        failure.device,
        time_ns,
        _step_at(tables, failure.process, time_ns),
        failure.bytes,
        failure.free_bytes,
        heap.bytes_at(time_ns) if heap else 0,
        _highest(*reserved, np.array([time_ns, time_ns]))[0],
        frame.file if frame else None,
        frame.line if frame else None,
        source_line(tables, frame.file, frame.line) if frame else None,
    )


def _step_at(tables: Tables, process: int, time_ns: int) -> int | None:
    loop = tables.steps.loops.get(process)
    if not loop or (step := loop.steps.index_of(np.array([time_ns]))[0]) == NONE:
        return None
    return int(loop.numbers[step])


def peak_of(tables: Tables, heap: Heap) -> Alive:
    time_ns = max(heap.peak_ns, tables.events.processes[heap.process].start_ns)
    return _alive(tables, heap, time_ns, heap.alive_at_peak())


def bytes_by(keys: Column, sizes: Column) -> dict[int, int]:
    distinct, inverse = np.unique(keys, return_inverse=True)
    sums = np.zeros(len(distinct), np.int64)
    np.add.at(sums, inverse, sizes)
    return dict(zip(distinct.tolist(), sums.tolist(), strict=True))


def _alive(tables: Tables, heap: Heap, time_ns: int, indices: Column) -> Alive:
    events, sites = tables.events, tables.structure.sites
    rows, sizes = indices + heap.first_row, heap.bytes[indices]
    site = allocation_sites(tables, rows)
    lines: Counter[tuple[str, int] | None] = Counter()
    for index, size in bytes_by(site, sizes).items():
        frame = events.frames[sites[index].own]
        lines[(frame.file, frame.line) if sites[index].own else None] += size
    holder = events.outcomes.module[rows]
    module = np.where(holder, holder, tables.structure.by_site(lambda s: s.module, site, "i4"))
    modules: Counter[tuple[str, str] | tuple[None, None]] = Counter()
    for index, size in bytes_by(module, sizes).items():
        modules[events.modules[index][:2] if index else (None, None)] += size
    roles = Counter(bytes_by(tables.roles[rows], sizes))

    # Pages become resident as they are written, so look until something of this is freed.
    frees = heap.freed[indices]
    large = frees[(frees != NONE) & (sizes * 10 >= sizes.max(initial=0))]
    until = large.min(initial=events.processes[heap.process].end_ns)
    return Alive(
        heap.device,
        time_ns,
        _step_at(tables, heap.process, time_ns),
        int(sizes.sum()),
        _highest(*_resident(tables, heap), np.array([time_ns, until + 1]))[0],
        [RoleBytes(Role(role).name.lower(), size) for role, size in roles.most_common()],
        [
            LineBytes(*place, source_line(tables, *place), size)
            if place
            else LineBytes(None, None, None, size)
            for place, size in lines.most_common()
        ],
        [ModuleBytes(model, path, size) for (model, path), size in modules.most_common()],
        _highest(*_reserved(tables, heap.process, heap.device), np.array([time_ns, time_ns]))[0],
    )


def _resident(tables: Tables, heap: Heap) -> tuple[Column, Column]:
    """The host's memory says nothing about a device's."""
    points = tables.structure.points_of(Kind.RESIDENT, heap.process)
    kept = slice(None if heap.device == "cpu" else 0)
    return points.time_ns[kept], points.value[kept]


def _reserved(tables: Tables, process: int, device: str) -> tuple[Column, Column]:
    points = tables.structure.points_of(Kind.COUNTER, process)
    is_wanted = np.array([one.name == f"{device} reserved bytes" for one in tables.events.labels])
    return points.time_ns[is_wanted[points.label]], points.value[is_wanted[points.label]]


def _highest(times: Column, values: Column, edges: Column) -> list[int | None]:
    """Between each edge and the next, for a value that holds until its next change."""
    firsts = np.searchsorted(times, edges, "right")
    parts = (values[max(a - 1, 0) : b] for a, b in itertools.pairwise(firsts))
    return [int(np.nan_to_num(part.max()).clip(0, 2**62)) if len(part) else None for part in parts]


def _curve(tables: Tables, heap: Heap) -> list[CurvePoint]:
    process = tables.events.processes[heap.process]
    edges = np.linspace(process.start_ns, process.end_ns + 1, _CURVE_POINTS + 1).astype(np.int64)
    totals, firsts = heap.totals(), np.searchsorted(heap.made, edges)
    # At each edge, count exactly: the total after the last allocation ignores later frees.
    at_edges = np.zeros(len(edges) + 1, np.int64)
    is_freed = heap.freed != NONE
    np.add.at(at_edges, np.searchsorted(edges, heap.made, "right"), heap.bytes)
    np.subtract.at(
        at_edges, np.searchsorted(edges, heap.freed[is_freed], "right"), heap.bytes[is_freed]
    )
    at_edges = np.cumsum(at_edges)
    resident = _highest(*_resident(tables, heap), edges)
    reserved = _highest(*_reserved(tables, heap.process, heap.device), edges)
    return [
        CurvePoint(
            int(edges[i]),
            int(totals[firsts[i] : firsts[i + 1]].max(initial=at_edges[i])),
            resident[i],
            reserved[i],
        )
        for i in range(_CURVE_POINTS)
    ]
