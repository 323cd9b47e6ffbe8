"""How busy each device was, with which kernels, and why it was idle."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline, HostBeforeLaunches
from tapeline.analysis.device.work import Work, device_of
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, Labels, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.events.sums import add_up, groups_of, totals_by
from tapeline.events.traits import Trait
from tapeline.model.account.entries import PARTS, Part
from tapeline.model.run import Run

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


def device_times(run: Run) -> Iterator[DeviceTime]:
    """From each device's first work to the end of its last."""
    for process in run.processes:
        for device, work in _devices(run, process):
            whole = Intervals.of(work.start_ns.min(), work.end_ns.max())
            yield _device_time(run.events.labels, process, device, work, whole)


def time_by_kernel(run: Run) -> list[KernelTime]:
    """Kernels, copies and fills by name, with the most time on the device first."""
    return _by_name(
        run.events.labels, Work.joined([device_of(run, one).work for one in run.processes])
    )


def device_use(run: Run, scope: Scope) -> list[DeviceUse]:
    """For each device that the scope's process gave work, busiest first."""
    process = run.events.processes[scope.process]
    timelines = {
        name: DeviceTimeline(work, scope, process) for name, work in _devices(run, scope.process)
    }
    hosts = {name: HostBeforeLaunches(one.starved, scope.thread) for name, one in timelines.items()}
    run.gather(scope.process, *hosts.values())
    found = [
        _use(run, scope, name, timeline, run.result(hosts[name], scope.process).by_name)
        for name, timeline in timelines.items()
    ]
    return sorted(found, key=lambda use: (not use.steps, -use.busy_ns))


def parts_of_work(labels: Labels, label: Column, phase: Column) -> Column:
    """The part of a step that each piece of work is for."""
    return np.where(labels.have(Trait.COLLECTIVE_KERNEL)[label], Part.COMM, phase)


def device_parts(run: Run, scope: Scope) -> dict[str, int] | None:
    """The average step's device time, by the part of the step that launched it."""
    work = device_of(run, scope.process).work
    if not len(work := work.take(work.loop == scope.index)):
        return None
    totals = totals_by(parts_of_work(run.events.labels, work.label, work.phase), work.dur_ns)
    return {name: totals[Part[name.upper()]] // scope.count for name in PARTS}


def _use(
    run: Run, scope: Scope, device: str | None, timeline: DeviceTimeline, host: Counter[str]
) -> DeviceUse:
    count, gaps, labels = timeline.count, timeline.gaps, run.events.labels
    time = _device_time(labels, scope.process, device, timeline.work, timeline.times, count)
    known = gaps.take(gaps.thread != NONE)
    unlaunched_ns = int((known.launched - known.start).sum()) // count
    queued_ns = known.ns // count - unlaunched_ns
    return DeviceUse(
        **vars(time),
        unlaunched_ns=unlaunched_ns,
        queued_ns=queued_ns,
        unexplained_ns=time.idle_ns - unlaunched_ns - queued_ns,
        host=[HostActivity(name, ns // count) for name, ns in host.most_common(_ROWS)],
        kernels=[
            replace(row, calls=-(-row.calls // count), total_ns=row.total_ns // count)
            for row in _by_name(labels, timeline.work.take(timeline.is_counted))[:_ROWS]
        ],
        steps=count if timeline.has_steps else None,
    )


def _devices(run: Run, process: int) -> Iterator[tuple[str | None, Work]]:
    work = device_of(run, process).work
    streams, stream = np.unique(work.stream, return_inverse=True)
    names = [run.events.threads[one].device or "" for one in streams.tolist()]
    devices, device = np.unique(names, return_inverse=True)
    for number, rows in nesting.rows_by(device[stream]).items():
        yield str(devices[number]) or None, work.take(rows)


def _device_time(
    labels: Labels, process: int, device: str | None, work: Work, times: Intervals, count: int = 1
) -> DeviceTime:
    """Over the times, divided by `count`."""
    start, end = work.start_ns, work.end_ns
    is_kernel = labels.are(Kind.KERNEL)[work.label]
    is_comm = labels.have(Trait.COLLECTIVE_KERNEL)[work.label]

    def covered(chosen: Column | slice) -> int:
        return int(Intervals.merged(start[chosen], end[chosen]).within(times).sum())

    compute, comm = covered(is_kernel & ~is_comm), covered(is_comm)
    kernels = (ns // count for ns in (compute, comm, compute + comm - covered(is_kernel)))
    span, idle = times.ns // count, (times.ns - covered(slice(None))) // count
    return DeviceTime(process, device, span, span - idle, idle, *kernels)


def _by_name(labels: Labels, work: Work) -> list[KernelTime]:
    example, pair = groups_of(work.label, work.launcher)
    total, longest = add_up(pair, work.dur_ns, len(example)), np.zeros(len(example), np.int64)
    np.maximum.at(longest, pair, work.dur_ns)
    columns = (
        work.label[example],
        np.bincount(pair),
        total,
        longest,
        work.launcher[example].clip(0),
    )
    parts: dict[tuple[str, str], list[list[int]]] = {}
    for label, *numbers in zip(*(column.tolist() for column in columns), strict=True):
        parts.setdefault((labels[label].kind, labels[label].name), []).append(numbers)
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
