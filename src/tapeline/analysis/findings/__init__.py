"""The few things most worth fixing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tapeline.analysis.findings import device_rules, memory_rules, rank_rules, time_rules
from tapeline.analysis.findings.evidence import Evidence, Finding, batches_of
from tapeline.analysis.memory.heaps import Peaks, peaks_of
from tapeline.analysis.ranks.digest import rank_reductions
from tapeline.analysis.scope import Scope, scopes, series_scopes, whole_scope
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.stages import steps_are_a_sliver
from tapeline.analysis.time.step_parts import PartsOfUnits
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Reduction, Run
from tapeline.model.units import MAIN_LOOP, Stage

_TIME_RULES = [
    time_rules.data_wait,
    time_rules.python_bound,
    time_rules.hot_module,
    time_rules.tiny_ops,
    time_rules.gc_pause,
    time_rules.recompile,
    time_rules.slow_step,
    time_rules.checkpoint,
    time_rules.oversubscribed,
    device_rules.host_sync,
    device_rules.pageable_copy,
    device_rules.device_idle,
    device_rules.launch_bound,
]
_LEAST_WEIGHT = 0.15
_MEMORY_RULES = [memory_rules.memory_peak, memory_rules.memory_growth]


def gather_evidence(run: Run, also: Callable[[int], Iterable[Reduction[Any, Any]]]) -> None:
    """Reads each process once, for what the rules always need and `also` for what that names.

    A rule that has found something may read it again, to say where.
    """
    has_peers = len(ranks_in(run.events)) > 1
    for process in run.processes:
        needed: list[Reduction[Any, Any]] = [CostsByPlace(), Peaks(), *also(process)]
        if run.skeleton(process).loops:
            needed += [PartsOfUnits(), memory_rules.Growth()]
        run.gather(process, *needed, *(rank_reductions(run, process) if has_peers else ()))


def findings_of(run: Run) -> list[Finding]:
    """Worst first. What several ranks share is listed once, with the worst rank's cost."""
    gather_evidence(run, lambda _: ())
    batches, ranked = batches_of(run), []
    for scope, weight, steps in _subjects(run):
        evidence = Evidence(run, scope, batches)
        for share, finding in (found for rule in _TIME_RULES for found in rule(evidence)):
            cost_ns = finding.cost_ns and finding.cost_ns * scope.count // steps
            ranked.append(
                (share * weight, _of(run, scope.process, replace(finding, cost_ns=cost_ns)))
            )
    for peak in peaks_of(run):
        for share, finding in (found for rule in _MEMORY_RULES for found in rule(run, peak)):
            ranked.append((share, _of(run, peak.process, finding)))
    ranked += rank_rules.straggler(run)
    distinct: dict[object, Finding] = {}
    for _, finding in sorted(ranked, key=lambda pair: -pair[0]):
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    return list(distinct.values())


def _of(run: Run, process: int, finding: Finding) -> Finding:
    return replace(finding, process=process, rank=run.events.processes[process].rank)


def _subjects(run: Run) -> Iterator[tuple[Scope, float, int]]:
    """What is worth advice, its share of its thread's work, and the steps to spread it over."""
    main = scopes(run)[0]
    if not main.series or steps_are_a_sliver(run.skeleton(main.process)):
        yield whole_scope(run.skeleton(main.process)), 1, 1
        return
    for skeleton in run.skeletons:
        every = series_scopes(skeleton) if skeleton.main_loop else []
        total_ns: Counter[int] = Counter()
        for scope in every:
            total_ns[scope.thread] += scope.times.ns
        for scope in every:
            weight = scope.times.ns / max(1, total_ns[scope.thread])
            is_saving = scope.series and scope.series.sort.stage == Stage.CHECKPOINT
            if scope.index == MAIN_LOOP or (weight >= _LEAST_WEIGHT and not is_saving):
                yield scope, weight, (scope if scope.loop else every[0]).count
