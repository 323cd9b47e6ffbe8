"""What changed between two runs, and whether it is noise."""

import math

from tapeline.analysis.diff.amounts import amounts_of
from tapeline.analysis.diff.beside import changes_beside
from tapeline.analysis.diff.caveats import caveats
from tapeline.analysis.diff.changes import breakdown, device_change, step_change
from tapeline.analysis.diff.gate import judge
from tapeline.analysis.diff.matching import Matching, PlacesOperators
from tapeline.analysis.diff.meter import Meter
from tapeline.analysis.diff.peaks import compare_peaks, step_peaks
from tapeline.analysis.diff.rows import Caveat, Diff, Side
from tapeline.analysis.memory.heaps import Peaks
from tapeline.analysis.scope import Scope, scopes
from tapeline.analysis.time.step_parts import PartsOfUnits, mean_parts
from tapeline.analysis.time.throughput import Items, items_of
from tapeline.errors import ArgumentError
from tapeline.model.run import Run


def compare(
    before: Run, after: Run, paths: tuple[str, str], fail_over: float | None = None
) -> Diff:
    """The average step past warm-up, and the peak of memory, part by part."""
    if fail_over is not None and not (math.isfinite(fail_over) and fail_over >= 0):
        raise ArgumentError(f"Cannot fail over {fail_over:g}%. Give a percentage of 0 or more.")
    chosen = _choose(before, after)
    old, new = Meter(before, chosen[0]), Meter(after, chosen[1])
    for meter, peaks in zip((old, new), step_peaks(chosen), strict=True):
        also = PlacesOperators(), Peaks(), peaks
        meter.run.gather(meter.scope.process, meter.by_column, *also)
    matching = Matching((before, after), chosen)
    with_samples = old.has_samples and new.has_samples
    items = items_of(before, chosen[0]), items_of(after, chosen[1])
    per, (old_by, new_by), about_amounts = amounts_of(*items)
    hosts = old.host(with_samples).divided(old_by), new.host(with_samples).divided(new_by)
    times = old.step_times.divided(old_by), new.step_times.divided(new_by)
    time = breakdown(step_change(*times, per), hosts, matching)
    beside = changes_beside((before, after), chosen, (old_by, new_by))

    warnings = [*caveats((before.events, after.events), chosen, times, matching), *about_amounts]
    device, (old_device, new_device) = None, (old.device(), new.device())
    if old_device and new_device:
        runs = old_device.divided(old_by), new_device.divided(new_by)
        device = breakdown(device_change(runs), runs, matching)
    elif old_device or new_device:
        side = "BEFORE" if old_device else "AFTER"
        warnings.append(Caveat("different_devices", f"Only {side} has device work."))

    gate = None if fail_over is None else judge(time.total, beside, fail_over, warnings)
    memory = compare_peaks((before, after), chosen, matching)
    sides = map(_side, (old, new), paths, items)
    return Diff(next(sides), next(sides), per, time, beside, device, memory, gate, warnings)


def _choose(before: Run, after: Run) -> tuple[Scope, Scope]:
    """The main processes; of several ranks, the one that the others wait for most in either run.

    Ranks keep in step, so on the others a change would only show as a wait.
    """
    old, new = scopes(before), scopes(after)
    # Of a sweep's models, the one that took the longest need not be the same in both.
    new.sort(key=lambda scope: _model(after, scope) != _model(before, old[0]))
    old_ranks, new_ranks = _by_rank(before, old), _by_rank(after, new)
    pairs = [(scope, new_ranks[rank]) for rank, scope in old_ranks.items() if rank in new_ranks]
    if len(pairs) < 2:
        return pairs[0] if pairs else (old[0], new[0])
    old_load, new_load = _loads(before, old), _loads(after, new)
    return max(pairs, key=lambda pair: max(old_load[pair[0]], new_load[pair[1]]))


def _model(run: Run, scope: Scope) -> str | None:
    return run.events.modules[scope.series.sort.module].model if scope.series else None


def _loads(run: Run, found: list[Scope]) -> dict[Scope, float]:
    """Each one's step outside collectives, against their mean."""
    run.gather_each({scope.process: [PartsOfUnits()] for scope in found})
    own_ns = {scope: scope.step_ns - mean_parts(run, scope).get("comm", 0) for scope in found}
    return {scope: ns * len(found) / max(1, sum(own_ns.values())) for scope, ns in own_ns.items()}


def _by_rank(run: Run, found: list[Scope]) -> dict[int, Scope]:
    ranks: dict[int, Scope] = {}
    for scope in found:
        if (rank := run.events.processes[scope.process].rank) is not None:
            ranks.setdefault(rank, scope)
    return ranks


def _side(meter: Meter, path: str, items: Items | None) -> Side:
    series = meter.scope.series
    process = meter.run.events.processes[meter.scope.process]
    times = meter.step_times
    steps, warm_up = (len(times.ns), series.warm_up) if series else (0, 0)
    left_out = None if times.core_wait_ns is None else round(times.left_out_ns)
    return Side(
        path,
        process.process,
        process.rank,
        process.host,
        steps,
        warm_up,
        left_out,
        times.paced_by,
        items.mean if items else None,
        items.counted if items else None,
    )
