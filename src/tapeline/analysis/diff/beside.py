"""What changed in the work that a loop does beside its steps, such as its rollouts."""

import numpy as np

from tapeline.analysis.diff.changes import step_change
from tapeline.analysis.diff.rows import TimeChange
from tapeline.analysis.diff.step_times import StepTimes
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.model.run import Run
from tapeline.model.units import Stage


def changes_beside(
    runs: tuple[Run, Run], scopes: tuple[Scope, Scope], divisors: tuple[float, float]
) -> list[TimeChange]:
    """Of each kind that both runs have during their steps, spread over those."""
    old, new = map(_asides, runs, scopes, divisors)
    return [
        step_change(StepTimes(old[stage]), StepTimes(new[stage]), stage.name.lower())
        for stage in old
        if stage in new
    ]


def _asides(run: Run, scope: Scope, divisor: float) -> dict[Stage, Column]:
    """Each one's time, scaled so that their mean is what they add to a step."""
    units = run.skeleton(scope.process).units
    asides = units.asides.take(units.asides.thread == scope.thread)
    asides = asides.take(scope.extents.index_of(asides.start_ns) != NONE)
    found = {}
    for stage in np.unique(asides.stage).tolist():
        ns = (asides.end_ns - asides.start_ns)[asides.stage == stage]
        found[Stage(stage)] = ns * len(ns) / scope.count / divisor
    return found
