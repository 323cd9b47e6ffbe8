"""The one screen that answers first."""

import functools
import itertools
from dataclasses import dataclass

from tapeline.analysis.device import DeviceUse, device_parts, device_use
from tapeline.analysis.findings import findings_of
from tapeline.analysis.findings.evidence import Evidence, Finding
from tapeline.analysis.memory import Alive, heaps, peak_of
from tapeline.analysis.scope import Scope, recorded, scopes
from tapeline.analysis.time.lines import CodeTime, time_by_line
from tapeline.analysis.time.modules import ModuleTime, ranked_ns, time_by_module
from tapeline.analysis.time.operators import OperatorTime, time_by_operator
from tapeline.analysis.time.overhead import Overhead, overhead_of
from tapeline.events import Process
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.events.traits import Trait, has_trait
from tapeline.model.steps import PARTS
from tapeline.model.tables import Tables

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
class Problem:
    code: str
    count: int
    processes: list[int]
    message: str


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


def summarize(tables: Tables) -> Summary:
    events, scope = tables.events, scopes(tables)[0]
    main = events.processes[scope.process]
    per_step = scope if scope.loop else None
    lines = time_by_line(tables, per_step)
    modules = _telling_modules(time_by_module(tables, per_step))
    operators = list(filter(_is_worth_naming, time_by_operator(tables)))
    if scope.loop:
        operators.sort(
            key=lambda row: (-(row.device_per_step_ns or 0), -(row.self_per_step_ns or 0))
        )
    highest_first = heaps(tables)
    return Summary(
        name=main.name,
        process=main.process,
        rank=main.rank,
        processes=len(events.processes),
        dur_ns=_recorded_ns(events.processes),
        has_gaps=any(process.gaps for process in events.processes),
        spans=len(events.spans),
        steps=_step_time(tables, scope),
        compiling=_compiling(tables, scope),
        devices=device_use(tables, scope),
        lines=lines[:_ROWS],
        model_is_in_library=_model_is_in_library(tables),
        modules=modules[:_ROWS],
        operators=operators[:_ROWS],
        peak=peak_of(tables, highest_first[0]) if highest_first else None,
        overhead=overhead_of(tables, scope, lines, modules, operators, _ROWS),
        findings=findings_of(tables, highest_first),
        health=problems(tables),
    )


def _recorded_ns(processes: list[Process]) -> int:
    if any(process.gaps for process in processes):
        return functools.reduce(Intervals.union, map(recorded, processes)).ns
    return max(process.end_ns for process in processes)


def _is_worth_naming(row: OperatorTime) -> bool:
    """Steps, waits for data and device work each have a part of the summary already."""
    return not has_trait(row.name, Trait.LOOP_RANGE) and row.kind in (
        Kind.OPERATOR,
        Kind.USER,
        Kind.PYTHON,
        Kind.RUNTIME,
    )


def problems(tables: Tables) -> list[Problem]:
    rows = tables.rows("""
        select code, sum(count), coalesce(list(process order by process) filter (process >= 0), []),
            message
        from health group by code, message order by code, message""")
    return [Problem(*row) for row in rows]


def _step_time(tables: Tables, scope: Scope) -> StepTime | None:
    if not scope.loop:
        return None
    ((median, *means),) = tables.rows(f"""
        select median(dur_ns), {", ".join(f"avg({part}_ns)" for part in PARTS)}
        from steps where process = {scope.process} and not warm_up""")
    parts = {part: round(mean) for part, mean in zip(PARTS, means, strict=True)}
    warm_up = int(scope.loop.is_warm_up.sum())
    main = tables.events.processes[scope.process]
    (file, line), _ = Evidence(tables, scope).costliest(f"""
        select site, ns from _costs join _threads using (thread)
        where process = {scope.process} and not steady""")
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
        device_parts_ns=device_parts(tables, scope),
    )


def _compiling(tables: Tables, scope: Scope) -> Compiling | None:
    ((count, again, total),) = tables.rows(f"""
        select count(*), count(*) filter (_labels.name = 'recompile'), sum(dur_ns)
        from _spans join _labels using (label) join _threads using (thread)
        where kind = {Kind.COMPILE.sql} and not compiling and process = {scope.process}""")
    return Compiling(count, again, total) if count else None


def _telling_modules(tree: list[ModuleTime]) -> list[ModuleTime]:
    """The slowest, less those that are little more than one child."""
    ns = ranked_ns(tree)
    telling = [
        row
        for row, after in itertools.zip_longest(tree, tree[1:])
        if not after or after.depth <= row.depth or ns(after) < 0.8 * ns(row)
    ]
    return sorted(telling, key=lambda row: (-ns(row), -row.total_ns))


def _model_is_in_library(tables: Tables) -> bool:
    ((share,),) = tables.rows("""
        select sum(ns) filter (library_file is distinct from file) / sum(ns)
        from _costs join _sites using (site) where model is not null""")
    return bool(share and share > 0.5)
