"""What changed in time, and whether that is more than noise. `docs/diff.md` gives the reasons."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapeline.analysis.diff.breakdown import Members, group, ordered
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Breakdown, Part, TimeChange
from tapeline.analysis.diff.statistics import Estimate, estimate, student_t
from tapeline.analysis.diff.step_times import StepTimes
from tapeline.analysis.diff.timings import Timings, View
from tapeline.events import Column

LEAST_STEPS = 5
_FALSE_ALARMS = 0.05  # for a total
_FALSE_ALARMS_IN_ROWS = 0.01  # for all the other rows together
_LEAST_ROW_CHANGE = 0.01  # of the total

# How far reruns differ in ways that no single run shows, as a share of the time that both have.
DRIFT = 0.03
_ROW_DRIFT = 0.15
_LEAST_OPERATORS = 10  # to show that rows drift more than that

BUSY = 0.25  # the share of its time that a loop on a busy machine waits for a core
_CROWDING = 0.5  # how much slower a loop may compute, for each share of waits beyond that


def step_change(old: StepTimes, new: StepTimes, name: str = "step") -> TimeChange:
    """The change of the average step."""
    before, after = estimate(old.ns), estimate(new.ns)
    # Waits that may be the job's own are counted, and the interval also holds the other reading.
    counted = before.mean + old.doubtful_ns, after.mean + new.doubtful_ns
    uncrowded = before.mean / _crowding(old, new), after.mean / _crowding(new, old)
    return _total(name, before, after, [counted, (before.mean, after.mean), uncrowded])


def _crowding(run: StepTimes, other: StepTimes) -> float:
    """Neighbours also slow the computing between the waits, by way of the caches."""
    return 1 + _CROWDING * max(0, run.core_wait_share - other.core_wait_share - BUSY)


def device_change(runs: tuple[Timings, Timings]) -> TimeChange:
    """The change of the device's work in the average step."""
    old, new = (estimate(_in_step(run), run.steps) for run in runs)
    return _total("device work", old, new, [(old.mean, new.mean)])


def _in_step(run: Timings) -> Column:
    return np.sum([one.ns for one in run.series if View.STEP in one.piece.views], axis=0)


def _total(
    name: str, old: Estimate, new: Estimate, readings: list[tuple[float, float]]
) -> TimeChange:
    """A reading is a time before and after. The first is shown, and the interval holds them all."""
    before, after = readings[0]
    if min(old.batches, new.batches) < LEAST_STEPS:
        return _change(Part(name), before, after, None)
    # Of the ratio, so that no interval reaches down to no time at all.
    error = math.hypot(*(min(1, one.error / max(1, one.mean)) for one in (old, new)))
    multiple = student_t(_FALSE_ALARMS, old.batches + new.batches - 2)
    factor = math.exp(math.hypot(multiple * error, DRIFT))
    ratios = [max(1, second) / max(1, first) for first, second in readings]
    ends = min(ratios) / factor, max(ratios) * factor
    return _change(Part(name), before, after, (max(1, before) * (ratio - 1) for ratio in ends))


class _Row(NamedTuple):
    part: Part
    old: Estimate
    new: Estimate
    sampling_ns: float  # how far samples may have put it wrong


def breakdown(
    total: TimeChange, runs: tuple[Timings, Timings], matching: Matching
) -> Breakdown[TimeChange]:
    tables = _rows(runs, matching)
    (whole,) = tables.pop("total")
    least_ns, batches = _LEAST_ROW_CHANGE * whole.old.mean, (whole.old.batches, whole.new.batches)
    # Every row that is large enough to be called a change is one more chance of a false alarm.
    chances = sum(
        max(row.old.mean, row.new.mean) > least_ns for rows in tables.values() for row in rows
    )
    multiple = student_t(_FALSE_ALARMS_IN_ROWS / max(1, chances), max(1, sum(batches) - 2))
    drift = max(_ROW_DRIFT, math.expm1(min(10, multiple * _scatter(tables["operators"], least_ns))))

    def change(row: _Row) -> TimeChange:
        before, after = row.old.mean, row.new.mean
        within = multiple * math.hypot(row.old.error, row.new.error)
        margin = math.hypot(within, drift * max(0, min(before, after))) + row.sampling_ns
        low, high = (after - before + sign * max(margin, least_ns) for sign in (-1, 1))
        # A part cannot lose more time than it had.
        interval = max(low, min(0, after) - before), high
        return _change(row.part, before, after, interval if min(batches) >= LEAST_STEPS else None)

    changes = {
        table: [change(row) for row in rows if max(row.old.mean, row.new.mean) >= 1]
        for table, rows in tables.items()
    }
    return ordered({**changes, "total": [total]}, matching, lambda row: row.change_ns)


def _rows(runs: tuple[Timings, Timings], matching: Matching) -> dict[str, list[_Row]]:
    columns = [np.array([one.ns for one in run.series]) for run in runs]
    # Samples gather where the scheduler stops a thread.
    misplaced = [
        run.mean(ns)
        * [one.running * one.piece.is_sampled for one in run.series]
        * run.core_wait_share
        / 2
        for run, ns in zip(runs, columns, strict=True)
    ]

    def row(part: Part, members: Members, is_sampled: bool) -> _Row:
        old, new = (estimate(columns[n][members[n]].sum(0), runs[n].steps) for n in (0, 1))
        sampling_ns = 2 * max(run.sample_ns for run in runs)
        sampling_ns += sum(misplaced[n][members[n]].sum() for n in (0, 1))
        return _Row(part, old, new, is_sampled * sampling_ns)

    tables = group([[one.piece for one in run.series] for run in runs], matching, "total")
    return {
        table: [row(*one, is_sampled=table in ("modules", "lines")) for one in parts.items()]
        for table, parts in tables.items()
    }


def _scatter(operators: list[_Row], least_ns: float) -> float:
    """How unequally most operators changed, as a deviation. A change in all alike is none."""
    large = [row for row in operators if min(row.old.mean, row.new.mean) > max(0, least_ns)]
    if len(large) < _LEAST_OPERATORS:
        return 0
    changes = np.log([row.new.mean / row.old.mean for row in large])
    return 1.4826 * float(np.median(np.abs(changes - np.median(changes))))


def _change(
    part: Part, before: float, after: float, interval: Iterable[float] | None
) -> TimeChange:
    low, high = (None, None) if interval is None else map(round, interval)
    verdict = "unknown"
    if low is not None and high is not None:
        verdict = "slower" if low > 0 else "faster" if high < 0 else "noise"
    return TimeChange(
        **vars(part),
        before_ns=round(before),
        after_ns=round(after),
        change_ns=round(after) - round(before),
        low_ns=low,
        high_ns=high,
        verdict=verdict,
    )
