"""The one screen that answers first."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tapeline.analysis.device import DeviceUse, device_parts, device_use
from tapeline.analysis.findings import findings_of, gather_evidence
from tapeline.analysis.findings.evidence import Finding, worst_of
from tapeline.analysis.memory.alive import Alive, alive_at_peak
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.analysis.problems import Problem, problems
from tapeline.analysis.scope import Scope, scopes, whole_scope
from tapeline.analysis.time.classes import ClassTime, telling_classes
from tapeline.analysis.time.cores import CoreUse, WaitsForCores, core_use
from tapeline.analysis.time.costs import Costs, CostsByPlace, costs_of
from tapeline.analysis.time.earlier import EarlierSteps, earlier_steps
from tapeline.analysis.time.in_library import InLibrary, in_library
from tapeline.analysis.time.kinds import KindTime, kinds_of
from tapeline.analysis.time.lines import CodeTime, time_by_line
from tapeline.analysis.time.made import StacksOfModels, Whence, where_made
from tapeline.analysis.time.modules import ModuleTime, ranked_ns, time_by_module
from tapeline.analysis.time.operators import (
    CostsByName,
    OperatorTime,
    time_by_operator,
    time_in_step,
)
from tapeline.analysis.time.overhead import Overhead, RecordedEvents, overhead_of
from tapeline.analysis.time.reasons import CostsByReason, ReasonTime, time_by_reason
from tapeline.analysis.time.stages import StageTime, run_times, steps_are_a_sliver, time_by_stage
from tapeline.analysis.time.startup import startup_costs
from tapeline.analysis.time.timed import SamplesByPlace, steps_like
from tapeline.events.kinds import Kind
from tapeline.events.traits import Trait, has_trait
from tapeline.model.run import Reduction, Run
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton, watched
from tapeline.model.window import Need, Window

_ROWS = 5
_LEAST_ROW = 2000  # times less than the first


@dataclass(frozen=True)
class StepTime:
    """The main process's headline step, which is the first of `kinds`."""

    count: int
    warm_up: int
    found_by: str
    mean_ns: int
    median_ns: int
    parts_ns: dict[str, int]
    outside_ns: int  # the rest of the run: set-up, warm-up, other kinds and whatever came after
    outside_file: str | None  # with the line, where most of that went
    outside_line: int | None
    device_parts_ns: dict[str, int] | None  # of the work that each part launched
    kinds: list[KindTime]


@dataclass(frozen=True)
class Model:
    model: str
    made_file: str | None
    made_line: int | None
    called_file: str | None
    called_line: int | None


@dataclass(frozen=True)
class Compiling:
    compilations: int
    recompilations: int
    total_ns: int


@dataclass(frozen=True)
class Summary:
    """All figures are the main process's, but for the peak and the findings, which say whose."""

    name: str | None
    process: int
    rank: int | None
    processes: int
    dur_ns: int
    has_gaps: bool  # it also ran unrecorded, which `dur_ns` leaves out
    spans: int
    stages: list[StageTime]
    steps: StepTime | None
    per_step: bool  # what follows is of the headline step; else of the whole run
    earlier_steps: EarlierSteps | None  # that a ring has dropped
    compiling: Compiling | None
    reasons: list[ReasonTime]
    cores: CoreUse | None
    devices: list[DeviceUse]
    lines: list[CodeTime]
    in_library: InLibrary | None  # if so, `lines` are the libraries' too
    model_is_in_library: bool
    models: list[Model]  # that share their class with another
    modules: list[ModuleTime]
    classes: list[ClassTime]  # if they say more than `modules`
    operators: list[OperatorTime]
    peak: Alive | None
    peak_process: int | None
    peak_rank: int | None
    overhead: Overhead | None
    findings: list[Finding]
    health: list[Problem]


@dataclass(frozen=True)
class _SpanCount(Reduction[int, int]):
    """Of those that begin in the selection."""

    needs = Need.NOTHING

    def reduce(self, window: Window) -> int:
        return int(window.is_own.sum())

    def finish(self, partial: int, skeleton: Skeleton) -> int:
        return partial


def summarize(run: Run, also: Sequence[Reduction[Any, Any]] = ()) -> Summary:
    """`also` are answered in the same pass, for a caller that will ask them next."""
    events, headline = run.events, scopes(run)[0]
    skeleton, main = run.skeleton(headline.process), events.processes[headline.process]
    scope = whole_scope(skeleton) if steps_are_a_sliver(skeleton) else headline
    of_main: list[Reduction[Any, Any]] = [
        CostsByName(),
        CostsByReason(),
        WaitsForCores(),
        StacksOfModels(),
    ]
    of_main += [RecordedEvents(scope)] * bool(main.event_costs_ns)
    of_main += [SamplesByPlace()] * bool(main.timed_gaps)
    starts = startup_costs(run, main)
    gather_evidence(
        run, lambda one: [starts[one], _SpanCount(), *also, *of_main * (one == main.process)]
    )

    costs, by_name = costs_of(run, scope), run.result(CostsByName(), main.process)
    library = in_library(costs)
    lines = time_by_line(costs, events.sources, bool(library))
    made = where_made(run.only(Selection(processes=[main.process])))
    modules = _telling_modules(time_by_module(costs, events.modules, made))
    operators = time_in_step(by_name) if scope.series else time_by_operator([by_name])
    operators = list(filter(_is_worth_naming, operators))
    steps, peak = _step_time(run, headline), next(iter(peaks_of(run)), None)
    taken_ns = steps.kinds[0].recording_ns if steps and scope.series else None
    return Summary(
        name=main.name,
        process=main.process,
        rank=main.rank,
        processes=len(run.processes),
        dur_ns=run_times(run, skeleton).ns,
        has_gaps=any({*one.gaps} - {*one.timed_gaps, *one.unread} for one in events.processes),
        spans=sum(run.results(_SpanCount())),
        stages=time_by_stage(run, skeleton),
        steps=steps,
        per_step=scope.series is not None,
        earlier_steps=earlier_steps(run, headline, bool(library)),
        compiling=_compiling(skeleton),
        reasons=time_by_reason(run, scope),
        cores=core_use(run, scope),
        devices=device_use(run, scope),
        lines=[row for row in lines[:_ROWS] if _is_worth_a_row(row, lines[0])],
        in_library=library,
        model_is_in_library=_model_is_in_library(costs_of(run)),
        models=[_model(name, whence) for name, whence in made.items() if any(whence)],
        modules=modules[:_ROWS],
        classes=telling_classes(costs, events.modules)[:_ROWS],
        operators=operators[:_ROWS],
        peak=alive_at_peak(run.skeleton(peak.process), peak) if peak else None,
        peak_process=peak.process if peak else None,
        peak_rank=events.processes[peak.process].rank if peak else None,
        overhead=overhead_of(
            run, scope, [] if library else lines, modules, operators, _ROWS, taken_ns
        ),
        findings=findings_of(run),
        health=problems(events),
    )


def _model(name: str, whence: Whence) -> Model:
    return Model(name, *(whence.made or (None, None)), *(whence.called or (None, None)))


def _is_worth_a_row(row: CodeTime, first: CodeTime) -> bool:
    return bool(row.device_ns) or row.self_ns * _LEAST_ROW >= first.self_ns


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
    skeleton, kinds = run.skeleton(scope.process), kinds_of(run, scope.process)
    costs, first = run.result(CostsByPlace(), scope.process), kinds[scope.index]
    file, line = worst_of(costs, lambda row: row.loop != scope.index)
    outside_ns = whole_scope(skeleton).times.without(scope.times).ns
    if steps := steps_like(run, scope):
        outside_ns = watched(skeleton.process).both(skeleton.times).ns - int(steps.own_ns.sum())
    return StepTime(
        first.count,
        first.warm_up,
        scope.loop.found_by,
        first.mean_ns,
        first.median_ns,
        first.parts_ns,
        outside_ns=outside_ns,
        outside_file=file,
        outside_line=line,
        device_parts_ns=device_parts(run, scope),
        kinds=kinds,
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
    inside_ns = sum(ns for place, ns in in_models if place.library_line != place.line)
    return 2 * inside_ns > sum(ns for _, ns in in_models)
