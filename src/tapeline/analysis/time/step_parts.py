"""What each unit of work's time was for."""

from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.events.sums import Sums
from tapeline.model.account.entries import PARTS, Part, is_measured
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop
from tapeline.model.window import Need, Window


@dataclass(frozen=True)
class PartsOfUnits(Reduction[Sums, dict[str, Column]]):
    """Each unit's time in each of `PARTS`, which add up to it; and `compile`, within `other`."""

    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Sums:
        entries = window.account
        ns = entries.elapsed_ns * is_measured(entries.reason)
        return Sums({"unit": entries.unit, "part": entries.part}, ns=ns)

    def finish(self, partial: Sums, skeleton: Skeleton) -> dict[str, Column]:
        units, is_in = skeleton.units, partial["unit"] != NONE
        ns = np.zeros((len(Part), len(units)), np.int64)
        ns[partial["part"][is_in], partial["unit"][is_in]] = partial["ns"][is_in]
        parts = {part.name.lower(): ns[part] for part in Part}
        # A unit also waits while no thread is working for it.
        named = sum(parts[part] for part in PARTS if part != "other")
        return parts | {"other": units.end_ns - units.start_ns - named}


def parts_of(run: Run, loop: Loop) -> dict[str, Column]:
    """For each of the loop's steps."""
    rows = run.skeleton(loop.process).units.rows_of(loop)
    return {part: ns[rows] for part, ns in run.result(PartsOfUnits(), loop.process).items()}


def mean_parts(run: Run, scope: Scope) -> dict[str, int]:
    if not scope.loop:
        return {}
    parts = parts_of(run, scope.loop)
    return {part: round(parts[part][~scope.loop.is_warm_up].mean()) for part in PARTS}
