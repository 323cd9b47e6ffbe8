"""How quick the machine was, by the operators that do the same work in both runs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.statistics import weighted_median
from tapeline.analysis.diff.timings import Series, Timings, View, Work
from tapeline.trace.events import Column

_LEAST_PIECES = 3
_LEAST_SHARE = 0.02  # of the time that a machine can slow


@dataclass(frozen=True)
class Yardstick:
    slowness: tuple[Column, Column]  # of each run's columns; the first run's average is 1
    ratio: float
    spread: float  # how far the pieces' own ratios lie from that, as a deviation of logarithms


def yardstick(runs: tuple[Timings, Timings], matching: Matching) -> Yardstick | None:
    pairs = [
        (a, b)
        for a, b in _same_work(runs, matching)
        if min(np.quantile(a.ns, 0.1), np.quantile(b.ns, 0.1)) > 0
    ]
    # What a named range does is not known, so ranges serve only where operators cannot.
    operators = [(a, b) for a, b in pairs if View.STEP in a.piece.views]
    return _measured_by(operators, runs) or _measured_by(pairs, runs)


def _measured_by(
    pairs: list[tuple[Series, Series]], runs: tuple[Timings, Timings]
) -> Yardstick | None:
    if len(pairs) < _LEAST_PIECES:
        return None
    ns = [np.array([pair[side].ns for pair in pairs]) for side in (0, 1)]
    usual = np.median(ns[0], axis=1)
    in_step = [one for one in runs[0].series if View.STEP in one.piece.views]
    if usual.sum() < _LEAST_SHARE * sum(np.median(one.ns) * sum(one.pace) for one in in_step):
        return None
    weights = _weights([a.piece.name for a, _ in pairs], usual)
    slowness = [weighted_median(one / usual[:, None], weights).clip(0.01) for one in ns]
    levels = [run.mean(one) for run, one in zip(runs, slowness, strict=True)]
    own = np.log(np.median(ns[1] / slowness[1], axis=1) / np.median(ns[0] / slowness[0], axis=1))
    return Yardstick(
        (slowness[0] / levels[0], slowness[1] / levels[0]),
        float(levels[1] / levels[0]),
        1.4826 * float(weighted_median(np.abs(own), weights)),
    )


def _same_work(runs: tuple[Timings, Timings], matching: Matching) -> list[tuple[Series, Series]]:
    old, new = (_by_key(run, side, matching) for side, run in enumerate(runs))
    pairs = ((a, new[key]) for key, a in old.items() if key in new)
    return [(a, b) for a, b in pairs if a.work and b.work and a.work.is_same(b.work)]


def _by_key(run: Timings, side: int, matching: Matching) -> dict[Hashable, Series]:
    found: dict[Hashable, Series] = {}
    for one in run.series:
        piece, work = one.piece, one.work
        if not work:
            continue
        line = matching.line(side, piece.file, piece.line)
        module = matching.modules(side, piece.model, piece.module)[-1:]
        key = piece.views, piece.phase, piece.name, *line, *module
        if (twin := found.get(key)) and twin.work:
            both = Work(work[0] + twin.work[0], work.inputs | twin.work.inputs)
            one = one._replace(ns=one.ns + twin.ns, work=both)
        found[key] = one
    return found


def _weights(names: list[str | None], usual: Column) -> Column:
    """Long pieces count for more, but no one operator or place can outvote the others."""
    time: dict[str | None, float] = defaultdict(float)
    roots: dict[str | None, float] = defaultdict(float)
    for name, ns in zip(names, usual.tolist(), strict=True):
        time[name] += ns
        roots[name] += ns**0.5
    weights = np.sqrt(usual) * np.array([time[name] ** 0.5 / roots[name] for name in names])
    return np.minimum(weights, np.sort(weights)[-_LEAST_PIECES])
