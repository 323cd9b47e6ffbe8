"""What each unit of work's time was for."""

from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.events.sums import Sums, add_up
from tapeline.model.account.entries import PARTS, Part, is_measured
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop, Stage, Units
from tapeline.model.window import Need, Window


@dataclass(frozen=True)
class PartsOfUnits(Reduction[Sums, dict[str, Column]]):
    """Each unit's time in each of `PARTS`, as measured. They add up to it, less its asides.

    `compile` is within `other`, and `recording_PART` is what recording cost within each part.
    """

    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Sums:
        entries = window.measured_account
        counts = is_measured(entries.reason)
        return Sums(
            {"unit": entries.unit, "part": entries.part},
            ns=entries.elapsed_ns * counts,
            recording_ns=entries.elapsed_recording_ns * counts,
        )

    def finish(self, partial: Sums, skeleton: Skeleton) -> dict[str, Column]:
        units, is_in = skeleton.units, partial["unit"] != NONE

        def by_part(measure: str) -> dict[str, Column]:
            ns = np.zeros((len(Part), len(units)), np.int64)
            ns[partial["part"][is_in], partial["unit"][is_in]] = partial[measure][is_in]
            return {part.name.lower(): ns[part] for part in Part}

        parts, recording = by_part("ns"), by_part("recording_ns")
        recording["other"] = recording["other"] + recording["compile"]
        # A unit also waits while no thread is working for it.
        parts["other"] = units.own_ns - sum(parts[part] for part in PARTS if part != "other")
        return parts | {f"recording_{part}": recording[part] for part in PARTS}


def parts_of(run: Run, loop: Loop) -> dict[str, Column]:
    """For each of the loop's steps."""
    rows = run.skeleton(loop.process).units.rows_of(loop)
    return {part: ns[rows] for part, ns in run.result(PartsOfUnits(), loop.process).items()}


def parts_in(run: Run, scope: Scope) -> dict[str, Column]:
    """For each of the scope's units."""
    assert scope.series
    parts = run.result(PartsOfUnits(), scope.process)
    return {part: ns[scope.series.units] for part, ns in parts.items()}


def mean_parts(run: Run, scope: Scope) -> dict[str, int]:
    """As measured."""
    parts = parts_in(run, scope) if scope.series else {}
    return {part: round(parts[part].mean()) for part in PARTS if parts}


def asides_in_steps(units: Units, stage: Stage) -> Column:
    """For each step, its time in asides of one stage."""
    unit = np.flatnonzero(units.asides.stage == stage) + units.step_count
    unit = unit[units.step_of(unit) != NONE]
    return add_up(units.step_of(unit), units.own_ns[unit], units.step_count)
