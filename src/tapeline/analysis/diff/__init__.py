"""What changed between two runs, and whether it is noise."""

import math
from dataclasses import replace

from tapeline.analysis.diff.caveats import BUSY_MACHINE, OVERSUBSCRIBED, caveats
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.meter import Meter
from tapeline.analysis.diff.peaks import compare_peaks
from tapeline.analysis.diff.rows import Caveat, Diff, Gate, Run
from tapeline.analysis.diff.times import TimeComparison, widened
from tapeline.analysis.diff.timings import COMPUTING, Timings, View
from tapeline.analysis.scope import Scope, scopes
from tapeline.errors import ArgumentError
from tapeline.trace.tables import Tables

# Shares of the step.
_DEVICE_BOUND = 0.9
_BUSY = 0.25


def compare(
    before: Tables, after: Tables, paths: tuple[str, str], fail_over: float | None = None
) -> Diff:
    """The average step past warm-up, and the peak of memory, part by part."""
    if fail_over is not None and not (math.isfinite(fail_over) and fail_over >= 0):
        raise ArgumentError(f"Cannot fail over {fail_over:g}%. Give a percentage of 0 or more.")
    tables, chosen, matching = (before, after), _choose(before, after), Matching(before, after)
    old, new = Meter(before, chosen[0]), Meter(after, chosen[1])
    with_samples = old.has_samples and new.has_samples
    hosts = old.host(with_samples), new.host(with_samples)
    host = TimeComparison(hosts, matching, "step", on_device=False)
    time = host.breakdown()
    if min(run.device_share for run in hosts) >= _DEVICE_BOUND:
        # Such a step goes at the device's pace, whatever the host's is.
        steps = _step_alone(hosts[0]), _step_alone(hosts[1])
        time = replace(time, total=TimeComparison(steps, matching, "step", on_device=True).total())

    warnings = list(caveats(tables, chosen, matching))
    if max(run.core_wait_share for run in hosts) >= _BUSY:
        warnings.append(BUSY_MACHINE)
    if old.is_oversubscribed or new.is_oversubscribed:
        more_ns = (new.core_wait_ns or 0) - (old.core_wait_ns or 0)
        time = replace(time, total=widened(time.total, more_ns))
        warnings.append(OVERSUBSCRIBED)
    device, (old_device, new_device) = None, (old.device(), new.device())
    if old_device and new_device:
        runs = old_device, new_device
        device = TimeComparison(runs, matching, "device work", on_device=True).breakdown()
    elif old_device or new_device:
        side = "BEFORE" if old_device else "AFTER"
        warnings.append(Caveat("different_devices", f"Only {side} has device work."))

    gate, step = None, time.total
    if fail_over is not None:
        gate = Gate(fail_over, (step.low_ns or 0) > step.before_ns * fail_over / 100)
    memory = compare_peaks(tables, chosen, matching)
    return Diff(
        _run(old, paths[0]), _run(new, paths[1]), host.machine, time, device, memory, gate, warnings
    )


def _choose(before: Tables, after: Tables) -> tuple[Scope, Scope]:
    """The main processes; of several ranks, the one that the others wait for most in either run.

    Ranks keep in step, so on the others a change would only show as a wait.
    """
    old, new = scopes(before), scopes(after)
    old_ranks, new_ranks = _by_rank(before, old), _by_rank(after, new)
    pairs = [(scope, new_ranks[rank]) for rank, scope in old_ranks.items() if rank in new_ranks]
    if len(pairs) < 2:
        return pairs[0] if pairs else (old[0], new[0])
    query = """
        select process, coalesce(own_ns / nullif(avg(own_ns) over (), 0), 0) from (
            select process, avg(dur_ns - comm_ns) as own_ns
            from steps where not warm_up group by all
        )"""
    old_load, new_load = dict(before.rows(query)), dict(after.rows(query))
    return max(pairs, key=lambda pair: max(old_load[pair[0].process], new_load[pair[1].process]))


def _by_rank(tables: Tables, found: list[Scope]) -> dict[int, Scope]:
    ranks: dict[int, Scope] = {}
    for scope in found:
        if (rank := tables.events.processes[scope.process].rank) is not None:
            ranks.setdefault(rank, scope)
    return ranks


def _step_alone(run: Timings) -> Timings:
    in_step = [one for one in run.series if View.STEP in one.piece.views]
    return replace(run, series=[one._replace(pace=COMPUTING) for one in in_step])


def _run(meter: Meter, path: str) -> Run:
    loop = meter.scope.loop
    process = meter.tables.events.processes[meter.scope.process]
    steps, warm_up = (meter.scope.count, int(loop.is_warm_up.sum())) if loop else (0, 0)
    return Run(
        path, process.process, process.rank, process.host, steps, warm_up, meter.core_wait_ns
    )
