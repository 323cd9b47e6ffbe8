"""The part of a trace that per-step figures describe."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import Process
from tapeline.events.nesting import Intervals
from tapeline.model.steps import Loop
from tapeline.model.tables import Tables


@dataclass(frozen=True)
class Scope:
    """One process's steps past warm-up. A trace with no steps is taken as one long step."""

    process: int
    thread: int
    times: Intervals
    loop: Loop | None

    @property
    def count(self) -> int:
        return len(self.times.start) if self.loop else 1

    @property
    def step_ns(self) -> int:
        return max(1, self.times.ns // self.count)


def scopes(tables: Tables) -> list[Scope]:
    """The main process's first: the lowest rank, or the one that worked the longest."""
    processes = tables.events.processes
    found = [
        Scope(
            loop.process, loop.thread, Intervals(*(t[~loop.is_warm_up] for t in loop.steps)), loop
        )
        for loop in tables.steps.loops.values()
    ]
    if found:
        return sorted(found, key=lambda s: (processes[s.process].rank or 0, -s.step_ns * s.count))
    threads = tables.rows("""
        select thread, process from _threads left join _costs using (thread) group by all
        order by sum(ns) filter (operators > 0) desc nulls last,
            process, sum(ns) desc nulls last""")
    thread, number = next((row for row in threads if not processes[row[1]].is_worker), (0, 0))
    return [Scope(number, thread, recorded(processes[number]), None)]


def unrecorded(process: Process) -> Intervals:
    return Intervals.merged(*np.array(process.gaps, np.int64).reshape(-1, 2).T)


def recorded(process: Process) -> Intervals:
    """At least one interval, which may have no length."""
    start = np.array([process.start_ns])
    found = Intervals(start, np.array([process.end_ns])).without(unrecorded(process))
    return found if len(found.start) else Intervals(start, start)


def steady_step_count(tables: Tables) -> int:
    """Over all processes; 0 when the trace has no steps."""
    return sum(int((~loop.is_warm_up).sum()) for loop in tables.steps.loops.values())


def per_step(total: int | None, steps: int) -> int | None:
    return (2 * total + steps) // (2 * steps) if total is not None and steps else None


def flop_rate(flops: int | None, ns: int | None) -> float | None:
    return flops / ns * 1e9 if flops and ns else None


def within(scope: Scope | None) -> str:
    """A condition on `_costs` joined with `_threads`."""
    return f"(steady and process = {scope.process})" if scope else "true"
