"""How busy each device was, with which kernels, and why it was idle."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline, host_activities, totals_by, work_of
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.steps import PARTS
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables

_ROWS = 5


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str
    calls: int
    total_ns: int
    mean_ns: int
    max_ns: int
    operator: str | None  # that launched the most of this time


@dataclass(frozen=True)
class DeviceTime:
    """With all streams together."""

    process: int
    device: str | None
    span_ns: int
    busy_ns: int
    idle_ns: int
    compute_ns: int
    comm_ns: int
    overlap_ns: int


@dataclass(frozen=True)
class HostActivity:
    name: str
    ns: int


@dataclass(frozen=True)
class DeviceUse(DeviceTime):
    """For the average of `steps` steps, or else for the whole run. The reasons add up to idle."""

    unlaunched_ns: int  # the host had not yet launched the next work
    queued_ns: int  # the next work was launched, and had not begun
    unexplained_ns: int  # the trace lacks the next work's launch
    host: list[HostActivity]  # what the launching thread was in for `unlaunched_ns`, most first
    kernels: list[KernelTime]  # the longest few
    steps: int | None


def device_time_table(tables: Tables) -> str:
    """From each device's first work to the end of its last."""
    times = ("span", "busy", "idle", "compute", "comm", "overlap")
    schema = "process int, device varchar, " + ", ".join(f"{name}_ns bigint" for name in times)
    spans, work = tables.events.spans, tables.structure.launches.work
    rows = []
    for process, device, chosen in _devices(tables):
        mine = work[chosen]
        whole = Intervals(
            spans.start_ns[mine].min(keepdims=True), spans.end_ns(mine).max(keepdims=True)
        )
        rows.append(tuple(vars(_device_time(tables, process, device, mine, whole)).values()))
    return "from " + tables.from_rows(schema, rows)


def time_by_kernel(tables: Tables) -> list[KernelTime]:
    """Kernels, copies and fills by name, with the most time on the device first."""
    return _by_name(tables, np.arange(len(tables.structure.launches.work)))


def device_use(tables: Tables, scope: Scope) -> list[DeviceUse]:
    """For each device that the scope's process gave work, busiest first."""
    found = [
        _use(tables, scope, device, DeviceTimeline(tables, scope, chosen))
        for process, device, chosen in _devices(tables)
        if process == scope.process
    ]
    return sorted(found, key=lambda use: (not use.steps, -use.busy_ns))


def device_parts(tables: Tables, scope: Scope) -> dict[str, int] | None:
    """The average step's device time, by the part of the step that launched it."""
    rows = tables.structure.launches.work[work_of(tables, scope.process)]
    if scope.loop:
        rows = rows[at(~scope.loop.is_warm_up, tables.steps.of_spans[rows])]
    if not len(rows):
        return None
    spans = tables.events.spans
    is_comm = tables.events.labels.have(Trait.COLLECTIVE_KERNEL)
    of_phase = np.array([PARTS.index(one.name.lower() if one else "other") for one in Phase])
    part = np.where(
        is_comm[spans.label[rows]], PARTS.index("comm"), of_phase[tables.steps.phase[rows]]
    )
    totals = totals_by(part, spans.dur_ns[rows])
    return {name: totals[index] // scope.count for index, name in enumerate(PARTS)}


def _use(tables: Tables, scope: Scope, device: str | None, timeline: DeviceTimeline) -> DeviceUse:
    count, gaps = timeline.count, timeline.gaps
    time = _device_time(tables, scope.process, device, timeline.rows, timeline.windows, count)
    known = gaps.take(gaps.thread != NONE)
    unlaunched_ns = int((known.launched - known.start).sum()) // count
    queued_ns = known.ns // count - unlaunched_ns
    activities = host_activities(tables, scope, timeline.starved).most_common(_ROWS)
    return DeviceUse(
        **vars(time),
        unlaunched_ns=unlaunched_ns,
        queued_ns=queued_ns,
        unexplained_ns=time.idle_ns - unlaunched_ns - queued_ns,
        host=[HostActivity(name, ns // count) for name, ns in activities],
        kernels=[
            replace(row, calls=-(-row.calls // count), total_ns=row.total_ns // count)
            for row in _by_name(tables, timeline.chosen[timeline.is_counted])[:_ROWS]
        ],
        steps=count if timeline.steps else None,
    )


def _devices(tables: Tables) -> Iterator[tuple[int, str | None, Column]]:
    """Each process's devices, with their work as indices into `Launches.work`."""
    events, rows = tables.events, tables.structure.launches.work
    if not len(rows):
        return
    keys = sorted({(one.process, one.device or "") for one in events.threads})
    numbers = {key: number for number, key in enumerate(keys)}
    of_thread = np.array([numbers[one.process, one.device or ""] for one in events.threads])
    device = of_thread[events.spans.thread[rows]]
    order = np.argsort(device, kind="stable")
    for number, part in nesting.runs(device[order]):
        yield keys[number][0], keys[number][1] or None, order[part]


def _device_time(
    tables: Tables,
    process: int,
    device: str | None,
    rows: Column,
    windows: Intervals,
    count: int = 1,
) -> DeviceTime:
    """Over the windows, divided by `count`."""
    spans, labels = tables.events.spans, tables.events.labels
    start, end = spans.start_ns[rows], spans.end_ns(rows)
    used, label = np.unique(spans.label[rows], return_inverse=True)
    is_kernel = labels.are(Kind.KERNEL)[used][label]
    is_comm = labels.have(Trait.COLLECTIVE_KERNEL)[used][label]

    def covered(chosen: Column | slice) -> int:
        return int(Intervals.merged(start[chosen], end[chosen]).within(windows).sum())

    compute, comm = covered(is_kernel & ~is_comm), covered(is_comm)
    kernels = (ns // count for ns in (compute, comm, compute + comm - covered(is_kernel)))
    span, idle = windows.ns // count, (windows.ns - covered(slice(None))) // count
    return DeviceTime(process, device, span, span - idle, idle, *kernels)


def _by_name(tables: Tables, chosen: Column) -> list[KernelTime]:
    if not len(chosen):
        return []
    spans, labels, launches = tables.events.spans, tables.events.labels, tables.structure.launches
    rows, launcher = launches.work[chosen], launches.launcher[chosen]
    pairs, pair = np.unique(
        spans.label[rows].astype(np.int64) << 32 | at(spans.label, launcher), return_inverse=True
    )
    total, longest = np.zeros((2, len(pairs)), np.int64)
    np.add.at(total, pair, spans.dur_ns[rows])
    np.maximum.at(longest, pair, spans.dur_ns[rows])
    parts: dict[tuple[str, str], list[tuple[int, int, int, int]]] = {}
    for key, calls, ns, most in zip(
        *(column.tolist() for column in (pairs, np.bincount(pair), total, longest)), strict=True
    ):
        parts.setdefault(labels[key >> 32][:2], []).append((calls, ns, most, key & 0xFFFFFFFF))
    found = []
    for (kind, name), mine in parts.items():
        counts, times, maxima, launchers = zip(*mine, strict=True)
        operators: Counter[str] = Counter()
        for label, ns in zip(launchers, times, strict=True):
            if labels[label].kind == Kind.OPERATOR:
                operators[labels[label].name] += ns
        calls, ns = sum(counts), sum(times)
        operator = max(operators, key=operators.__getitem__, default=None)
        found.append(KernelTime(name, kind, calls, ns, round(ns / calls), max(maxima), operator))
    return sorted(found, key=lambda row: (-row.total_ns, row.name))
