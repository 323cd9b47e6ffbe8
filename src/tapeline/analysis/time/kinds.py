"""Each kind of step, and of work beside the steps: how long it takes, on what, and at what rate."""

from dataclasses import dataclass, replace

import numpy as np

from tapeline.analysis.device.pace import Pace
from tapeline.analysis.device.work import device_of
from tapeline.analysis.scope import Scope, series_scopes
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.step_parts import parts_in
from tapeline.analysis.time.throughput import DECLARED_ITEMS, items_of
from tapeline.analysis.time.timed import lengths_like
from tapeline.events import NONE, Column
from tapeline.model.account.entries import PARTS, part_name
from tapeline.model.run import Run

DEVICE_LAG = "device_lag"  # a further part: by how much the device falls behind in a step


@dataclass(frozen=True)
class KindTime:
    """Past warm-up, and without what recording cost. The parts add up to `in_full_mean_ns`."""

    kind: str
    stage: str
    model: str | None
    count: int
    warm_up: int
    mean_ns: int
    median_ns: int
    parts_ns: dict[str, int]
    paced_by: str  # host or device
    items: float | None  # in the average one
    items_per_s: float | None
    counted: str | None  # what an item is
    recording_ns: int  # that was taken out of one in full
    in_full: int  # how many the parts and the rankings are of. The rest were only timed
    in_full_mean_ns: int


def kinds_of(run: Run, process: int) -> list[KindTime]:
    """Steps first, and those that took the longest first."""
    pace = pace_of(run, process)
    scopes = series_scopes(run.skeleton(process))
    return [_with_timed_steps(run, scope, kind_time(run, scope, pace)) for scope in scopes]


def _with_timed_steps(run: Run, scope: Scope, kind: KindTime) -> KindTime:
    """They have only the host's times, which say nothing of a device that is behind."""
    if kind.paced_by == "device" or not (every := lengths_like(run, scope, own_ns(run, scope))):
        return kind
    mean_ns, items = round(every.ns.mean()), kind.items
    if kind.counted == DECLARED_ITEMS:
        items = float(every.steps.items.mean())
    assert scope.loop
    skeleton = run.skeleton(scope.process)
    steps = skeleton.all_steps(scope.loop)
    is_left_out = steps.is_warm_up & steps.is_kept & (steps.sort == every.steps.sort[0])
    is_left_out &= skeleton.times.index_of(steps.start_ns) != NONE
    return replace(
        kind,
        count=len(every.ns),
        warm_up=int((is_left_out & ~np.isin(steps.start_ns, every.steps.start_ns)).sum()),
        mean_ns=mean_ns,
        median_ns=round(np.median(every.ns)),
        items=items,
        items_per_s=items / mean_ns * 1e9 if items and mean_ns else None,
    )


def pace_of(run: Run, process: int) -> Pace | None:
    work = device_of(run, process).work
    return Pace(work, run.events.processes[process]) if len(work) else None


def kind_time(run: Run, scope: Scope, pace: Pace | None) -> KindTime:
    assert scope.series
    parts, module = own_parts(run, scope), scope.series.sort.module
    ns = np.sum(list(parts.values()), 0)
    means = {part: round(column.mean()) for part, column in parts.items()}
    measured_ns, is_behind = scope.step_ns, bool(pace and pace.is_behind(scope))
    if pace and len(on_device := pace.lengths(scope)):
        # A host that is not recorded is quicker only as far as the device was waiting for it.
        saved_ns = np.minimum((scope.lengths - ns)[: len(on_device)], pace.idle_ns(scope))
        if (lag_ns := round((on_device - saved_ns).mean()) - sum(means.values())) > 0:
            part = DEVICE_LAG if is_behind else "other"
            means[part] = means.get(part, 0) + lag_ns
            ns, measured_ns = on_device - saved_ns, round(on_device.mean())
    mean_ns, items = sum(means.values()), items_of(run, scope)
    return KindTime(
        scope.series.kind,
        scope.series.sort.stage.name.lower(),
        run.events.modules[module].model if module else None,
        scope.count,
        scope.series.warm_up,
        mean_ns,
        round(np.median(ns)),
        means,
        paced_by="device" if DEVICE_LAG in means else "host",
        items=items.mean if items else None,
        items_per_s=items.mean / mean_ns * 1e9 if items and mean_ns else None,
        counted=items.counted if items else None,
        recording_ns=max(0, measured_ns - mean_ns)
        * bool(run.events.processes[scope.process].event_costs_ns),
        in_full=scope.count,
        in_full_mean_ns=mean_ns,
    )


def own_ns(run: Run, scope: Scope) -> Column:
    """Each of the scope's units, without what recording cost."""
    ns: Column = np.sum(list(own_parts(run, scope).values()), 0)
    return ns


def own_parts(run: Run, scope: Scope) -> dict[str, Column]:
    """For each of the scope's units, without what recording cost."""
    measured = parts_in(run, scope)
    own = {part: (measured[part] - measured[f"recording_{part}"]).astype(float) for part in PARTS}
    for row in run.result(CostsByPlace(), scope.process).tracing:
        if row.loop == scope.index:
            own[part_name(row.part)] -= row.elapsed_ns / scope.count
    return {part: ns.clip(0) for part, ns in own.items()}
