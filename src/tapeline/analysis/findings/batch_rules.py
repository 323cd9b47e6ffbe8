"""Many small calls of a model, where one large call would do."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import (
    Evidence,
    Ranked,
)
from tapeline.analysis.time.costs import TimeCost
from tapeline.analysis.time.lines import enclosing
from tapeline.analysis.time.modules import full_name
from tapeline.analysis.time.timed import stands_for
from tapeline.events import nesting
from tapeline.model.account.entries import Part, Reason
from tapeline.model.calls import ModelCalls
from tapeline.model.glossary import Line, Place
from tapeline.model.packages import TORCH
from tapeline.model.units import Stage
from tapeline.schema.layout import SampleReason
from tapeline.units import plural, quantity

_FEW_ITEMS = 4
_LEAST_CALLS = 24
_LEAST_SEQUENCES = 4
_BATCH = 32  # that the saving is worked out for
_OPERATOR_NS = 4000  # of an operator's time, what does not grow with its tensors


def unbatched(evidence: Evidence) -> Iterator[Ranked]:
    glossary, calls = evidence.run.glossary, evidence.calls
    calls = calls.take((calls.items > 0) & (calls.items <= _FEW_ITEMS))
    rows_at = defaultdict(list)
    for site, rows in nesting.rows_by(calls.site).items():
        rows_at[glossary.place(site).line].append(rows)
    for line, some in sorted(rows_at.items(), key=lambda one: -sum(map(len, one[1]))):
        mine = calls.take(np.sort(np.concatenate(some)))
        mine = mine.take(mine.module == np.bincount(mine.module).argmax())
        calls_in_all = len(mine) * stands_for(evidence.run, evidence.scope)
        if not line or calls_in_all < _LEAST_CALLS or not (factor := _may_share(evidence, mine)):
            continue
        claimed, saved = _saving(evidence, line, mine)
        cost = evidence.exposed(saved * (1 - 1 / factor))
        each_step = len(mine) / evidence.scope.count
        # With one call a step, the batch is the user's choice, and only a gross one is a fault.
        if evidence.matters(cost, 0.25 if each_step > 2 else 0.5):
            name = full_name(evidence.events.modules[mine.module[0]])
            often = (
                f"{quantity(each_step)} times {evidence.each_step}"
                if each_step > 2
                else "again and again"
            )
            items, remedy = plural(round(mine.items.mean()), "item"), _remedy(evidence, mine)
            message = (
                f"{name} is called {often} with {items}, so most of the time is the cost of a "
                f"call. {remedy}"
            )
            yield evidence.host_finding(
                FindingCode.UNBATCHED, (line.file, line.line), claimed, cost, message
            )


def _remedy(evidence: Evidence, calls: ModelCalls) -> str:
    series = evidence.scope.series
    if series and series.sort.stage == Stage.GENERATION:
        return "Run many prompts or environments side by side, with one call for all."
    if calls.is_trained.any() and len(calls) <= 2 * evidence.scope.count:
        return "Raise the batch size."
    return "If the calls do not depend on one another, stack their inputs and make one."


def _may_share(evidence: Evidence, calls: ModelCalls) -> int:
    """How many could be one. The tokens of one sequence cannot, but those of several can."""
    labels, index = np.unique(calls.batch, return_inverse=True)
    described = [evidence.events.labels[one] for one in labels.tolist()]
    shapes = [json.loads(one.shapes or "[[]]")[0] for one in described]
    are_tokens = all(re.search("(?i)long|int", one.dtypes or "") for one in described)
    if not are_tokens or any(len(shape) != 2 for shape in shapes):
        return _BATCH
    length = np.array([shape[1] for shape in shapes])[index]
    goes_on = (length[1:] == 1) | (np.diff(length) == 1)
    if goes_on.mean() < 0.5:
        return _BATCH
    sequences = int((~goes_on).sum()) + 1
    return min(sequences, _BATCH) * (sequences >= _LEAST_SEQUENCES)


def _saving(evidence: Evidence, line: Line, calls: ModelCalls) -> tuple[list[TimeCost], float]:
    """What is paid for each call: on its line, on those that run as often, and in autograd."""
    by_place, count = evidence.costs.by_place, evidence.scope.count
    operators = Counter[Line | None]()
    for where, totals in by_place.items():
        operators[where.line] += totals.operators
    function = line.file, enclosing(line.function)
    is_whole_step = len(calls) <= 2 * count

    def is_repeated(where: Place) -> bool:
        if is_whole_step or line in where.through:
            return True
        beside = (one for one in where.through if (one.file, enclosing(one.function)) == function)
        return any(beside) and operators[where.line] >= len(calls)

    rows = [row for row in evidence.left if is_repeated(row.place) and row.part != Part.DATA]
    rows = [
        row
        for row in rows
        if row.reason == Reason.OPERATOR
        or (
            row.reason == Reason.PYTHON
            and row.library in (None, TORCH)
            and (row.in_torch or row.place.layer or operators[row.place.line])
        )
    ]
    if calls.is_trained.any():
        taken = set(map(id, rows))
        rows += [
            r for r in evidence.left if r.cause == SampleReason.AUTOGRAD and id(r) not in taken
        ]
    saved, in_operators = 0.0, Counter[Place]()
    for row in rows:
        if row.reason == Reason.OPERATOR and row.part != Part.OPTIMIZER:
            in_operators[row.place] += row.ns
        else:
            saved += row.ns
    for where, ns in in_operators.items():
        totals = by_place[where]
        saved += min(
            ns, totals.thin_ns + min(max(0, ns - totals.flop_ns), totals.operators * _OPERATOR_NS)
        )
    return rows, saved / count
