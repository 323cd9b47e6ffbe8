"""A loop's steps in full and those that were only timed, as one sequence."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Flags, Int32s, Int64s, Points
from tapeline.events.nesting import Intervals, at
from tapeline.model.sorting import SLOW_AT_FIRST, declared_items
from tapeline.model.timed import TimedSteps
from tapeline.model.units import Loop, Steps


@dataclass
class AllSteps(TimedSteps):
    """In order of time."""

    row: Int32s  # among the loop's steps in full, or NONE
    sort: Int32s  # indexes the loop's; NONE where the steps in full around it do not tell
    items: Int64s  # 0 where that is not known
    is_warm_up: Flags

    @property
    def is_in_full(self) -> Column:
        return np.not_equal(self.row, NONE)


def all_steps_of(loop: Steps, declared: Points, compiling: Intervals) -> AllSteps:
    timed = AllSteps.of(len(loop.timed), **vars(loop.timed), row=NONE, sort=NONE)
    timed.items = declared_items(timed.times, declared)
    timed.is_warm_up = (compiling.within(timed.times) > 0) & (timed.step_count == 1)
    if not isinstance(loop, Loop):
        return timed
    after = loop.steps.start.searchsorted(timed.start_ns)
    earlier, later = (loop.sort.take(rows, mode="clip") for rows in (after - 1, after))
    timed.sort[:] = np.where(earlier == later, earlier, NONE)
    in_full = AllSteps.of(
        number=loop.numbers,
        step_count=1,
        start_ns=loop.steps.start,
        end_ns=loop.steps.end,
        row=np.arange(len(loop.numbers)),
        sort=loop.sort,
        items=loop.items,
        is_warm_up=loop.is_warm_up,
    )
    found = AllSteps.joined([in_full, timed])
    found = found.take(np.argsort(found.start_ns, kind="stable"))
    if len(timed) and found.number[0] == 0:
        found.is_warm_up |= _still_cold(found, loop)
    return found


def _still_cold(steps: AllSteps, loop: Loop) -> Column:
    """As for steps in full: the first, and the slow ones straight after it."""
    ns = (steps.end_ns - steps.start_ns) // steps.step_count
    is_slow = ns > SLOW_AT_FIRST * np.median(ns)
    is_slow[0] = True
    is_slow = np.where(steps.is_in_full, at(loop.is_warm_up, steps.row), is_slow)
    return np.logical_and.accumulate(is_slow & (steps.step_count == 1))
