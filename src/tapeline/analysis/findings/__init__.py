"""The few things most worth fixing."""

from collections.abc import Callable, Iterable
from typing import Any

from tapeline.analysis.findings import device_rules, memory_rules, rank_rules, time_rules
from tapeline.analysis.findings.evidence import Evidence, Finding, batches_of
from tapeline.analysis.memory.heaps import Peaks, peaks_of
from tapeline.analysis.ranks.digest import rank_reductions
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.step_parts import PartsOfUnits
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Reduction, Run

_TIME_RULES = [
    time_rules.data_wait,
    time_rules.python_bound,
    time_rules.hot_module,
    time_rules.tiny_ops,
    time_rules.gc_pause,
    time_rules.recompile,
    time_rules.slow_step,
    time_rules.oversubscribed,
    device_rules.host_sync,
    device_rules.pageable_copy,
    device_rules.device_idle,
    device_rules.launch_bound,
]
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
    batches = batches_of(run)
    evidence = (Evidence(run, scope, batches) for scope in scopes(run))
    ranked = [found for one in evidence for rule in _TIME_RULES for found in rule(one)]
    ranked += [
        found for peak in peaks_of(run) for rule in _MEMORY_RULES for found in rule(run, peak)
    ]
    ranked += rank_rules.straggler(run)
    distinct: dict[object, Finding] = {}
    for _, finding in sorted(ranked, key=lambda pair: -pair[0]):
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    return list(distinct.values())
