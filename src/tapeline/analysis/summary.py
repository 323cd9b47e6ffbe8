"""The one screen that answers first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapeline.analysis.device import DeviceUse, device_parts, device_use
from tapeline.analysis.findings import findings_of, gather_evidence
from tapeline.analysis.findings.evidence import Finding, worst_of
from tapeline.analysis.memory.alive import Alive, alive_at_peak
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.analysis.problems import Problem, problems
from tapeline.analysis.scope import Scope, scopes
from tapeline.analysis.time.costs import Costs, CostsByPlace, costs_of
from tapeline.analysis.time.lines import CodeTime, time_by_line
from tapeline.analysis.time.modules import ModuleTime, ranked_ns, time_by_module
from tapeline.analysis.time.operators import CostsByName, OperatorTime, time_by_operator
from tapeline.analysis.time.overhead import Overhead, RecordedEvents, overhead_of
from tapeline.analysis.time.step_parts import mean_parts
from tapeline.events import NONE, Process
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.events.traits import Trait, has_trait
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton, recorded

_ROWS = 5


@dataclass(frozen=True)
class StepTime:
    """Of the main process's steps past warm-up. The parts add up to the mean."""

    count: int
    warm_up: int
    found_by: str
    mean_ns: int
    median_ns: int
    parts_ns: dict[str, int]
    outside_ns: int  # the rest of the run: set-up, warm-up and whatever came after
    outside_file: str | None  # with the line, where most of that went
    outside_line: int | None
    device_parts_ns: dict[str, int] | None  # of the work that each part launched


@dataclass(frozen=True)
class Compiling:
    compilations: int
    recompilations: int
    total_ns: int


@dataclass(frozen=True)
class Summary:
    """Lines and modules are those of the main process's average step, when there are steps."""

    name: str | None
    process: int
    rank: int | None
    processes: int
    dur_ns: int
    has_gaps: bool  # it also ran unrecorded, which `dur_ns` leaves out
    spans: int
    steps: StepTime | None
    compiling: Compiling | None
    devices: list[DeviceUse]
    lines: list[CodeTime]
    model_is_in_library: bool
    modules: list[ModuleTime]
    operators: list[OperatorTime]
    peak: Alive | None
    overhead: Overhead | None
    findings: list[Finding]
    health: list[Problem]


def summarize(run: Run, also: Sequence[Reduction[Any, Any]] = ()) -> Summary:
    """`also` are answered in the same pass, for a caller that will ask them next."""
    events, scope = run.events, scopes(run)[0]
    main = events.processes[scope.process]
    for_overhead = [RecordedEvents(scope)] if main.event_costs_ns else []
    gather_evidence(run, lambda one: [CostsByName(), *also, *for_overhead * (one == scope.process)])
    everywhere = costs_of(run)
    costs = costs_of(run, scope) if scope.loop else everywhere
    lines = time_by_line(costs, events.sources)
    modules = _telling_modules(time_by_module(costs, events.modules))
    operators = list(filter(_is_worth_naming, time_by_operator(run.results(CostsByName()))))
    if scope.loop:
        operators.sort(
            key=lambda row: (-(row.device_per_step_ns or 0), -(row.self_per_step_ns or 0))
        )
    peak = next(iter(peaks_of(run)), None)
    return Summary(
        name=main.name,
        process=main.process,
        rank=main.rank,
        processes=len(events.processes),
        dur_ns=_recorded_ns(events.processes),
        has_gaps=any(process.gaps for process in events.processes),
        spans=sum(skeleton.landmarks.spans for skeleton in run.skeletons),
        steps=_step_time(run, scope),
        compiling=_compiling(run.skeleton(scope.process)),
        devices=device_use(run, scope),
        lines=lines[:_ROWS],
        model_is_in_library=_model_is_in_library(everywhere),
        modules=modules[:_ROWS],
        operators=operators[:_ROWS],
        peak=alive_at_peak(run.skeleton(peak.process), peak) if peak else None,
        overhead=overhead_of(run, scope, lines, modules, operators, _ROWS),
        findings=findings_of(run),
        health=problems(events),
    )


def _recorded_ns(processes: list[Process]) -> int:
    if any(process.gaps for process in processes):
        return Intervals.all_of(map(recorded, processes)).ns
    return max(process.end_ns for process in processes)


def _is_worth_naming(row: OperatorTime) -> bool:
    """Steps, waits for data and device work each have a part of the summary already."""
    return not has_trait(row.name, Trait.LOOP_RANGE) and row.kind in (
        Kind.OPERATOR,
        Kind.USER,
        Kind.PYTHON,
        Kind.RUNTIME,
    )


def _step_time(run: Run, scope: Scope) -> StepTime | None:
    if not scope.loop:
        return None
    parts, main = mean_parts(run, scope), run.events.processes[scope.process]
    warm_up, median = (
        int(scope.loop.is_warm_up.sum()),
        np.median(scope.times.end - scope.times.start),
    )
    file, line = worst_of(run.result(CostsByPlace(), scope.process), lambda row: row.loop == NONE)
    return StepTime(
        scope.count,
        warm_up,
        scope.loop.found_by,
        mean_ns=sum(parts.values()),
        median_ns=round(median),
        parts_ns=parts,
        outside_ns=recorded(main).without(scope.times).ns,
        outside_file=file,
        outside_line=line,
        device_parts_ns=device_parts(run, scope),
    )


def _compiling(skeleton: Skeleton) -> Compiling | None:
    every, again = skeleton.compilations(), skeleton.compilations(only_again=True)
    total_ns = int((every.end_ns - every.start_ns).sum())
    return Compiling(len(every), len(again), total_ns) if len(every) else None


def _telling_modules(tree: list[ModuleTime]) -> list[ModuleTime]:
    """The slowest, less those that are little more than one child."""
    ns = ranked_ns(tree)
    telling = [
        row
        for row, after in itertools.zip_longest(tree, tree[1:])
        if not after or after.depth <= row.depth or ns(after) < 0.8 * ns(row)
    ]
    return sorted(telling, key=lambda row: (-ns(row), -row.total_ns))


def _model_is_in_library(costs: Costs) -> bool:
    in_models = [(place, one.host_ns) for place, one in costs.by_place.items() if place.layer]
    in_library = sum(ns for place, ns in in_models if place.library_line != place.line)
    return 2 * in_library > sum(ns for _, ns in in_models)
