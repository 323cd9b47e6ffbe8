"""What changed between two runs, and whether it is noise."""

import math
from dataclasses import replace

from tapeline.analysis.diff.caveats import caveats
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.meter import Meter
from tapeline.analysis.diff.peaks import compare_peaks
from tapeline.analysis.diff.rows import Caveat, Diff, Gate, Run
from tapeline.analysis.diff.times import DEVICE, HOST, TimeComparison
from tapeline.analysis.diff.timings import COMPUTING, Timings, View
from tapeline.analysis.scope import Scope, scopes
from tapeline.errors import ArgumentError
from tapeline.trace.tables import Tables

_DEVICE_BOUND = 0.9  # of the step


def compare(
    before: Tables, after: Tables, paths: tuple[str, str], fail_over: float | None = None
) -> Diff:
    """The average step past warm-up, and the peak of memory, part by part."""
    if fail_over is not None and not (math.isfinite(fail_over) and fail_over >= 0):
        raise ArgumentError(f"Cannot fail over {fail_over:g}%. Give a percentage of 0 or more.")
    tables, chosen, matching = (before, after), _choose(before, after), Matching(before, after)
    old, new = Meter(before, chosen[0]), Meter(after, chosen[1])
    hosts = old.host(), new.host()
    host = TimeComparison(hosts, matching, HOST, "step")
    time = host.breakdown()
    if min(run.device_share for run in hosts) >= _DEVICE_BOUND:
        # Such a step goes at the device's pace, whatever the host's is.
        steps = _step_alone(hosts[0]), _step_alone(hosts[1])
        time = replace(time, total=TimeComparison(steps, matching, DEVICE, "step").total())

    warnings = list(caveats(tables, chosen))
    device, (old_device, new_device) = None, (old.device(), new.device())
    if old_device and new_device:
        runs = old_device, new_device
        device = TimeComparison(runs, matching, DEVICE, "device work").breakdown()
    elif old_device or new_device:
        side = "BEFORE" if old_device else "AFTER"
        warnings.append(Caveat("different_devices", f"Only {side} has device work."))
    if matching.lacks_source:
        message = "Lines are matched by their order in each function, for want of the source."
        warnings.append(Caveat("no_source", message))

    gate, step = None, time.total
    if fail_over is not None:
        gate = Gate(fail_over, (step.low_ns or 0) > step.before_ns * fail_over / 100)
    memory = compare_peaks(tables, chosen, matching)
    return Diff(
        _run(old, paths[0]), _run(new, paths[1]), host.machine, time, device, memory, gate, warnings
    )


def _choose(before: Tables, after: Tables) -> tuple[Scope, Scope]:
    """The main processes; of several ranks, the one whose own work changed the most.

    Ranks keep in step, so on the others that change would only show as a wait.
    """
    old, new = scopes(before), scopes(after)
    by_rank = [
        {
            tables.events.processes[scope.process].rank: scope
            for scope in reversed(found)
            if tables.events.processes[scope.process].rank is not None
        }
        for tables, found in ((before, old), (after, new))
    ]
    pairs = [
        (a, by_rank[1][rank]) for rank, a in reversed(by_rank[0].items()) if rank in by_rank[1]
    ]
    if len(pairs) < 2:
        return pairs[0] if pairs else (old[0], new[0])
    query = "select process, avg(dur_ns - comm_ns) from steps where not warm_up group by all"
    old_ns, new_ns = dict(before.rows(query)), dict(after.rows(query))
    return max(pairs, key=lambda pair: abs(new_ns[pair[1].process] - old_ns[pair[0].process]))


def _step_alone(run: Timings) -> Timings:
    in_step = [one for one in run.series if View.STEP in one.piece.views]
    return replace(run, series=[one._replace(pace=COMPUTING, work=None) for one in in_step])


def _run(meter: Meter, path: str) -> Run:
    loop = meter.scope.loop
    process = meter.tables.events.processes[meter.scope.process]
    steps, warm_up = (meter.scope.count, int(loop.is_warm_up.sum())) if loop else (0, 0)
    return Run(
        path, process.process, process.rank, process.host, steps, warm_up, meter.core_wait_ns
    )
