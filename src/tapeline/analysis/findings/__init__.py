"""The few things most worth fixing."""

from dataclasses import astuple

from tapeline.analysis.findings import memory_rules, time_rules
from tapeline.analysis.findings.evidence import Evidence, Finding
from tapeline.analysis.memory import heaps
from tapeline.analysis.scope import scopes
from tapeline.trace.tables import Tables

_TIME_RULES = [
    time_rules.data_wait,
    time_rules.python_bound,
    time_rules.hot_module,
    time_rules.tiny_ops,
    time_rules.gc_pause,
    time_rules.recompile,
    time_rules.slow_step,
    time_rules.oversubscribed,
]
_MEMORY_RULES = [memory_rules.memory_peak, memory_rules.memory_growth]


def findings_table(tables: Tables) -> str:
    """Worst first. What several ranks share is listed once, with the worst rank's cost."""
    evidence = [Evidence(tables, scope) for scope in scopes(tables)]
    ranked = [found for one in evidence for rule in _TIME_RULES for found in rule(one)]
    ranked += [
        found for heap in heaps(tables) for rule in _MEMORY_RULES for found in rule(tables, heap)
    ]
    distinct: dict[object, Finding] = {}
    for _, finding in sorted(ranked, key=lambda pair: -pair[0]):
        distinct.setdefault((finding.code, finding.file, finding.line), finding)
    schema = (
        "code varchar, file varchar, line int, cost_ns bigint, cost_bytes bigint, message varchar"
    )
    return "from " + tables.from_rows(schema, map(astuple, distinct.values()))


def findings_of(tables: Tables) -> list[Finding]:
    return [Finding(*row) for row in tables.rows("from findings")]
