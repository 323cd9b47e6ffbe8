"""How long each of a run's steps took, on whichever of the host and the device set the pace."""

from dataclasses import dataclass

import numpy as np

from tapeline.analysis.device.work import Work, device_of
from tapeline.analysis.diff.core_waits import core_waits
from tapeline.analysis.scope import Scope
from tapeline.events import Column
from tapeline.events.nesting import Intervals
from tapeline.model.run import Run
from tapeline.model.units import Loop

# Either says that the device sets the pace.
_DEVICE_BUSY = 0.9  # the share of its steps in which it works
_DEVICE_BEHIND = 1.03  # its steps over the host's


@dataclass(frozen=True)
class StepTimes:
    ns: Column  # of each step past warm-up, less its waits for a core
    paced_by: str = "host"
    core_wait_ns: float | None = None  # taken off the average step; None if it is not known
    doubtful_ns: float = 0  # the part of that which a quiet machine might not have saved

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
    work = device_of(run, scope.process).work
    busy = Intervals.merged(work.start_ns, work.end_ns)
    host_ns = scope.times.end - scope.times.start
    waits = core_waits(run, scope)
    if scope.loop and len(work):
        steps = _device_steps(run, scope.loop, work)
        ns = steps.end - steps.start
        is_busy = busy.within(steps).sum() >= _DEVICE_BUSY * steps.ns
        if ns.any() and (is_busy or ns.mean() > _DEVICE_BEHIND * host_ns.mean()):
            return StepTimes(ns, "device", 0 if waits else None)

    wait_ns, doubtful = waits or (np.zeros(len(host_ns)), 0)
    if (busy_ns := busy.within(scope.times)).any():
        # While the loop waits the device works on, so a wait may have cost the step nothing.
        wait_ns, doubtful = np.minimum(wait_ns, host_ns - busy_ns), 1
    ns = host_ns - wait_ns
    per_step = float(wait_ns.sum()) / scope.count
    return StepTimes(
        ns if scope.loop else ns.sum(keepdims=True),
        core_wait_ns=per_step if waits else None,
        doubtful_ns=per_step * doubtful,
    )


def _device_steps(run: Run, loop: Loop, work: Work) -> Intervals:
    """Past warm-up. Each ends when the work that it queued is done, and there the next begins."""
    rows = run.skeleton(loop.process).units.rows_of(loop)
    work = work.take((work.unit >= rows.start) & (work.unit < rows.stop))
    step = work.unit - rows.start
    host_start, host_end = loop.steps
    end = host_end.copy()
    np.maximum.at(end, step, work.end_ns)
    end = np.maximum.accumulate(end)
    # After a hole in the recording, the device may still be at work that is not in the trace.
    first_work = end.copy()
    np.minimum.at(first_work, step, work.start_ns)
    start = np.where(first_work < end, first_work, host_start)
    follows = np.append(False, host_start[1:] == host_end[:-1])
    previous_end = np.append(host_start[0], end[:-1])
    start = np.where(follows, previous_end, np.maximum(start, previous_end))
    # A recording that stops while the device is behind lacks the work of its last steps.
    is_kept = ~loop.is_warm_up & (end > start)
    is_kept[: step.max(initial=0)] = ~loop.is_warm_up[: step.max(initial=0)]
    return Intervals(start[is_kept], end[is_kept])
