"""A loop's steps in full and those that were only timed, as one sequence."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Flags, Int32s, Int64s, Points
from tapeline.events.nesting import Intervals
from tapeline.model.sorting import SLOW_AT_FIRST, declared_items
from tapeline.model.timed import TimedSteps
from tapeline.model.units import Loop, Steps

_SLOW = 2.5  # times the median
_LEAST_EXCESS_NS = 20_000_000


@dataclass
class AllSteps(TimedSteps):
    """In order of time."""

    row: Int32s  # among the loop's steps in full, or NONE
    sort: Int32s  # indexes the loop's; NONE where the steps in full around it do not tell
    items: Int64s  # 0 where that is not known
    own_ns: Int64s  # less its asides
    is_warm_up: Flags
    is_kept: Flags  # it is one step, and the trace has all that was recorded of it

    @property
    def is_in_full(self) -> Column:
        return np.not_equal(self.row, NONE)

    def counted(self, sort: int, selected: Intervals) -> "AllSteps":
        """Those that say how long a step of one sort takes."""
        is_chosen = (self.sort == sort) & self.is_kept
        is_chosen &= selected.within(self.times) == self.end_ns - self.start_ns
        is_warm = is_chosen & ~self.is_warm_up
        return self.take(is_warm if is_warm.any() else is_chosen)


def all_steps_of(
    loop: Steps, declared: Points, compiling: Intervals, asides: Intervals, dropped: Intervals
) -> AllSteps:
    found = AllSteps.of(len(loop.timed), **vars(loop.timed), row=NONE, sort=NONE)
    found.items = declared_items(found.times, declared)
    found.is_kept = (found.step_count == 1) & (dropped.within(found.times) == 0)
    has_compiled = compiling.without(asides).within(found.times) > 0
    found.is_warm_up = has_compiled & (found.step_count == 1)
    if isinstance(loop, Loop):
        found = _with_steps_in_full(found, loop)
    found.own_ns = found.end_ns - found.start_ns - asides.within(found.times)
    if len(loop.timed) and found.number[0] == 0:
        found.is_warm_up |= _still_cold(found)
    return found


def _with_steps_in_full(timed: AllSteps, loop: Loop) -> AllSteps:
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
        is_kept=True,
    )
    found = AllSteps.joined([in_full, timed])
    return found.take(np.argsort(found.start_ns, kind="stable"))


def _still_cold(steps: AllSteps) -> Column:
    """As for steps in full: the first, and the slow ones straight after it."""
    ns = steps.own_ns // steps.step_count
    is_slow = ns > SLOW_AT_FIRST * np.median(ns)
    is_slow[0] = True
    is_slow = np.where(steps.is_in_full, steps.is_warm_up, is_slow)
    return np.logical_and.accumulate(is_slow & (steps.step_count == 1))


def are_slow(ns: Column) -> Column:
    """Far beyond the usual step, and beyond noise."""
    usual = np.median(ns)
    spread = np.median(np.abs(ns - usual))
    return np.greater(ns, usual + max((_SLOW - 1) * usual, 8 * spread, _LEAST_EXCESS_NS))


def flukes_of(steps: AllSteps, loop: Loop) -> Column:
    """For each step in full, whether it is a slow one of a kind too rare to be due among them.

    It would stand for all the timed steps around it, and one stall would then be in every figure.
    """
    found = np.zeros(len(loop.numbers), bool)
    for sort in range(len(loop.sorts)):
        mine = steps.take((steps.sort == sort) & steps.is_kept & ~steps.is_warm_up)
        if (in_full := mine.is_in_full).any() and not in_full.all():
            is_slow = are_slow(mine.own_ns)
            # Recording can make a step of tiny operators several times as long.
            is_fluke = is_slow[in_full] & are_slow(mine.own_ns[in_full])
            if is_slow.mean() * in_full.sum() < 0.5:
                found[mine.row[in_full][is_fluke]] = True
    return found
