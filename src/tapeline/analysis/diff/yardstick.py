"""How quick the machine was, by the operators that do the same work in both runs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.statistics import weighted_median
from tapeline.analysis.diff.timings import Series, Timings, View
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
    found: tuple[dict[Hashable, Series], ...] = ({}, {})
    for side, run in enumerate(runs):
        for one in run.series:
            piece = one.piece
            line = matching.line(side, piece.file, piece.line)
            module = matching.modules(side, piece.model, piece.module)[-1:]
            found[side][piece.views, piece.phase, piece.name, *line, *module] = one
    pairs = ((a, found[1].get(key)) for key, a in found[0].items())
    return [(a, b) for a, b in pairs if a.work and b and b.work and a.work.is_same(b.work)]


def _weights(names: list[str | None], usual: Column) -> Column:
    """Long pieces count for more, but no one operator or place can outvote the others."""
    time: dict[str | None, float] = defaultdict(float)
    roots: dict[str | None, float] = defaultdict(float)
    for name, ns in zip(names, usual.tolist(), strict=True):
        time[name] += ns
        roots[name] += ns**0.5
    weights = np.sqrt(usual) * np.array([time[name] ** 0.5 / roots[name] for name in names])
    return np.minimum(weights, np.sort(weights)[-_LEAST_PIECES])
