"""The few things most worth fixing."""

from dataclasses import astuple

from tapeline.analysis.findings import device_rules, memory_rules, rank_rules, time_rules
from tapeline.analysis.findings.evidence import Evidence, Finding
from tapeline.analysis.memory import Heap, heaps
from tapeline.analysis.scope import scopes
from tapeline.model.tables import Tables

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


def findings_table(tables: Tables) -> str:
    schema = (
        "code varchar, file varchar, line int, cost_ns bigint, cost_bytes bigint, message varchar, "
        "model varchar, module varchar"
    )
    return "from " + tables.from_rows(schema, map(astuple, findings_of(tables)))


def findings_of(tables: Tables, known_heaps: list[Heap] | None = None) -> list[Finding]:
    """Worst first. What several ranks share is listed once, with the worst rank's cost."""
    evidence = [Evidence(tables, scope) for scope in scopes(tables)]
    ranked = [found for one in evidence for rule in _TIME_RULES for found in rule(one)]
    for heap in heaps(tables) if known_heaps is None else known_heaps:
        ranked += [found for rule in _MEMORY_RULES for found in rule(tables, heap)]
    ranked += rank_rules.straggler(tables)
    distinct: dict[object, Finding] = {}
    for _, finding in sorted(ranked, key=lambda pair: -pair[0]):
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    return list(distinct.values())
