"""Steps as a device has them. The host may run ahead, and a step is over when its work is done."""

from functools import cached_property

import numpy as np

from tapeline.analysis.device.work import Work
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, Process
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.model.skeleton import recorded

# Either says that the device sets the pace.
_BUSY = 0.9  # the share of its steps in which it works
_BEHIND = 1.03  # its steps over the host's


class Pace:
    """Of some of a process's device work, which is not empty."""

    def __init__(self, work: Work, process: Process) -> None:
        self._work, self._process = work, process
        self.busy = Intervals.merged(work.start_ns, work.end_ns)

    @cached_property
    def _queue(self) -> tuple[Column, Column]:
        """Times of launches, and when all up to each was done."""
        work = self._work
        known = work.take((work.launch_ns != NONE) | work.is_backlog)
        launch_ns = np.where(known.is_backlog, -EVER, known.launch_ns)
        resumed_ns, freed_ns = self._unrecorded_backlogs(known.take(~known.is_backlog))
        launch_ns, end_ns = np.append(launch_ns, resumed_ns - 1), np.append(known.end_ns, freed_ns)
        order = np.argsort(launch_ns, kind="stable")
        return launch_ns[order], np.maximum.accumulate(end_ns[order])

    def _unrecorded_backlogs(self, work: Work) -> tuple[Column, Column]:
        """Where a recording resumes, its first work can wait behind some that it does not have."""
        resumed_ns = recorded(self._process).start[0 if self._begins_late else 1 :]
        work = work.take(np.argsort(work.launch_ns, kind="stable"))
        first = work.launch_ns.searchsorted(resumed_ns)
        resumed_ns, first = resumed_ns[first < len(work)], first[first < len(work)]
        start_ns = np.minimum.accumulate(work.start_ns[::-1])[::-1][first]
        has_waited = start_ns - work.queued_ns[first] > work.queued_ns[first] - resumed_ns
        return resumed_ns[has_waited], start_ns[has_waited]

    @property
    def _begins_late(self) -> bool:
        return any(since < self._process.start_ns for since, _ in self._process.gaps)

    def done_by(self, times: Column) -> Column:
        """When all the work that was launched before each time had ended."""
        launch_ns, done_ns = self._queue
        return at(done_ns, launch_ns.searchsorted(times) - 1, NONE)

    def follows(self, times: Intervals) -> Intervals:
        """When the device got to each of these times of the host's."""
        return Intervals(*(np.maximum(edge, self.done_by(edge)) for edge in times))

    def lengths(self, scope: Scope) -> Column:
        """Of the scope's units. A recording that stops while it is behind lacks the last ones."""
        start, end = self.follows(scope.times)
        ns = scope.by_unit(end - start)
        return ns[: np.flatnonzero(ns).max(initial=-1) + 1]

    def idle_ns(self, scope: Scope) -> Column:
        """In each of those."""
        times = self.follows(scope.times)
        idle_ns = scope.by_unit(times.end - times.start - self.busy.within(times))
        return idle_ns[: len(self.lengths(scope))]

    def is_behind(self, scope: Scope) -> bool:
        ns = self.lengths(scope)
        return bool(len(ns) and ns.mean() > _BEHIND * scope.step_ns)

    def sets_pace(self, scope: Scope) -> bool:
        ns = self.lengths(scope)
        is_busy = len(ns) and self.idle_ns(scope).sum() <= (1 - _BUSY) * ns.sum()
        return bool(is_busy) or self.is_behind(scope)
