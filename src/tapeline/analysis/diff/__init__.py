"""What changed between two runs, and whether it is noise."""

import math

from tapeline.analysis.diff.caveats import caveats
from tapeline.analysis.diff.changes import breakdown, device_change, step_change
from tapeline.analysis.diff.gate import judge
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.meter import Meter
from tapeline.analysis.diff.peaks import compare_peaks
from tapeline.analysis.diff.rows import Caveat, Diff, Side
from tapeline.analysis.scope import Scope, scopes
from tapeline.analysis.time.step_parts import mean_parts
from tapeline.errors import ArgumentError
from tapeline.model.run import Run
from tapeline.model.whole import Whole


def compare(
    before: Whole, after: Whole, paths: tuple[str, str], fail_over: float | None = None
) -> Diff:
    """The average step past warm-up, and the peak of memory, part by part."""
    if fail_over is not None and not (math.isfinite(fail_over) and fail_over >= 0):
        raise ArgumentError(f"Cannot fail over {fail_over:g}%. Give a percentage of 0 or more.")
    chosen, matching = _choose(before.run, after.run), Matching(before, after)
    old, new = Meter(before.run, chosen[0]), Meter(after.run, chosen[1])
    with_samples = old.has_samples and new.has_samples
    hosts = old.host(with_samples), new.host(with_samples)
    times = old.step_times, new.step_times
    time = breakdown(step_change(*times), hosts, matching)

    warnings = list(caveats((before.events, after.events), chosen, times, matching))
    device, (old_device, new_device) = None, (old.device(), new.device())
    if old_device and new_device:
        runs = old_device, new_device
        device = breakdown(device_change(runs), runs, matching)
    elif old_device or new_device:
        side = "BEFORE" if old_device else "AFTER"
        warnings.append(Caveat("different_devices", f"Only {side} has device work."))

    gate = None if fail_over is None else judge(time.total, fail_over, warnings)
    memory = compare_peaks((before, after), chosen, matching)
    return Diff(_side(old, paths[0]), _side(new, paths[1]), time, device, memory, gate, warnings)


def _choose(before: Run, after: Run) -> tuple[Scope, Scope]:
    """The main processes; of several ranks, the one that the others wait for most in either run.

    Ranks keep in step, so on the others a change would only show as a wait.
    """
    old, new = scopes(before), scopes(after)
    old_ranks, new_ranks = _by_rank(before, old), _by_rank(after, new)
    pairs = [(scope, new_ranks[rank]) for rank, scope in old_ranks.items() if rank in new_ranks]
    if len(pairs) < 2:
        return pairs[0] if pairs else (old[0], new[0])
    old_load, new_load = _loads(before, old), _loads(after, new)
    return max(pairs, key=lambda pair: max(old_load[pair[0]], new_load[pair[1]]))


def _loads(run: Run, found: list[Scope]) -> dict[Scope, float]:
    """Each one's step outside collectives, against their mean."""
    own_ns = {scope: scope.step_ns - mean_parts(run, scope).get("comm", 0) for scope in found}
    return {scope: ns * len(found) / max(1, sum(own_ns.values())) for scope, ns in own_ns.items()}


def _by_rank(run: Run, found: list[Scope]) -> dict[int, Scope]:
    ranks: dict[int, Scope] = {}
    for scope in found:
        if (rank := run.events.processes[scope.process].rank) is not None:
            ranks.setdefault(rank, scope)
    return ranks


def _side(meter: Meter, path: str) -> Side:
    loop = meter.scope.loop
    process = meter.run.events.processes[meter.scope.process]
    times = meter.step_times
    steps, warm_up = (len(times.ns), int(loop.is_warm_up.sum())) if loop else (0, 0)
    left_out = None if times.core_wait_ns is None else round(times.left_out_ns)
    return Side(
        path, process.process, process.rank, process.host, steps, warm_up, left_out, times.paced_by
    )
