"""For how long a thread was ready and had no core, and who had the cores meanwhile.

The evidence is the kernel's: each thread's time in the run queue, and the use of the cores.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, CoreReadings, Events, Samples, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals, at
from tapeline.events.sums import Sums, add_up
from tapeline.model.account.pieces import Pieces
from tapeline.model.all_steps import AllSteps
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop, Steps
from tapeline.model.window import Need, Window

_TICK_NS = 10_000_000  # the step in which the kernel counts a core's time


@dataclass(frozen=True)
class CoreUse:
    """For the average step, or else the run. The causes add up to at most `starved_ns`."""

    starved_ns: int
    of_ns: int
    neighbours_ns: int | None  # processes that are not in the trace, and the kernel
    own_ns: int | None  # the job's other threads and processes
    throttled_ns: int | None
    stolen_ns: int | None
    cores: int | None
    quota_cores: float | None


class _Waits(NamedTuple):
    of_units: Sums  # each one's own thread's
    of_threads: Sums  # by loop, and by reading of the cores
    of_timed_steps: Sums  # by thread and start


@dataclass(frozen=True)
class WaitsForCores(Reduction[tuple[Sums, ...], _Waits]):
    """The waits that the samples tell of."""

    needs = Need.NOTHING

    def reduce(self, window: Window) -> tuple[Sums, ...]:
        units, samples = window.units, window.samples
        samples = samples.take(samples.knows_queued & (samples.weight_ns > 0))
        readings = _readings_of(window.skeleton.events, window.skeleton.process.process)
        reading = _reading_at(readings, samples.time_ns)
        # A sample stands for the time before it, which may have held many steps.
        parts, timed = [], {loop.thread: loop.timed for loop in window.skeleton.all_loops}
        for thread, rows in nesting.rows_by(samples.thread).items():
            end_ns = samples.time_ns[rows]
            stood_for = Pieces.of(
                row=rows, start_ns=end_ns - samples.weight_ns[rows], end_ns=end_ns
            )
            if steps := timed.get(thread):
                near = steps.times.between(stood_for.start_ns.min(), end_ns.max())
                stood_for = stood_for.cut(np.union1d(*near))
            is_lead = thread in window.skeleton.leads
            parts.append(stood_for.cut(units.roster(thread).edges) if is_lead else stood_for)
        pieces = Pieces.joined(parts)
        pieces = pieces.take(window.includes(pieces.start_ns))
        fraction = (pieces.end_ns - pieces.start_ns) / samples.weight_ns[pieces.row]
        amounts = {
            "queued_ns": samples.queued_ns,
            "stolen_ns": _stolen_ns(samples, readings, reading),
            "cpu_ns": samples.cpu_ns,
        }
        amounts = {name: np.rint(ns[pieces.row] * fraction) for name, ns in amounts.items()}
        threads = samples.thread[pieces.row]
        shares = units.at(threads, pieces.start_ns)
        leads = at(units.thread, shares.unit, NONE) == threads[shares.row]
        row, unit = shares.row[leads], shares.unit[leads]
        loop = np.full(len(pieces), NONE)
        np.maximum.at(loop, row, units.steady_loop(unit))
        start_ns, lost_ns = np.full(len(pieces), NONE), amounts["queued_ns"] + amounts["stolen_ns"]
        for thread, steps in timed.items():
            step = steps.times.index_of(pieces.start_ns[threads == thread])
            start_ns[threads == thread] = at(steps.start_ns, step, NONE)
        return (
            Sums({"unit": unit}, ns=lost_ns[row]),
            Sums({"thread": threads, "loop": loop, "reading": reading[pieces.row]}, **amounts),
            Sums({"thread": threads, "start_ns": start_ns}, ns=lost_ns),
        )

    def finish(self, partial: tuple[Sums, ...], skeleton: Skeleton) -> _Waits:
        return _Waits(*partial)


def _readings_of(events: Events, process: int) -> CoreReadings:
    every = events.core_readings
    return every.take(slice(*every.process.searchsorted([process, process + 1])))


def _reading_at(readings: CoreReadings, times: Column) -> Column:
    """The last moments of a recording have no reading, and go by the one before."""
    return np.minimum(readings.end_ns.searchsorted(times), len(readings) - 1)


def _stolen_ns(samples: Samples, readings: CoreReadings, reading: Column) -> Column:
    """The run queue does not count steal, so what was stolen is shared by the use of the cores."""
    rate = readings.stolen_ns.clip(0) / readings.busy_ns.clip(_TICK_NS)
    return np.minimum(samples.cpu_ns * at(rate, reading), samples.weight_ns - samples.queued_ns)


def starved_of(run: Run, loop: Loop) -> Column | None:
    """Each step's time with no core, inside operators too.

    It is NONE for a step that no sample stands for, and None if that goes for all of them.
    """
    units, sums = (
        run.skeleton(loop.process).units,
        run.result(WaitsForCores(), loop.process).of_units,
    )
    found = np.full(len(units), NONE, np.int64)
    found[sums["unit"]] = sums["ns"]
    found = np.minimum(found, units.end_ns - units.start_ns)[units.rows_of(loop)]
    return found if (found != NONE).any() else None


def starved_in(run: Run, loop: Steps, steps: AllSteps) -> Column:
    """The same for any of its steps, in full or not."""
    sums = run.result(WaitsForCores(), loop.process).of_timed_steps
    is_mine = sums["thread"] == loop.thread
    start_ns, ns = sums["start_ns"][is_mine], sums["ns"][is_mine].astype(np.int64)
    order = np.argsort(start_ns)
    found = at(ns[order], nesting.find_rows(start_ns[order], steps.start_ns), NONE)
    found = np.where(steps.is_kept, np.minimum(found, steps.end_ns - steps.start_ns), NONE)
    in_full = starved_of(run, loop) if isinstance(loop, Loop) else None
    return found if in_full is None else np.where(steps.is_in_full, in_full[steps.row], found)


def core_use(run: Run, scope: Scope) -> CoreUse | None:
    """None where the samples do not say how long the scope's thread waited for a core."""
    sums = run.result(WaitsForCores(), scope.process).of_threads
    is_mine = sums["thread"] == scope.thread
    if scope.series:
        is_mine &= sums["loop"] == scope.index
    if not is_mine.any():
        return None
    mine = {name: sums[name][is_mine] for name in ("reading", *sums.values)}
    readings = _readings_of(run.events, scope.process)
    causes: dict[str, Column] = {}
    if len(readings):
        # The thread's CPU time outside the scope is no other thread's either.
        ran = sums["cpu_ns"] * (sums["thread"] == scope.thread)
        ran_ns = add_up(sums["reading"], ran, len(readings))[mine["reading"]]
        readings = readings.take(mine["reading"])
        causes = _causes(run, scope, readings, mine, ran_ns)

    def each(ns: Column | None) -> int | None:
        return None if ns is None else int(ns.sum()) // scope.count

    quotas = readings.quota_millicores[readings.quota_millicores > 0]
    return CoreUse(
        min(each(mine["queued_ns"] + mine["stolen_ns"]) or 0, scope.step_ns),
        scope.step_ns,
        neighbours_ns=each(causes.get("neighbours")),
        own_ns=each(causes.get("own")),
        throttled_ns=each(causes.get("throttled")),
        stolen_ns=each(causes.get("stolen")),
        cores=int(readings.cores.max()) if len(readings) else None,
        quota_cores=float(quotas.min()) / 1000 if len(quotas) else None,
    )


def _causes(
    run: Run, scope: Scope, readings: CoreReadings, mine: dict[str, Column], ran_ns: Column
) -> dict[str, Column]:
    """Divides the wait during each reading. No cause gets more than it is known to have taken."""
    left, found = mine["queued_ns"].astype(float), {}

    def claim(most: Column) -> Column:
        taken = most.clip(0, left)
        np.subtract(left, taken, out=left)
        return taken

    host = run.events.processes[scope.process].host
    on_host = [one.process for one in run.events.processes if one.host == host]
    job_ns = np.sum([_used_during(_readings_of(run.events, one), readings) for one in on_host], 0)
    if (readings.throttled_ns != NONE).any():
        # It is summed over cores. Threads are throttled together, as they run together.
        throttled_ns = readings.throttled_ns.clip(0)
        together = (throttled_ns + job_ns) / readings.dur_ns
        found["throttled"] = claim(throttled_ns / together.clip(1))
    if not (is_known := readings.busy_ns != NONE).any():
        return found
    # A job that used more than all of these cores' time has processes that run on others.
    is_spread = job_ns[is_known].sum() > 1.1 * (readings.busy_ns[is_known] + _TICK_NS).sum()
    if is_spread:
        on_host, job_ns = [scope.process], readings.own_ns
    others_ns = (job_ns - ran_ns) * is_known
    # First, what the job would have waited on an empty machine too.
    excess = _excess_of_threads(run, scope, on_host, int(readings.cores.max()))
    found["own"] = claim(np.minimum((left + mine["cpu_ns"]) * excess, others_ns))
    strangers = claim((readings.busy_ns - job_ns) * is_known)
    if not is_spread:
        found["neighbours"] = strangers
    found["own"] += claim(others_ns - found["own"])
    # The run queue has what was stolen only where the thread did not run at all.
    found["stolen"] = mine["stolen_ns"] + claim(readings.stolen_ns - mine["stolen_ns"])
    return found


def _used_during(theirs: CoreReadings, readings: CoreReadings) -> Column:
    """One process's CPU time during each of another's readings."""
    if not len(theirs):
        return np.zeros(len(readings))
    total_ns = np.cumsum(theirs.own_ns)
    times = np.maximum.accumulate(np.c_[theirs.end_ns - theirs.dur_ns, theirs.end_ns].ravel())
    totals = np.c_[total_ns - theirs.own_ns, total_ns].ravel()
    start_ns = readings.end_ns - readings.dur_ns
    return np.interp(readings.end_ns, times, totals) - np.interp(start_ns, times, totals)


def _excess_of_threads(run: Run, scope: Scope, processes: list[int], cores: int) -> float:
    """The share of the job's busy threads for which there was no core, while the scope's ran."""
    points = run.events.points
    census = points.take(run.events.labels.are(Kind.BUSY_THREADS)[points.label])
    census = census.take(scope.times.index_of(census.time_ns) != NONE)
    counts = np.nan_to_num(census.value).clip(0, 1e6)
    rows = nesting.rows_by(run.glossary.process_of_thread[census.thread])
    # Each count on its own: torch's pool is busy in bursts, which a mean would hide.
    threads = counts[rows[scope.process]]
    threads = threads[threads > 0]
    for process in (run.events.processes[one] for one in processes if one != scope.process):
        if len(theirs := counts[rows[process.process]]):
            life = Intervals.of(process.start_ns, process.end_ns)
            threads += theirs.mean() * scope.times.within(life)[0] / max(1, scope.times.ns)
    return float((1 - cores / threads).clip(0).mean()) if len(threads) else 0
