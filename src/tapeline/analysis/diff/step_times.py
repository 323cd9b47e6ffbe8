"""How long each of a run's steps took, on whichever of the host and the device set the pace."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tapeline.analysis.diff.core_waits import core_waits
from tapeline.analysis.scope import Scope
from tapeline.analysis.time.kinds import pace_of
from tapeline.events import Column
from tapeline.model.run import Run


@dataclass(frozen=True)
class StepTimes:
    ns: Column  # of each step past warm-up, less its waits for a core
    paced_by: str = "host"
    core_wait_ns: float | None = None  # taken off the average step; None if it is not known
    doubtful_ns: float = 0  # the part of that which a quiet machine might not have saved

    def divided(self, by: float) -> Self:
        wait_ns = None if self.core_wait_ns is None else self.core_wait_ns / by
        return replace(
            self, ns=self.ns / by, core_wait_ns=wait_ns, doubtful_ns=self.doubtful_ns / by
        )

    @property
    def left_out_ns(self) -> float:
        """The waits that surely are the machine's doing, and so count in no figure."""
        return (self.core_wait_ns or 0) - self.doubtful_ns

    @property
    def core_wait_share(self) -> float:
        """Of the step, before they were taken off."""
        wait_ns = self.core_wait_ns or 0
        return wait_ns / max(1, float(self.ns.mean()) + wait_ns)


def step_times(run: Run, scope: Scope) -> StepTimes:
    pace, host_ns, waits = pace_of(run, scope.process), scope.lengths, core_waits(run, scope)
    if pace and scope.loop and pace.sets_pace(scope):
        return StepTimes(pace.lengths(scope), "device", 0 if waits else None)

    wait_ns, doubtful = waits or (np.zeros(len(host_ns)), 0)
    if pace and (busy_ns := scope.by_unit(pace.busy.within(scope.times))).any():
        # While the loop waits the device works on, so a wait may have cost the step nothing.
        wait_ns, doubtful = np.minimum(wait_ns, host_ns - busy_ns), 1
    per_step = float(wait_ns.sum()) / scope.count
    return StepTimes(
        host_ns - wait_ns, core_wait_ns=per_step if waits else None, doubtful_ns=per_step * doubtful
    )
