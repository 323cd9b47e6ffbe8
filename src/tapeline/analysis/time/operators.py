"""Which operators, ranges and calls took the time."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tapeline.analysis.scope import flop_rate, per_step, steady_step_count
from tapeline.analysis.time.totals import summed
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import DEVICE_WORK, Kind
from tapeline.events.nesting import at
from tapeline.events.sums import Sums, add_up
from tapeline.events.traits import Trait
from tapeline.model.blocks import owner_labels
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import MAIN_LOOP
from tapeline.model.window import Need, Window


@dataclass(frozen=True)
class OperatorTime:
    name: str
    kind: str
    calls: int
    self_ns: int
    total_ns: int
    self_per_step_ns: int | None
    calls_per_step: float | None
    flops: int | None
    flops_per_s: float | None
    alloc_bytes: int | None
    device_ns: int | None  # of the work that it launched itself
    device_total_ns: int | None
    device_per_step_ns: int | None


@dataclass(frozen=True)
class ShapeTime(OperatorTime):
    shapes: list[Any] | None
    dtypes: list[Any] | None


class _Name(NamedTuple):
    name: str
    kind: str
    shapes: str | None = None
    dtypes: str | None = None


class _Totals(NamedTuple):
    calls: int = 0
    self_ns: int = 0
    total_ns: int = 0
    steady_ns: int = 0
    flops: int = 0
    flop_ns: int = 0
    alloc_bytes: int = 0
    device_ns: int = 0
    device_total_ns: int = 0
    device_steady_ns: int = 0
    steady_calls: int = 0
    steady_flops: int = 0
    steady_flop_ns: int = 0


class Operators(NamedTuple):
    """Of one process."""

    totals: dict[_Name, _Totals]
    steady_steps: int


@dataclass(frozen=True)
class CostsByName(Reduction[tuple[Sums, ...], Operators]):
    """Each of the sums is by label, and has some of the fields of `_Totals`."""

    by_shape: bool = False
    needs = Need.ACCOUNT | Need.ALLOCATIONS

    def reduce(self, window: Window) -> tuple[Sums, ...]:
        structure, spans, entries = window.structure, window.spans, window.account
        label, launches = spans.label, structure.launches
        # Device work counts for what launched it. Only that with no launch has a row of its own.
        payer = np.arange(len(spans))
        payer[launches.work] = np.where(launches.launcher == NONE, launches.work, launches.launcher)
        is_listed = structure.is_on_host & ~structure.is_compiling
        # A stream with no work that tapeline knows has at least its spans to show.
        is_strange = ~structure.is_on_host & ~window.labels.are(*DEVICE_WORK).any()
        is_listed |= is_strange
        is_outer = is_listed & ~structure.is_recursive
        is_listed[launches.work] = launches.launcher == NONE
        rows = np.flatnonzero(is_listed & window.is_own)
        work = window.device_time
        work_ns = work.of(spans.dur_ns)
        inner_ns = launches.with_inner(add_up(payer[work.row], work_ns, len(spans)))
        callers = np.flatnonzero(
            ~(structure.is_recursive | structure.is_compiling) & (inner_ns > 0)
        )
        is_steady = window.units.steady_loop(entries.unit) == MAIN_LOOP
        counts = window.units.steady_loop(window.unit[rows]) == MAIN_LOOP
        flops, flop_ns = structure.bears_flops[rows], structure.flop_ns[rows]
        allocations, _ = window.allocations
        return (
            Sums(
                {"label": at(label, entries.span, NONE)},
                self_ns=entries.ns,
                steady_ns=entries.elapsed_ns * is_steady,
            ),
            Sums(
                {"label": label[rows]},
                calls=np.ones(len(rows), np.int64),
                self_ns=spans.self_ns[rows] * is_strange[rows],
                total_ns=spans.dur_ns[rows] * is_outer[rows],
                flops=flops,  # calls, until it is multiplied
                flop_ns=flop_ns * flops,
                steady_calls=counts,
                steady_flops=flops & counts,
                steady_flop_ns=flop_ns * (flops & counts),
            ),
            _recording_inside(window, is_outer),
            Sums(
                {"label": label[payer[work.row]]},
                device_ns=work_ns,
                device_steady_ns=work_ns * (work.loop == MAIN_LOOP),
            ),
            Sums({"label": label[callers]}, device_total_ns=inner_ns[callers]),
            Sums({"label": owner_labels(structure, allocations)}, alloc_bytes=allocations.bytes),
        )

    def finish(self, partial: tuple[Sums, ...], skeleton: Skeleton) -> Operators:
        labels = skeleton.events.labels
        times, calls, *_ = partial
        used = np.setdiff1d(np.append(times["label"], calls["label"]), [NONE])
        used = used[~labels.have(Trait.NO_ACTIVITY)[used]]
        totals = {name: np.zeros(len(used), np.int64) for name in _Totals._fields}
        for sums in partial:
            rows = nesting.find_rows(sums["label"], used)
            for name, column in sums.values.items():
                totals[name] += at(column, rows)
        for name in ("flops", "steady_flops"):
            totals[name] = skeleton.glossary.flops_in(used, totals[name])
        sums = Sums({"label": used if self.by_shape else labels.head[used]}, **totals)
        names = (
            _Name(one.name, one.kind, *(one.shapes, one.dtypes) * self.by_shape)
            for one in map(labels.__getitem__, sums["label"].tolist())
        )
        columns = (column.clip(0).tolist() for column in sums.values.values())
        pairs = zip(names, map(_Totals, *columns), strict=True)
        return Operators(summed(pairs), steady_step_count(skeleton))


def _recording_inside(window: Window, is_outer: Column) -> Sums:
    """What to take off each span's total: the cost of recording all that is inside it."""
    entries, spans = window.measured_account, window.spans
    paid = np.flatnonzero(entries.recording_ns * (entries.span != NONE))
    inner_ns = add_up(entries.span[paid], entries.recording_ns[paid], len(spans))
    if len(paid):
        inner_ns = nesting.subtree_sums(inner_ns, window.structure.parent) * is_outer
    rows = np.flatnonzero(inner_ns)
    return Sums({"label": spans.label[rows]}, total_ns=-inner_ns[rows])


def _ranked(
    processes: Sequence[Operators], per_step_rate: bool = False
) -> list[tuple[_Name, dict[str, Any]]]:
    steps = sum(process.steady_steps for process in processes)
    totals = summed(pair for process in processes for pair in process.totals.items())

    def order(name: _Name) -> tuple[object, ...]:
        return -totals[name].device_ns, -totals[name].self_ns, *(text or "" for text in name)

    def fields(name: _Name, one: _Totals) -> dict[str, Any]:
        return {
            "name": name.name,
            "kind": str(name.kind),
            "calls": one.calls,
            "self_ns": one.self_ns,
            "total_ns": one.total_ns,
            "self_per_step_ns": per_step(one.steady_ns or None, steps),
            "calls_per_step": one.steady_calls / steps if one.steady_calls and steps else None,
            "flops": one.flops or None,
            "flops_per_s": flop_rate(one.steady_flops, one.steady_flop_ns)
            if per_step_rate
            else flop_rate(one.flops, one.flop_ns),
            "alloc_bytes": one.alloc_bytes or None,
            "device_ns": one.device_ns or None,
            "device_total_ns": one.device_total_ns or None,
            "device_per_step_ns": per_step(one.device_steady_ns or None, steps),
        }

    return [(name, fields(name, totals[name])) for name in sorted(totals, key=order)]


def time_by_operator(processes: Sequence[Operators]) -> list[OperatorTime]:
    """Spans by name, with the most device time first, and then the most time of their own."""
    return [OperatorTime(**fields) for _, fields in _ranked(processes)]


def time_in_step(process: Operators) -> list[OperatorTime]:
    """Those of the main series by their time in it, and with the rate that they had there."""
    rows = (OperatorTime(**fields) for _, fields in _ranked([process], per_step_rate=True))
    return sorted(
        (row for row in rows if row.self_per_step_ns or row.device_per_step_ns),
        key=lambda row: (-(row.device_per_step_ns or 0), -(row.self_per_step_ns or 0)),
    )


def time_by_shape(processes: Sequence[Operators]) -> list[ShapeTime]:
    """Spans by name and input shapes, in the same order."""
    return [
        ShapeTime(
            **fields,
            shapes=json.loads(name.shapes or "null"),
            dtypes=json.loads(name.dtypes or "null"),
        )
        for name, fields in _ranked(processes)
        if name.kind not in (Kind.GARBAGE_COLLECTION, Kind.COMPILE)
    ]
