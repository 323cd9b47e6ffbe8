"""Time between operators: the user's own Python, tiny operators, libraries, and collections."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.data_rules import FILE_CALLS
from tapeline.analysis.findings.evidence import Evidence, Location, Ranked, location_of, worst
from tapeline.analysis.time.costs import TimeCost
from tapeline.analysis.time.lines import enclosing
from tapeline.model.account.entries import Part, Reason
from tapeline.model.glossary import Line, Place
from tapeline.model.packages import STANDARD_LIBRARY, TORCH
from tapeline.schema.layout import SampleReason
from tapeline.units import duration

# Python's part of calling an operator through a module, which no rewrite of the line removes.
_CALL_NS = 10_000
_TINY_OPERATOR_NS = 10_000
_LEAST_TINY_OPERATORS = 100
_LEAST_SAMPLED_NS = 50_000_000  # below this, sampled time is too uncertain to blame a line
_OWN_PYTHON = (SampleReason.UNKNOWN, SampleReason.PYTHON)
_REMEDIES = {"tokenizers": "Tokenize once before the loop, and no more text than the model uses."}
_REMEDY = "Do it once before the loop if its result is the same, less often, or beside the loop."


def _is_own_line(where: Place) -> bool:
    return bool(where.line and where.library_line == where.line)


def _is_own_python(row: TimeCost) -> bool:
    return row.reason == Reason.PYTHON and row.cause in _OWN_PYTHON and not row.in_torch


class _LineCost(NamedTuple):
    python_ns: float
    calling_ns: float  # in tiny operators, and in calling them
    calls: float
    rows: list[TimeCost]


def _line_costs(evidence: Evidence) -> dict[Line, _LineCost]:
    """Of the user's lines, for what runs at each and in no library."""
    rows_at, calls = defaultdict(list), Counter[Line | None]()
    for row in evidence.left:
        is_computing = row.reason in (Reason.PYTHON, Reason.OPERATOR) and row.part != Part.DATA
        if is_computing and _is_own_line(row.place) and row.library in (None, TORCH):
            rows_at[row.place.line].append(row)
    for where, totals in evidence.costs.by_place.items():
        calls[where.line] += totals.operators * _is_own_line(where)
    found = {}
    for line, rows in rows_at.items():
        count, own = calls[line] / evidence.scope.count, list(filter(_is_own_python, rows))
        operators_ns = evidence.each(row for row in rows if row.reason == Reason.OPERATOR)
        in_torch_ns = evidence.each(rows) - operators_ns - evidence.each(own)
        python_ns = max(0, evidence.each(own) - max(0, count * _CALL_NS - in_torch_ns))
        is_optimizer = any(row.part == Part.OPTIMIZER for row in rows)
        are_tiny = count >= _LEAST_TINY_OPERATORS and 0 < operators_ns < count * _TINY_OPERATOR_NS
        if line and are_tiny and not is_optimizer:
            found[line] = _LineCost(python_ns, evidence.each(rows) - python_ns, count, rows)
        elif line and python_ns:
            found[line] = _LineCost(python_ns, 0, 0, own)
    return found


def slow_functions(evidence: Evidence) -> Iterator[Ranked]:
    """A rewrite with whole tensors removes both a function's Python and its tiny operators."""
    by_function = defaultdict(list)
    for line, cost in _line_costs(evidence).items():
        by_function[line.file, enclosing(line.function)].append((line.line, cost))
    for (file, function), costs in by_function.items():
        python_ns = sum(cost.python_ns for _, cost in costs)
        calling_ns = sum(cost.calling_ns for _, cost in costs)
        saved, is_python = evidence.exposed(python_ns + calling_ns), python_ns > calling_ns
        is_sure = not is_python or python_ns * evidence.scope.count >= _LEAST_SAMPLED_NS
        if not is_sure or not evidence.matters(saved, 0.2 if is_python else 0.25):
            continue
        by_line: defaultdict[int, float] = defaultdict(float)
        for number, cost in sorted(costs, key=lambda one: one[0]):
            by_line[number] += cost.python_ns + cost.calling_ns
        if is_python:
            code = FindingCode.PYTHON_BOUND
            message = (
                f"{function} runs Python for {duration(python_ns)} {evidence.each_step}, outside "
                "any operator. Do this with tensor operations, or move it out of the loop."
            )
        else:
            code, calls = FindingCode.TINY_OPS, sum(cost.calls for _, cost in costs)
            message = (
                f"{function} runs {calls:,.0f} operators {evidence.each_step}, at "
                f"{duration(calling_ns / calls)} each, which is mostly the cost of calling them. "
                "Batch them into larger operations, or use torch.compile."
            )
        rows = [row for _, cost in costs for row in cost.rows]
        location = file, max(by_line, key=by_line.__getitem__)
        yield evidence.host_finding(code, location, rows, saved, message)


def _library_of(row: TimeCost, drivers: set[str | None]) -> str | None:
    """Whose work it is, unless that is torch's, the model's, or that of what runs the loop."""
    if not row.is_sample or row.part == Part.DATA or row.cause == SampleReason.SLEEP:
        return None
    inner = row.place.library_line
    packages = {line.package for line in row.place.through if line.package} - {STANDARD_LIBRARY}
    is_native = row.cause == SampleReason.LIBRARY or (row.cause == SampleReason.LOCK and packages)
    if row.library and row.library not in (TORCH, "libc", *FILE_CALLS) and is_native:
        return row.library
    if not inner or not inner.package or inner.package == TORCH or row.in_torch:
        return None
    if row.reason == Reason.WAITING and row.cause != SampleReason.NETWORK:
        return None
    if inner.package in drivers or (inner.package == STANDARD_LIBRARY and packages & drivers):
        return None
    return (
        inner.package if inner.package != STANDARD_LIBRARY else min(packages, default=inner.package)
    )


def library_bound(evidence: Evidence) -> Iterator[Ranked]:
    # Between the operators of a library's model or training loop, its Python is the price of it.
    drivers: defaultdict[Line | None, set[str | None]] = defaultdict(set)
    for row in evidence.costs.time:
        is_training = row.place.layer or row.part in (Part.BACKWARD, Part.OPTIMIZER)
        if is_training and row.reason == Reason.OPERATOR:
            drivers[row.place.line].update(line.package for line in row.place.through)
    by_function: defaultdict[tuple[str, str], list[tuple[str, TimeCost]]] = defaultdict(list)
    for row in evidence.left:
        line = row.place.line
        if line and (name := _library_of(row, drivers[line] - {None, STANDARD_LIBRARY})):
            by_function[line.file, enclosing(line.function)].append((name, row))
    for named in by_function.values():
        rows = [row for _, row in named]
        spent = evidence.each(rows)
        if spent * evidence.scope.count >= _LEAST_SAMPLED_NS and evidence.matters(
            cost := evidence.exposed(spent), 0.25
        ):
            location = worst((row.place, row.ns) for row in rows)
            message = _about_library(evidence, named, location)
            yield evidence.host_finding(FindingCode.LIBRARY_BOUND, location, rows, cost, message)


def _about_library(
    evidence: Evidence, named: list[tuple[str, TimeCost]], location: Location
) -> str:
    names, functions, network_ns = Counter[str](), Counter[str](), 0
    for name, row in named:
        if location_of(row.place) == location:
            names[name] += row.ns
            network_ns += row.ns * (row.cause == SampleReason.NETWORK)
            if (inner := row.place.library_line) and inner.package:
                functions[enclosing(inner.function)] += row.ns
    ((name, ns),) = names.most_common(1)
    who = f"the {name}" if name == STANDARD_LIBRARY else name
    said = f"This line spends {duration(ns / evidence.scope.count)} {evidence.each_step} in {who}"
    said += "".join(f", most in {function}" for function, _ in functions.most_common(1))
    if 2 * network_ns > names.total():
        return f"{said}, waiting for the network. Call it less often, or on another thread."
    return f"{said}. {_REMEDIES.get(name, _REMEDY)}"


def gc_pause(evidence: Evidence) -> Iterator[Ranked]:
    rows = [row for row in evidence.left if row.reason == Reason.GARBAGE_COLLECTION]
    cost = evidence.exposed(spent := evidence.each(rows))
    if evidence.matters(cost, 0.1) and spent * evidence.scope.count >= 20_000_000:
        yield evidence.host_finding(
            FindingCode.GC_PAUSE,
            worst((row.place, row.ns) for row in rows),
            rows,
            cost,
            f"Python's garbage collector takes {duration(spent)} {evidence.each_step}, mostly "
            "here. Call gc.freeze() after set-up, collect less often, or make fewer objects.",
        )
