"""What changes over time: counters, marks and steps, in a bounded size."""

import math
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import scopes
from tapeline.analysis.time.step_parts import parts_of
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.model.account.entries import PARTS
from tapeline.model.run import Run
from tapeline.model.units import Loop

_MARKS = 20_000
_STEPS = 20_000


@dataclass(frozen=True)
class CounterCurve:
    process: int
    name: str
    is_bytes: bool
    time_ns: Column
    values: list[float | None]  # None where it was not finite
    is_thinned: bool


@dataclass(frozen=True)
class Mark:
    process: int
    time_ns: int
    name: str
    args: str | None


@dataclass(frozen=True)
class StepBar:
    """One step, or the mean of `count` neighbours."""

    process: int
    step: int
    count: int
    start_ns: int
    end_ns: int
    dur_ns: int
    warm_up: bool
    parts_ns: dict[str, int]


def _extremes(values: Column, count: int) -> Column:
    """About `count` rows: the first, the last, and the highest and lowest of each stretch."""
    if len(values) <= count:
        return np.arange(len(values))
    width = math.ceil(2 * len(values) / count)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    firsts = np.arange(len(stretches)) * width
    rows = [[0, len(values) - 1], firsts + stretches.argmax(1), firsts + stretches.argmin(1)]
    return np.unique(np.concatenate(rows))


def counter_curves(run: Run, most: int, points: int) -> tuple[list[CounterCurve], int]:
    """The first `most` counters, resident memory among them, and how many there are."""
    labels, everything = run.events.labels, run.events.points
    names: dict[tuple[str, str], int] = {}
    number = np.array(
        [
            names.setdefault((label.kind, label.name), len(names))
            if label.kind in (Kind.COUNTER, Kind.RESIDENT)
            else NONE
            for label in labels
        ]
    )
    values = everything.take((number[everything.label] != NONE) & _are_selected(run))
    process = run.glossary.process_of_thread[values.thread].astype(np.int64)
    key = process << 32 | number[values.label]
    order = np.lexsort((values.time_ns, key))
    series = list(nesting.runs(key[order]))
    found = []
    for one, part in series[:most]:
        rows = order[part]
        each = points // min(len(series), most)
        kept = rows[_extremes(np.nan_to_num(values.value[rows]), each)]
        label = labels[values.label[rows[0]]]
        finite = [v if math.isfinite(v) else None for v in values.value[kept].tolist()]
        is_resident, is_thinned = label.kind == Kind.RESIDENT, len(kept) < len(rows)
        name = "resident" if is_resident else label.name
        found.append(
            CounterCurve(one >> 32, name, is_resident, values.time_ns[kept], finite, is_thinned)
        )
    return found, len(series)


def _are_selected(run: Run) -> Column:
    """Whether each point is of a process that the page is about."""
    return np.isin(run.glossary.process_of_thread[run.events.points.thread], run.processes)


def marks_of(run: Run) -> tuple[list[Mark], int]:
    """Evenly chosen if they are many, and how many there are."""
    labels, points = run.events.labels, run.events.points
    rows = np.flatnonzero(labels.are(Kind.MARK)[points.label] & _are_selected(run))
    rows = rows[np.argsort(points.time_ns[rows], kind="stable")]
    kept = points.take(rows[:: max(1, math.ceil(len(rows) / _MARKS))])
    process = run.glossary.process_of_thread[kept.thread]
    columns = zip(process.tolist(), kept.time_ns.tolist(), kept.label.tolist(), strict=True)
    return [Mark(p, ns, labels[one].name, labels[one].args) for p, ns, one in columns], len(rows)


def step_bars(run: Run) -> list[StepBar]:
    width = max(1, math.ceil(sum(len(loop.numbers) for loop in run.loops) / _STEPS))
    found = []
    for loop in run.loops:
        parts = parts_of(run, loop)
        found += [_bar(loop, parts, rows) for _, rows in nesting.runs(loop.numbers // width)]
    return found


def notable_steps(run: Run) -> tuple[StepBar | None, StepBar | None]:
    """The main loop's median step past warm-up, and its slowest."""
    scope = scopes(run)[0]
    if not (loop := scope.loop):
        return None, None
    by_length = np.argsort(scope.lengths, kind="stable")
    rows = loop.steps.start.searchsorted(scope.extents.start[by_length[[scope.count // 2, -1]]])
    typical, slowest = (_bar(loop, parts_of(run, loop), slice(row, row + 1)) for row in rows)
    return typical, slowest


def _bar(loop: Loop, parts: dict[str, Column], rows: slice) -> StepBar:
    start, end = loop.steps.take(rows)
    return StepBar(
        loop.process,
        step=int(loop.numbers[rows.start]),
        count=len(start),
        start_ns=int(start[0]),
        end_ns=int(end[-1]),
        dur_ns=round(sum(parts[part][rows].mean() for part in PARTS)),
        warm_up=bool(loop.is_warm_up[rows].all()),
        parts_ns={part: round(parts[part][rows].mean()) for part in PARTS},
    )
