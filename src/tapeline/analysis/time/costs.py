"""The account by place: what lines, layers and findings are all views of."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from tapeline.analysis.scope import Scope, steady_step_count
from tapeline.analysis.time.causes import causes_of
from tapeline.analysis.time.totals import summed
from tapeline.events import NONE
from tapeline.events.nesting import at
from tapeline.events.sums import Sums, add_up, groups_of
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Part, Reason
from tapeline.model.account.tally import Tally
from tapeline.model.flops import thinness
from tapeline.model.glossary import Line, Place
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.units import MAIN_LOOP
from tapeline.model.window import Need, Window


class Totals(NamedTuple):
    """Of one place, or of several."""

    forward_ns: int = 0
    backward_ns: int = 0
    other_ns: int = 0  # in other operators, or in those that were not recorded
    python_ns: int = 0
    wait_ns: int = 0
    compile_ns: int = 0
    collection_ns: int = 0
    steady_ns: int = 0  # elapsed in the main loop's steps past warm-up
    operators: int = 0
    flops: int = 0
    flop_ns: int = 0
    thin_ns: int = 0  # of that, what products with more rows would save
    alloc_bytes: int = 0
    device_ns: int = 0
    device_forward_ns: int = 0
    device_backward_ns: int = 0
    device_steady_ns: int = 0
    own_series_ns: int = 0  # `steady_ns` for another series' model, as if it had as many steps

    @property
    def host_ns(self) -> int:
        operators_ns = self.forward_ns + self.backward_ns + self.other_ns
        return operators_ns + self.python_ns + self.wait_ns + self.compile_ns + self.collection_ns


_FIELD_OF_REASON = {
    Reason.COMPILE: "compile_ns",
    Reason.GARBAGE_COLLECTION: "collection_ns",
    Reason.PYTHON: "python_ns",
    Reason.TRACED: "python_ns",
    Reason.RUNNING: "other_ns",
    Reason.WAITING: "wait_ns",
    Reason.OPERATOR: "other_ns",
}
_FIELD_OF_PHASE = {Phase.FORWARD: "forward_ns", Phase.BACKWARD: "backward_ns"}


class TimeCost(NamedTuple):
    """Some of a thread's time that has a place."""

    place: Place  # where it is charged
    real_place: Place  # where the thread was
    thread: int
    loop: int  # the series that it counts in, or NONE
    stage: int
    part: int
    phase: int
    reason: int
    ns: int
    elapsed_ns: int
    cause: int = 0  # of a sample, as `causes_of` gives it
    library: str | None = None
    in_torch: bool = False  # its Python is torch's own
    is_recomputed: bool = False

    @property
    def is_sample(self) -> bool:
        return Reason.PYTHON <= self.reason <= Reason.IDLE

    @property
    def totals(self) -> Totals:
        field = _FIELD_OF_REASON[self.reason]  # type: ignore[index]
        if self.reason == Reason.OPERATOR:
            field = _FIELD_OF_PHASE.get(self.phase, field)  # type: ignore[call-overload]
        return Totals(**{field: self.ns}, steady_ns=self.elapsed_ns * (self.loop == MAIN_LOOP))


class OtherCost(NamedTuple):
    """Calls and their FLOPs, a device's time, or allocations."""

    place: Place
    loop: int
    stage: int
    totals: Totals


class Hits(NamedTuple):
    """From the line tracer, for the whole run."""

    line: Line
    hits: int
    time_ns: int


@dataclass(frozen=True)
class Costs:
    """Of one process or several. Figures that are drawn from them are divided by `divisor`."""

    time: list[TimeCost]
    others: list[OtherCost]
    hits: list[Hits]
    steady_steps: int
    divisor: int = 1
    tracing: Sequence[TimeCost] = ()  # what counting lines cost, which `time` is without

    @classmethod
    def together(cls, parts: list[Self]) -> Self:
        return cls(
            [row for part in parts for row in part.time],
            [row for part in parts for row in part.others],
            [row for part in parts for row in part.hits],
            sum(part.steady_steps for part in parts),
        )

    def within(self, scope: Scope) -> Self:
        """From those of the scope's process, the average step's. Its time is elapsed time."""
        if not scope.series:
            return self.during([scope.stage], scope.thread) if scope.stage else self
        rows = (row for row in self.time if row.loop == scope.index and row.elapsed_ns)
        time = [row._replace(ns=row.elapsed_ns, loop=MAIN_LOOP) for row in rows]
        others = [row for row in self.others if row.loop == scope.index]
        return type(self)(time, others, [], scope.count, scope.count)

    def during(self, stages: Container[int], thread: int) -> Self:
        """One thread's time in some stages, with the time of all that it waited for in units."""
        time = [
            row._replace(ns=row.elapsed_ns) if row.loop != NONE else row
            for row in self.time
            if row.stage in stages and (row.thread == thread or row.loop != NONE)
        ]
        return type(self)(time, [row for row in self.others if row.stage in stages], [], 0)

    def where(self, is_chosen: Callable[[TimeCost], bool]) -> Self:
        return replace(self, time=list(filter(is_chosen, self.time)))

    @cached_property
    def by_place(self) -> dict[Place, Totals]:
        return summed((row.place, row.totals) for rows in (self.time, self.others) for row in rows)


_Partial = tuple[Tally, Sums, Sums, Sums]


@dataclass(frozen=True)
class CostsByPlace(Reduction[_Partial, Costs]):
    as_measured: bool = False  # with what recording cost
    needs = Need.ACCOUNT | Need.ALLOCATIONS
    is_local = True

    def reduce(self, window: Window) -> _Partial:
        structure, spans, stage_at = window.structure, window.spans, window.skeleton.stages.at
        entries = window.measured_account if self.as_measured else window.account
        place_of = window.glossary.place_of_site
        place = place_of[window.site]
        keys = {"place": place_of[entries.site], "real": place_of[entries.stack]}
        keys["phase"] = at(at(window.phase, structure.work), entries.span)
        keys["in_torch"] = structure.by_site("in_torch", entries.stack) & (entries.sample != NONE)
        keys["recomputed"] = structure.by_site("is_recomputed", entries.stack)
        keys["recomputed"] &= entries.part == Part.BACKWARD

        is_outermost = structure.is_outermost & structure.is_operator
        calls = window.counted(is_outermost | structure.bears_flops)
        formula = (spans.label * structure.bears_flops)[calls.row]
        work = window.device_time
        phase = window.phase[work.row]
        # DDP reduces a bucket of many layers' gradients under whichever happened to fill it.
        has_place = ~window.labels.have(Trait.COLLECTIVE_KERNEL)[spans.label[work.row]]
        has_place |= phase != Phase.BACKWARD
        allocations, sites = window.allocations
        return (
            Tally.of(entries, window.units, keys | causes_of(window)),
            Sums(
                {
                    "place": place[calls.row],
                    "loop": calls.loop,
                    "stage": stage_at(window.due_ns[calls.row]),
                    "formula": formula,
                },
                operators=calls.of(is_outermost),
                calls=calls.of(structure.bears_flops),
                flop_ns=calls.of(structure.flop_ns * structure.bears_flops),
            ),
            Sums(
                {
                    "place": place[work.row] * has_place,
                    "loop": work.loop,
                    "stage": stage_at(window.due_ns[work.row]),
                    "phase": phase,
                },
                ns=work.of(spans.dur_ns),
            ),
            Sums({"place": place_of[sites]}, bytes=allocations.bytes),
        )

    def finish(self, partial: _Partial, skeleton: Skeleton) -> Costs:
        (tally, calls, work, allocated), glossary = partial, skeleton.glossary
        places, filled = glossary.places, tally.filled()
        time = [
            TimeCost(
                places[row.place],
                places[row.real],
                row.thread,
                row.loop,
                row.stage,
                row.part,
                row.phase,
                row.reason,
                row.ns,
                row.elapsed_ns,
                row.cause,
                skeleton.events.labels[row.library].name if row.library else None,
                row.in_torch,
                row.recomputed,
            )
            for row in filled.rows()
            if row.reason in _FIELD_OF_REASON
        ]
        others = list(_arithmetic(calls, skeleton))
        for row in work.rows():
            totals = Totals(
                device_ns=row.ns,
                device_forward_ns=row.ns * (row.phase == Phase.FORWARD),
                device_backward_ns=row.ns * (row.phase == Phase.BACKWARD),
                device_steady_ns=row.ns * (row.loop == MAIN_LOOP),
            )
            others.append(((row.place, row.loop, row.stage), totals))
        others += [
            ((row.place, NONE, NONE), Totals(alloc_bytes=row.bytes)) for row in allocated.rows()
        ]
        others += _in_own_series(filled, skeleton)
        hits = list(_hits(skeleton))
        hit_ns = 0 if self.as_measured else skeleton.process.event_costs_ns.get("line", 0)
        time, tracing = _without_tracing(time, hits, hit_ns)
        return Costs(
            time,
            [OtherCost(places[key[0]], *key[1:], one) for key, one in summed(others).items()],
            hits,
            steady_step_count(skeleton),
            tracing=tracing,
        )


def _arithmetic(calls: Sums, skeleton: Skeleton) -> Iterator[tuple[tuple[int, int, int], Totals]]:
    """By place, loop and stage."""
    labels, flops = skeleton.events.labels, skeleton.glossary.label_flops
    formulas, formula = np.unique(calls["formula"], return_inverse=True)
    thin = [thinness(labels[one]) if flops[one] else 0 for one in formulas.tolist()]
    calls.values["thin_ns"] = (calls["flop_ns"] * np.array(thin)[formula]).round().astype(np.int64)
    keys = ("place", "loop", "stage")
    each = skeleton.glossary.flops_in(calls["formula"], calls["calls"])
    example, group = groups_of(*(calls[key] for key in keys))
    totals = add_up(group, each, len(example))
    for row, total in zip(calls.by(*keys).rows(), totals.tolist(), strict=True):
        found = Totals(
            operators=row.operators, flops=total, flop_ns=row.flop_ns, thin_ns=row.thin_ns
        )
        yield (row.place, row.loop, row.stage), found


def _in_own_series(sums: Sums, skeleton: Skeleton) -> Iterator[tuple[tuple[int, int, int], Totals]]:
    series, modules = skeleton.units.series, skeleton.events.modules
    of_steps = reversed([*enumerate(one for one in series if one.loop)])
    own = {modules[one.sort.module].model: index for index, one in of_steps}
    for row in sums.by("loop", "place", "reason").rows() if len(own) > 1 else ():
        layer = skeleton.glossary.places[row.place].layer
        is_own = layer and own.get(layer.model) == row.loop != MAIN_LOOP
        if is_own and row.reason in _FIELD_OF_REASON:
            ns = row.elapsed_ns * len(series[MAIN_LOOP].units) // len(series[row.loop].units)
            yield (row.place, NONE, NONE), Totals(own_series_ns=ns)


def _without_tracing(
    time: list[TimeCost], hits: list[Hits], hit_ns: int
) -> tuple[list[TimeCost], list[TimeCost]]:
    """Hits have no times, so each line's Python is shortened by the same share throughout."""
    if not hits or not hit_ns:
        return time, []
    cost_ns: Counter[Line | None] = Counter()
    python_ns: Counter[Line | None] = Counter()
    for one in hits:
        cost_ns[one.line] += one.hits * hit_ns
    for row in time:
        python_ns[row.place.line] += row.ns * (row.reason == Reason.PYTHON)
    own, tracing = [], []
    for row in time:
        if row.reason == Reason.PYTHON and row.ns and (cost := cost_ns[row.place.line]):
            whole = max(cost, python_ns[row.place.line])
            lost = row._replace(
                ns=row.ns * cost // whole, elapsed_ns=row.elapsed_ns * cost // whole
            )
            tracing.append(lost)
            row = row._replace(ns=row.ns - lost.ns, elapsed_ns=row.elapsed_ns - lost.elapsed_ns)
        own.append(row)
    return own, tracing


def _hits(skeleton: Skeleton) -> Iterator[Hits]:
    counts, frames = skeleton.events.line_counts, skeleton.events.frames
    if not len(counts := counts.take(counts.process == skeleton.process.process)):
        return
    # A count has no caller, so whose generated code is can be told only from other stacks.
    own_files = {
        frames[index].file for index in np.unique(skeleton.glossary.of_sites("own")) if index
    }
    columns = (column.tolist() for column in (counts.frame, counts.hits, counts.time_ns))
    for index, hits, time_ns in zip(*columns, strict=True):
        if (frame := frames[index]).file in own_files:
            yield Hits(Line(frame.file, frame.line, frame.function, True), hits, time_ns)


def costs_of(run: Run, scope: Scope | None = None) -> Costs:
    """Of all processes over the whole run, or of the average step of a scope."""
    if scope:
        return run.result(CostsByPlace(), scope.process).within(scope)
    return Costs.together(run.results(CostsByPlace()))
