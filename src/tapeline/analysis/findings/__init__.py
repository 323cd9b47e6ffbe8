"""The few things most worth fixing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tapeline.analysis.findings import (
    batch_rules,
    code_rules,
    core_rules,
    data_rules,
    device_rules,
    gradient_rules,
    memory_rules,
    model_rules,
    path_rules,
    rank_rules,
    step_rules,
)
from tapeline.analysis.findings.evidence import Evidence, Finding, Ranked, batches_of, location_of
from tapeline.analysis.memory.heaps import Peaks, peaks_of
from tapeline.analysis.ranks.digest import rank_reductions
from tapeline.analysis.scope import Scope, between_scope, scopes, series_scopes, whole_scope
from tapeline.analysis.time.cores import WaitsForCores
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.stages import steps_are_a_sliver
from tapeline.analysis.time.step_parts import PartsOfUnits
from tapeline.analysis.time.timed import stands_for
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Reduction, Run
from tapeline.model.units import MAIN_LOOP, Stage

# Each takes its time from what those before it have left, so the surest causes come first.
_TIME_RULES = [
    core_rules.short_of_cores,
    step_rules.recompile,
    data_rules.checkpoint,
    data_rules.disk_wait,
    data_rules.data_wait,
    code_rules.gc_pause,
    code_rules.library_bound,
    batch_rules.unbatched,
    model_rules.slow_optimizer,
    model_rules.recomputation,
    path_rules.math_attention,
    path_rules.plain_products,
    code_rules.slow_functions,
    model_rules.hot_module,
    step_rules.slow_step,
    device_rules.host_sync,
    device_rules.pageable_copy,
    device_rules.device_idle,
    device_rules.launch_bound,
]
_BETWEEN_RULES = [
    data_rules.disk_wait,
    code_rules.gc_pause,
    code_rules.library_bound,
    code_rules.slow_functions,
]
_LEAST_WEIGHT = 0.15
_MEMORY_RULES = [memory_rules.memory_peak, memory_rules.memory_growth]


def gather_evidence(run: Run, also: Callable[[int], Iterable[Reduction[Any, Any]]]) -> None:
    """Reads each process once, for what the rules always need and `also` for what that names.

    A rule that has found something may read it again, to say where.
    """
    has_peers = len(ranks_in(run.events)) > 1
    subjects = [scope for scope, _, _ in _subjects(run)]
    questions = {}
    for process in run.processes:
        needed: list[Reduction[Any, Any]] = [CostsByPlace(), Peaks(), *also(process)]
        if run.skeleton(process).loops:
            needed += [PartsOfUnits(), memory_rules.Growth()]
        for scope in (one for one in subjects if one.process == process):
            needed += [WaitsForCores(), model_rules.OptimizerOperators()]
            needed += data_rules.disk_questions(scope) + path_rules.attention_questions(
                run.skeleton(process)
            )
        questions[process] = needed + (rank_reductions(run, process) if has_peers else [])
    run.gather_each(questions)


def findings_of(run: Run) -> list[Finding]:
    """Worst first. What several ranks share is listed once, with the worst rank's cost."""
    gather_evidence(run, lambda _: ())
    batches, ranked = batches_of(run), []
    for scope, weight, steps in _subjects(run):
        rules = _BETWEEN_RULES if scope.stage else _TIME_RULES
        evidence = Evidence(run, scope, batches, weight)
        for share, finding in (found for rule in rules for found in rule(evidence)):
            cost_ns = finding.cost_ns and int(finding.cost_ns * scope.count // steps)
            ranked.append(
                (
                    share * weight,
                    _of(run, scope.process, replace(finding, cost_ns=cost_ns)),
                )
            )
    ranked += _about_memory(run)
    for late in rank_rules.straggler(run):
        # The late rank's own finding on that line is the same time.
        where = late[1].rank, late[1].file, late[1].line
        ranked = [
            one
            for one in ranked
            if (one[1].rank, one[1].file, one[1].line) != where or not one[1].cost_ns
        ] + [late]
    distinct: dict[object, Finding] = {}
    for _, finding in sorted(ranked, key=lambda pair: -pair[0]):
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    return list(distinct.values())


def _about_memory(run: Run) -> Iterator[Ranked]:
    every = peaks_of(run)
    for skeleton in run.skeletons:
        process, explained = skeleton.process.process, set[tuple[str | None, int | None]]()
        peaks = [one for one in every if one.process == process]
        highest = min(peaks, key=lambda one: one.device == "cpu", default=None)
        for (share, finding), line in gradient_rules.needless_grad(run, skeleton, highest):
            explained.update(location_of(one) for one in run.glossary.places if line in one.through)
            yield share, _of(run, process, finding)
        for share, finding in (
            one for peak in peaks for rule in _MEMORY_RULES for one in rule(run, peak)
        ):
            if (finding.file, finding.line) not in explained:
                yield share, _of(run, process, finding)


def _of(run: Run, process: int, finding: Finding) -> Finding:
    return replace(finding, process=process, rank=run.events.processes[process].rank)


def _subjects(run: Run) -> Iterator[tuple[Scope, float, float]]:
    """What is worth advice, its share of its thread's work, and the steps to spread it over."""
    main = scopes(run)[0]
    if not main.series or steps_are_a_sliver(run.skeleton(main.process)):
        yield whole_scope(run.skeleton(main.process)), 1, 1
        return
    for skeleton in filter(lambda one: one.main_loop, run.skeletons):
        every = [*series_scopes(skeleton), between_scope(skeleton)]
        total_ns, in_steps_ns, steps = Counter[int](), Counter[int](), Counter[int]()
        factors = [stands_for(run, scope) for scope in every]
        for scope, factor in zip(every, factors, strict=True):
            total_ns[scope.thread] += round(scope.times.ns * factor)
            in_steps_ns[scope.thread] += round(scope.times.ns * factor) * bool(scope.loop)
            steps[scope.thread] += round(scope.count * factor) * bool(scope.loop)
        for scope, factor in zip(every, factors, strict=True):
            whole_ns = max(1, total_ns[scope.thread])
            is_saving = scope.series and scope.series.sort.stage == Stage.CHECKPOINT
            weight = scope.times.ns * factor / whole_ns
            if scope.index != MAIN_LOOP and (is_saving or weight < _LEAST_WEIGHT):
                continue
            # What is wrong with one model of a sweep is likely to be wrong with the others.
            if scope.loop:
                yield scope, in_steps_ns[scope.thread] / whole_ns, scope.count
            else:
                yield scope, weight, max(1, steps[scope.thread]) / factor
