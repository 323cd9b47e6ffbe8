"""What changes over time: memory by role, counters, marks and steps, in a bounded size."""

import math
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.memory import Alive, Heap, peak_of
from tapeline.analysis.scope import scopes
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.model.steps import PARTS
from tapeline.model.tables import Tables
from tapeline.schema.layout import Role

_MARKS = 20_000
_STEPS = 20_000


@dataclass(frozen=True)
class HeapCurve:
    """The exact bytes alive at each of some moments, of which one is the peak."""

    process: int
    peak: Alive
    time_ns: Column
    by_role: dict[str, Column]
    is_thinned: bool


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


def heap_curve(tables: Tables, heap: Heap, points: int) -> HeapCurve:
    process = tables.events.processes[heap.process]
    is_freed = heap.freed != NONE
    made, freed = heap.made.clip(process.start_ns), heap.freed[is_freed]
    is_thinned = len(made) + len(freed) > points
    moments = [made, freed]
    if is_thinned:
        # The grid catches frees that no allocation follows.
        grid = np.linspace(made[0], process.end_ns, points // 4).astype(np.int64)
        moments = [made[_extremes(heap.totals(), points * 3 // 4)], grid]
    times = np.unique(np.concatenate(moments))
    roles = tables.roles[heap.first_row : heap.first_row + len(made)]
    changes = np.zeros((len(Role), len(times) + 1), np.int64)
    np.add.at(changes, (roles, np.searchsorted(times, made)), heap.bytes)
    np.subtract.at(changes, (roles[is_freed], np.searchsorted(times, freed)), heap.bytes[is_freed])
    alive = changes.cumsum(axis=1)[:, :-1]
    by_role = {role.name.lower(): alive[role] for role in Role if alive[role].any()}
    return HeapCurve(heap.process, peak_of(tables, heap), times, by_role, is_thinned)


def _extremes(values: Column, count: int) -> Column:
    """About `count` rows: the first, the last, and the highest and lowest of each stretch."""
    if len(values) <= count:
        return np.arange(len(values))
    width = math.ceil(2 * len(values) / count)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    firsts = np.arange(len(stretches)) * width
    rows = [[0, len(values) - 1], firsts + stretches.argmax(1), firsts + stretches.argmin(1)]
    return np.unique(np.concatenate(rows))


def counter_curves(tables: Tables, most: int, points: int) -> tuple[list[CounterCurve], int]:
    """The first `most` counters, resident memory among them, and how many there are."""
    labels, everything = tables.events.labels, tables.events.points
    names: dict[tuple[str, str], int] = {}
    number = np.array(
        [
            names.setdefault(label[:2], len(names))
            if label.kind in (Kind.COUNTER, Kind.RESIDENT)
            else NONE
            for label in labels
        ]
    )
    values = everything.take(number[everything.label] != NONE)
    process = tables.structure.process_of_thread[values.thread].astype(np.int64)
    key = process << 32 | number[values.label]
    order = np.lexsort((values.time_ns, key))
    series = list(nesting.runs(key[order]))
    found = []
    for one, part in series[:most]:
        rows = order[part]
        each = points // min(len(series), most)
        kept = rows[_extremes(np.nan_to_num(values.value[rows]), each)]
        kind, name = labels[values.label[rows[0]]][:2]
        finite = [v if math.isfinite(v) else None for v in values.value[kept].tolist()]
        is_resident, is_thinned = kind == Kind.RESIDENT, len(kept) < len(rows)
        name = "resident" if is_resident else name
        found.append(
            CounterCurve(one >> 32, name, is_resident, values.time_ns[kept], finite, is_thinned)
        )
    return found, len(series)


def marks_of(tables: Tables) -> tuple[list[Mark], int]:
    """Evenly chosen if they are many, and how many there are."""
    labels, points = tables.events.labels, tables.events.points
    rows = np.flatnonzero(labels.are(Kind.MARK)[points.label])
    rows = rows[np.argsort(points.time_ns[rows], kind="stable")]
    kept = points.take(rows[:: max(1, math.ceil(len(rows) / _MARKS))])
    process = tables.structure.process_of_thread[kept.thread]
    columns = zip(process.tolist(), kept.time_ns.tolist(), kept.label.tolist(), strict=True)
    return [Mark(p, ns, labels[one].name, labels[one].args) for p, ns, one in columns], len(rows)


def step_bars(tables: Tables) -> list[StepBar]:
    count = sum(len(loop.is_warm_up) for loop in tables.steps.loops.values())
    width = max(1, math.ceil(count / _STEPS))
    return _bars(tables, f"group by process, step // {width} order by process, first")


def notable_steps(tables: Tables) -> tuple[StepBar | None, StepBar | None]:
    """The main process's median step past warm-up, and its slowest."""
    scope = scopes(tables)[0]
    if not scope.loop:
        return None, None
    by_length = f"""where process = {scope.process} and not warm_up
        group by process, step order by max(dur_ns), step limit 1"""
    typical, slowest = (
        _bars(tables, f"{by_length} offset {rank}")[0]
        for rank in (scope.count // 2, scope.count - 1)
    )
    return typical, slowest


def _bars(tables: Tables, clauses: str) -> list[StepBar]:
    means = ", ".join(f"round(avg({part}_ns))::bigint" for part in PARTS)
    rows = tables.rows(f"""
        select process, min(step) as first, count(*), min(start_ns), max(start_ns + dur_ns),
            round(avg(dur_ns))::bigint, bool_and(warm_up), [{means}]
        from steps {clauses}""")
    return [StepBar(*row[:7], dict(zip(PARTS, row[7], strict=True))) for row in rows]  # type: ignore[call-arg]
