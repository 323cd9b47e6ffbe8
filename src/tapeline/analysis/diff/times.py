"""What changed in time, and whether that is more than noise. `docs/diff.md` gives the reasons."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tapeline.analysis.diff.breakdown import Members, group, ordered
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Breakdown, Machine, Part, TimeChange
from tapeline.analysis.diff.statistics import batch_means, student_t
from tapeline.analysis.diff.timings import Timings, View
from tapeline.analysis.diff.yardstick import yardstick
from tapeline.trace.events import Column

LEAST_STEPS = 5
_FALSE_ALARMS = 0.01  # for the step, and again for all the other rows together
_LEAST_CHANGE = 0.01  # of the step
_LEAST_SPREAD = 0.03


class Allowance(NamedTuple):
    """The factor by which a machine's speed may differ from one run to the next."""

    seen: float  # when the yardstick shows it
    unseen: float  # when there is no yardstick


HOST, DEVICE = Allowance(2.5, 1.3), Allowance(1.1, 1.1)


class _Side:
    """One run's pieces, as they would have been at the first run's average speed."""

    def __init__(self, run: Timings, slowness: Column) -> None:
        self.run = run
        ns = np.array([one.ns for one in run.series])
        slowed, unsure = np.array([one.pace for one in run.series], float).T
        # What may or may not depend on the machine is taken to depend on it by half.
        share = (slowed + unsure / 2)[:, None]
        self.evened = ns / (1 - share + share * slowness)
        self.measured, self.mean = run.mean(ns), run.mean(self.evened)
        self.exposed = self.mean * (slowed + unsure)
        self.doubt = np.abs(self.measured * unsure / 2 * (1 / run.mean(slowness) - 1))


class TimeComparison:
    def __init__(
        self, runs: tuple[Timings, Timings], matching: Matching, allowance: Allowance, name: str
    ) -> None:
        self._matching = matching
        self._groups = group([[one.piece for one in run.series] for run in runs], matching, name)
        self._is_judged = min(run.steps.sum() for run in runs) >= LEAST_STEPS
        slowness = [np.ones(len(run.steps)) for run in runs]
        if found := yardstick(runs, matching):
            discounted = float(np.clip(found.ratio, 1 / allowance.seen, allowance.seen))
            self.machine = Machine(found.ratio, discounted if self._is_judged else 1.0)
            if self._is_judged:
                slowness = [found.slowness[0], found.slowness[1] * discounted / found.ratio]
            self._spread, self._unseen = float(np.hypot(found.spread, _LEAST_SPREAD)), 1.0
        else:
            self.machine = Machine(None, 1.0)
            wander = max(map(_wander, runs))
            self._spread = _LEAST_SPREAD
            self._unseen = float(np.clip(wander**2, allowance.unseen, allowance.seen))
        self._sides = [_Side(run, one) for run, one in zip(runs, slowness, strict=True)]
        (self._whole,) = self._groups["total"].values()
        self._least_ns = _LEAST_CHANGE * self._sums("measured", self._whole)[0]

    def breakdown(self) -> Breakdown[TimeChange]:
        tables = {name: rows for name, rows in self._groups.items() if name != "total"}
        # Every row that is large enough to be called a change is one more chance of a false alarm.
        chances = sum(
            max(self._sums("mean", members)) > self._least_ns
            for rows in tables.values()
            for members in rows.values()
        )
        strict = self._multiples(_FALSE_ALARMS / max(1, chances))
        changes = {
            name: [
                self._change(part, members, strict, is_sampled=name in ("modules", "lines"))
                for part, members in rows.items()
                if max(self._sums("measured", members)) >= 1
            ]
            for name, rows in tables.items()
        }
        changes["total"] = [self.total()]
        return ordered(changes, self._matching, lambda row: row.change_ns)

    def total(self) -> TimeChange:
        (part,) = self._groups["total"]
        return self._change(part, self._whole, self._multiples(_FALSE_ALARMS), is_sampled=False)

    def _multiples(self, false_alarms: float) -> tuple[float, float]:
        """Of the error within runs, which is estimated from few batches, and of that between."""
        batches = min(batch_means(side.evened[0], side.run.steps).size for side in self._sides)
        return student_t(false_alarms, max(1, 2 * batches - 2)), student_t(false_alarms, 100)

    def _sums(self, column: str, members: Members) -> list[float]:
        pairs = zip(self._sides, members, strict=True)
        return [float(getattr(side, column)[rows].sum()) for side, rows in pairs]

    def _change(
        self, part: Part, members: Members, multiples: tuple[float, float], is_sampled: bool
    ) -> TimeChange:
        before, after = self._sums("measured", members)
        change = float(np.diff(self._sums("mean", members))[0])
        low = high = None
        verdict = "unknown"
        if self._is_judged:
            margin = np.hypot(
                multiples[0] * self._within(members), multiples[1] * self._between(members)
            )
            margin += self._sums("doubt", members)[1]
            margin += is_sampled * 2 * max(side.run.sample_ns for side in self._sides)
            margin = max(margin, self._least_ns)
            exposed = self._sums("exposed", members)[1]
            low = round(change - margin - exposed * (1 - 1 / self._unseen))
            high = round(change + margin + exposed * (self._unseen - 1))
            verdict = "slower" if low > 0 else "faster" if high < 0 else "noise"
        return TimeChange(
            **vars(part),
            before_ns=round(before),
            after_ns=round(after),
            change_ns=round(change),
            low_ns=low,
            high_ns=high,
            verdict=verdict,
        )

    def _within(self, members: Members) -> float:
        means = (
            batch_means(side.evened[rows].sum(0), side.run.steps)
            for side, rows in zip(self._sides, members, strict=True)
        )
        return float(np.sqrt(sum(one.var(ddof=1) / len(one) for one in means)))

    def _between(self, members: Members) -> float:
        """Each kind of operator feels a change of machine in its own way, everywhere at once."""
        by_name: dict[str | None, float] = defaultdict(float)
        for side, rows in zip(self._sides, members, strict=True):
            for row in rows:
                by_name[side.run.series[row].piece.name] += side.exposed[row] / 2
        return self._spread * float(np.linalg.norm(list(by_name.values())))


def _wander(run: Timings) -> float:
    """The factor between a run's quickest and slowest stretches."""
    step = np.sum([one.ns for one in run.series if View.STEP in one.piece.views], axis=0)
    means = batch_means(step, run.steps)
    return float(means.max() / max(1, means.min()))
