"""The part of a trace that per-step figures describe."""

from dataclasses import dataclass, field, replace

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.nesting import Intervals
from tapeline.model.landmarks import Crowd
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton, recorded
from tapeline.model.units import MAIN_LOOP, Loop, Series, Stage


@dataclass(frozen=True)
class Scope:
    """The units that count in one series. With none, all that is selected is one long step."""

    process: int
    thread: int
    index: int  # of the series among its process's, or NONE
    series: Series | None = field(compare=False)
    times: Intervals = field(compare=False)  # without the asides in its steps
    extents: Intervals = field(compare=False)  # one for each unit, from its start to its end
    stage: Stage | None = None  # with no series, the one stage that it is about

    @property
    def loop(self) -> Loop | None:
        """If its units are steps."""
        return self.series.loop if self.series else None

    @property
    def count(self) -> int:
        return len(self.extents.start)

    @property
    def step_ns(self) -> int:
        """As measured."""
        return max(1, self.times.ns // self.count)

    @property
    def lengths(self) -> Column:
        return self.by_unit(self.times.end - self.times.start)

    def by_unit(self, amounts: Column) -> Column:
        """From an amount for each of `times`."""
        unit = self.extents.start.searchsorted(self.times.start, "right") - 1
        sums = np.zeros(self.count, amounts.dtype)
        np.add.at(sums, unit, amounts)
        return sums


def scopes(run: Run) -> list[Scope]:
    """Those of steps. The main one first: that of the lowest rank, or that took the longest."""
    found = [scope for skeleton in run.skeletons for scope in loop_scopes(skeleton)]
    processes = run.events.processes
    found.sort(key=lambda scope: (processes[scope.process].rank or 0, -scope.times.ns))
    return found or [whole_scope(max(run.skeletons, key=_busy_ns))]


def _busy_ns(skeleton: Skeleton) -> tuple[bool, int]:
    ns = skeleton.landmarks.total_ns(Crowd.OUTERMOST_OPERATOR, skeleton.lead)
    return skeleton.lead != NONE and not skeleton.process.is_worker, ns


def whole_scope(skeleton: Skeleton) -> Scope:
    times = recorded(skeleton.process)
    if len((selected := times.both(skeleton.times)).start):
        times = selected
    extent = Intervals(times.start[:1], times.end[-1:])
    return Scope(skeleton.process.process, max(0, skeleton.lead), NONE, None, times, extent)


def between_scope(skeleton: Skeleton) -> Scope:
    """What lies between one model's steps and the next one's, as one long step."""
    whole = whole_scope(skeleton)
    times = skeleton.stages.times(Stage.BETWEEN).both(whole.times)
    return replace(whole, times=times, stage=Stage.BETWEEN)


def series_scopes(skeleton: Skeleton) -> list[Scope]:
    """Those of steps first, and then those of asides; each with the longest first."""
    units, process = skeleton.units, skeleton.process.process
    extents = Intervals(units.start_ns, units.end_ns)
    return [
        Scope(process, one.thread, index, one, units.own_times(one.units), extents.take(one.units))
        for index, one in enumerate(units.series)
    ]


def loop_scopes(skeleton: Skeleton) -> list[Scope]:
    return [scope for scope in series_scopes(skeleton) if scope.loop]


def steady_step_count(skeleton: Skeleton) -> int:
    """A ranking's figures per step are those of each process's main series."""
    return len(skeleton.units.series[MAIN_LOOP].units) if skeleton.main_loop else 0


def per_step(total: int | None, steps: int) -> int | None:
    return (2 * total + steps) // (2 * steps) if total is not None and steps else None


def flop_rate(flops: int | None, ns: int | None) -> float | None:
    return flops / ns * 1e9 if flops and ns else None
