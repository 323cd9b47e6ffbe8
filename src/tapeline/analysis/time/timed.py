"""What is known of steps that were only timed: their lengths, and where their samples fell."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.analysis.time.costs import TimeCost
from tapeline.events import NONE, Column
from tapeline.events.detail import intervals_of
from tapeline.events.nesting import Intervals
from tapeline.events.sums import Sums
from tapeline.model.account.entries import Part, Reason
from tapeline.model.all_steps import AllSteps
from tapeline.model.purposes import Purpose
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window


class Lengths(NamedTuple):
    """Of all the steps that a scope's stand for."""

    steps: AllSteps
    ns: Column
    unit: Column  # among the scope's, or NONE


def steps_like(run: Run, scope: Scope) -> AllSteps | None:
    """None if the scope's own are all that there are."""
    skeleton = run.skeleton(scope.process)
    if not (scope.series and scope.loop and skeleton.process.timed_gaps):
        return None
    sort = int(scope.loop.sort[scope.loop.steps.start.searchsorted(scope.extents.start[0])])
    steps = skeleton.all_steps(scope.loop).counted(sort, skeleton.times)
    return steps if len(steps) > scope.count else None


def stands_for(run: Run, scope: Scope) -> float:
    """How many times as much there is of its sort, with what was only timed."""
    skeleton = run.skeleton(scope.process)
    if steps := steps_like(run, scope):
        return len(steps) / scope.count
    if scope.loop or not scope.series:
        return 1
    every = skeleton.all_asides(scope.thread, scope.series.sort.stage).times.both(skeleton.times)
    return 1 + every.without(skeleton.units.asides.times).ns / max(1, scope.times.ns)


def lengths_like(run: Run, scope: Scope, own_ns: Column) -> Lengths | None:
    """`own_ns` are those of the scope's steps, without what recording cost."""
    if not (steps := steps_like(run, scope)):
        return None
    unit = np.where(steps.is_in_full, scope.extents.index_of(steps.start_ns), NONE)
    return Lengths(steps, np.where(unit != NONE, own_ns[unit], steps.own_ns), unit)


@dataclass(frozen=True)
class SamplesByPlace(Reduction[Sums, list[TimeCost]]):
    """As they were taken, between two times; or else in all the time that was only timed."""

    between: tuple[int, int] | None = None
    needs = Need.NOTHING

    def reduce(self, window: Window) -> Sums:
        skeleton, samples, glossary = window.skeleton, window.samples, window.glossary
        gaps = [self.between] if self.between else skeleton.process.timed_gaps
        times = intervals_of(gaps).both(skeleton.times)
        samples = samples.take(times.index_of(samples.time_ns) != NONE)
        keys = {
            "place": glossary.place_of_site[samples.stack],
            "thread": samples.thread,
            "stage": skeleton.stages.at(samples.time_ns),
            "fetches": glossary.purposes.are(Purpose.FETCHES_DATA)[samples.stack],
            "running": samples.running,
            "cause": samples.reason,
            "library": samples.library,
        }
        stood_for = Intervals(samples.time_ns - samples.weight_ns, samples.time_ns)
        return Sums(keys, ns=times.within(stood_for))

    def finish(self, partial: Sums, skeleton: Skeleton) -> list[TimeCost]:
        places, labels = skeleton.glossary.places, skeleton.events.labels
        return [
            TimeCost(
                places[row.place],
                places[row.place],
                row.thread,
                loop=NONE,
                stage=row.stage,
                part=Part.DATA if row.fetches else Part.OTHER,
                phase=0,
                reason=Reason.RUNNING if row.running else Reason.WAITING,
                ns=row.ns,
                elapsed_ns=row.ns,
                cause=row.cause,
                library=labels[row.library].name if row.library else None,
            )
            for row in partial.rows()
        ]
