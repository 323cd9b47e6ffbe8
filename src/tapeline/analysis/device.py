"""How busy each device was, with which kernels, and why it was idle."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.trace import nesting
from tapeline.trace.events import DEVICE_WORK, FLOW_KINDS, NONE, Column
from tapeline.trace.nesting import Intervals, at
from tapeline.trace.tables import Tables

_COLLECTIVE = re.compile("[nr]ccl", re.IGNORECASE)
_OUTSIDE_SPANS = "code outside operators"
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
    """From the first work's start to the last one's end, with all streams together."""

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
    """The three reasons add up to `idle_ns`."""

    unlaunched_ns: int  # the host had not yet launched the next work
    queued_ns: int  # the next work was launched, and had not begun
    unexplained_ns: int  # the trace lacks the next work's launch
    host: list[HostActivity]  # what the launching thread was in for `unlaunched_ns`, most first
    kernels: list[KernelTime]  # the longest few


def device_time_table(tables: Tables) -> str:
    times = ("span", "busy", "idle", "compute", "comm", "overlap")
    schema = "process int, device varchar, " + ", ".join(f"{name}_ns bigint" for name in times)
    rows = (tuple(vars(_device_time(tables, *found)).values()) for found in _devices(tables))
    return "from " + tables.from_rows(schema, rows)


def time_by_kernel(tables: Tables) -> list[KernelTime]:
    """Kernels, copies and fills by name, with the most time on the device first."""
    return _by_name(tables, _work(tables))


def device_use(tables: Tables, process: int) -> list[DeviceUse]:
    """For each device that the process gave work, busiest first."""
    found = []
    for owner, device, rows in _devices(tables):
        if owner == process:
            time = _device_time(tables, owner, device, rows)
            unlaunched_ns, queued_ns, host = _reasons(tables, rows)
            found.append(
                DeviceUse(
                    **vars(time),
                    unlaunched_ns=unlaunched_ns,
                    queued_ns=queued_ns,
                    unexplained_ns=time.idle_ns - unlaunched_ns - queued_ns,
                    host=host,
                    kernels=_by_name(tables, rows)[:_ROWS],
                )
            )
    return sorted(found, key=lambda use: -use.busy_ns)


def _work(tables: Tables) -> Column:
    if not any(label.kind in DEVICE_WORK for label in tables.events.labels):
        return np.zeros(0, np.int64)
    return np.flatnonzero(tables.structure.by_label(lambda label: label.kind in DEVICE_WORK))


def _devices(tables: Tables) -> Iterator[tuple[int, str | None, Column]]:
    """Each process's devices, with the rows of their work in order of start."""
    events, rows = tables.events, _work(tables)
    if not len(rows):
        return
    keys = sorted({(one.process, one.device or "") for one in events.threads})
    numbers = {key: number for number, key in enumerate(keys)}
    of_thread = np.array([numbers[one.process, one.device or ""] for one in events.threads])
    device = of_thread[events.spans.thread[rows]]
    order = np.lexsort((events.spans.start_ns[rows], device))
    for number, part in nesting.runs(device[order]):
        yield keys[number][0], keys[number][1] or None, rows[order[part]]


def _device_time(tables: Tables, process: int, device: str | None, rows: Column) -> DeviceTime:
    spans, labels = tables.events.spans, tables.events.labels
    start, end = spans.start_ns[rows], spans.end_ns(rows)
    used, label = np.unique(spans.label[rows], return_inverse=True)
    is_kernel = np.array([labels[one].kind == "kernel" for one in used])[label]
    is_comm = np.array([bool(_COLLECTIVE.search(labels[one].name)) for one in used])[label]

    def covered(chosen: Column | slice) -> int:
        merged = Intervals.merged(start[chosen], end[chosen])
        return int((merged.end - merged.start).sum())

    span, busy = int(end.max() - start[0]), covered(slice(None))
    compute, comm = covered(is_kernel & ~is_comm), covered(is_kernel & is_comm)
    overlap = compute + comm - covered(is_kernel)
    return DeviceTime(process, device, span, busy, span - busy, compute, comm, overlap)


def _launches(tables: Tables, rows: Column) -> Column:
    """Each one's row among the flows."""
    flows = tables.events.flows
    launches = np.flatnonzero(flows.kind == FLOW_KINDS.index("launch"))
    launch = np.full(len(tables.events.spans), NONE, np.int32)
    launch[flows.target[launches]] = launches
    return launch[rows]


def _by_name(tables: Tables, rows: Column) -> list[KernelTime]:
    if not len(rows):
        return []
    spans, labels = tables.events.spans, tables.events.labels
    launcher = at(tables.events.flows.source, _launches(tables, rows), NONE)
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
            if labels[label].kind == "op":
                operators[labels[label].name] += ns
        calls, ns = sum(counts), sum(times)
        operator = max(operators, key=operators.__getitem__, default=None)
        found.append(KernelTime(name, kind, calls, ns, round(ns / calls), max(maxima), operator))
    return sorted(found, key=lambda row: (-row.total_ns, row.name))


def _reasons(tables: Tables, rows: Column) -> tuple[int, int, list[HostActivity]]:
    """Splits each gap at the moment when the work that ends it was launched."""
    spans, flows = tables.events.spans, tables.events.flows
    idle_from, idle_to = np.maximum.accumulate(spans.end_ns(rows))[:-1], spans.start_ns[rows[1:]]
    launch = _launches(tables, rows[1:])
    is_gap = (idle_to > idle_from) & (launch != NONE)
    idle_from, idle_to, launch = idle_from[is_gap], idle_to[is_gap], launch[is_gap]
    launcher = flows.source[launch]
    launched = np.maximum(flows.queued_ns[launch], spans.start_ns[launcher])
    launched = launched.clip(idle_from, idle_to)
    host: Counter[str] = Counter()
    for thread in np.unique(spans.thread[launcher]).tolist():
        mine = (spans.thread[launcher] == thread) & (launched > idle_from)
        if mine.any():
            host += _activities(tables, thread, Intervals(idle_from[mine], launched[mine]))
    activities = [HostActivity(name, ns) for name, ns in host.most_common(_ROWS)]
    return int((launched - idle_from).sum()), int((idle_to - launched).sum()), activities


def _activities(tables: Tables, thread: int, waits: Intervals) -> Counter[str]:
    """A thread's time during the waits, by outermost operator, or else by innermost range."""
    structure, spans, labels = tables.structure, tables.events.spans, tables.events.labels
    rows = np.flatnonzero(spans.thread == thread)
    first = rows[0]
    parent = np.where(spans.parent[rows] < first, NONE, spans.parent[rows] - first)
    label = spans.label[rows]
    is_call = np.array([one.kind == "runtime" for one in labels])[label]
    is_work = structure.is_outermost[rows] | is_call
    is_range = np.array(
        [one.kind == "user" and not one.name.startswith("ProfilerStep#") for one in labels]
    )[label]
    is_named = (is_work | is_range) & ~nesting.is_inside(is_work, parent)
    named = np.flatnonzero(is_named)
    during = np.zeros(len(rows), np.int64)
    during[named] = waits.within(Intervals(spans.start_ns[rows[named]], spans.end_ns(rows[named])))
    own = during.copy()
    above = at(nesting.nearest(is_named, parent), parent[named], NONE)
    np.subtract.at(own, above[above != NONE], during[named[above != NONE]])
    by_label = np.zeros(len(labels), np.int64)
    np.add.at(by_label, label, own.clip(0))
    found: Counter[str] = Counter()
    for index in np.flatnonzero(by_label).tolist():
        found[labels[index].name] += int(by_label[index])
    found[_OUTSIDE_SPANS] += int((waits.end - waits.start).sum()) - found.total()
    return found
