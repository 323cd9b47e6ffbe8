"""The summary screen."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.modules import ModuleTime, display_name
from tapeline.analysis.summary import Problem, StepTime, Summary
from tapeline.render import device, memory, top
from tapeline.render.text import (
    Column,
    Paragraph,
    Table,
    bar,
    file_names,
    heading,
    plain,
    printable,
)
from tapeline.units import duration, flops, place, plural, share, size

_FINDINGS = 5


def summary(found: Summary, path: str) -> Iterator[RenderableType]:
    processes = f"{plural(found.processes, 'process')}, " * (found.processes > 1)
    yield heading(
        printable(found.name or path),
        f"ran for {duration(found.dur_ns)}: {processes}{plural(found.spans, 'span')}",
    )
    if found.steps:
        yield Text()
        yield from _steps(found.steps, found.rank)
    if compiling := found.compiling:
        again = f", {compiling.recompilations:,} of them again" * bool(compiling.recompilations)
        count = plural(compiling.compilations, "compilation")
        yield heading("Compiling", f"took {duration(compiling.total_ns)}: {count}{again}")
    if found.devices:
        yield Text()
        yield from device.devices(found.devices)
    for table in _tables(found):
        yield Text()
        yield table
    if found.peak:
        roles = [row for row in found.peak.by_role if row.bytes * 20 >= found.peak.bytes]
        yield Text()
        yield heading("Peak memory", memory.describe(found.peak))
        yield Paragraph(", ".join(f"{row.role} {size(row.bytes)}" for row in roles))
    if found.health:
        yield Text()
        yield heading("Health")
        yield from (Paragraph(describe_problem(problem)) for problem in found.health)
    if found.findings:
        yield Text()
        yield heading("Findings")
        for number, finding in enumerate(found.findings[:_FINDINGS], 1):
            yield from _finding(number, finding, bool(found.steps))
        if more := found.findings[_FINDINGS:]:
            yield plain(f"and {len(more)} more in the table `findings`")
    yield Text()
    verb = "lines" if found.lines else "top"
    if found.model_is_in_library:
        verb = "top --by line --library"
    yield Text.assemble(
        ("Next: ", "dim"),
        printable(f"tapeline {verb} {shlex.quote(path)}"),
        overflow="ignore",
        no_wrap=True,
    )


def describe_problem(problem: Problem) -> str:
    numbers = ", ".join(map(str, problem.processes[:8])) + ", …" * (len(problem.processes) > 8)
    who = f"process{'es' * (len(problem.processes) > 1)} {numbers}" if numbers else ""
    times = f"{problem.count:,} times" if problem.count > max(1, len(problem.processes)) else ""
    details = ", ".join(filter(None, (who, times)))
    return f"{problem.code}{f' ({details})' * bool(details)}: {problem.message}"


def _steps(steps: StepTime, rank: int | None) -> Iterator[RenderableType]:
    whose = "" if rank is None else f" on rank {rank}"
    warm_up = f" after {steps.warm_up} of warm-up" * bool(steps.warm_up)
    yield heading(
        "A step",
        f"takes {duration(steps.mean_ns)}{whose} "
        f"(mean of {steps.count:,}{warm_up}; by {steps.found_by})",
    )
    yield Table(
        [part for part in steps.parts_ns.items() if part[1]],
        [
            Column("", lambda part: f"  {part[0]}", is_text=True),
            Column("", lambda part: duration(part[1])),
            Column("", lambda part: share(part[1], steps.mean_ns)),
            Column("", lambda part: bar(part[1], steps.mean_ns, 40), True, style="cyan"),
        ],
    )
    if steps.outside_ns > 0.1 * steps.mean_ns * steps.count:
        where = f", most at {place(steps.outside_file, steps.outside_line)}" * bool(
            steps.outside_file
        )
        yield Paragraph(f"The rest of the run took {duration(steps.outside_ns)}{where}.")


def _tables(found: Summary) -> Iterator[RenderableType]:
    time = "per step" if found.steps else "time"
    if found.lines:
        names = file_names(row.file for row in found.lines)
        yield Table(
            found.lines,
            [
                Column("Lines", lambda row: f"{names[row.file]}:{row.line}", is_text=True),
                Column(time, lambda row: duration(row.self_ns)),
                top.FORWARD,
                top.BACKWARD,
                top.source_column(),
            ],
        )
    if found.modules:
        several = len({row.model for row in found.modules}) > 1
        yield Table(
            found.modules,
            [
                Column("Layers", lambda row: display_name(row.model, row.module, several), True),
                Column(time, lambda row: duration(row.total_ns)),
                top.FORWARD,
                top.BACKWARD,
                Column("python", _notable_python, spare=1),
                Column("work", lambda row: flops(row.flops)),
                Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=2),
            ],
        )
    if found.operators:
        only_operators = all(row.kind == "op" for row in found.operators)
        yield Table(
            found.operators,
            [
                Column("Operators" if only_operators else "Spans", top.operator_name, is_text=True),
                Column(
                    time, lambda row: duration(row.self_per_step_ns if found.steps else row.self_ns)
                ),
                Column("all calls" if found.steps else "calls", lambda row: f"{row.calls:,}"),
                Column("rate", lambda row: flops(row.flops_per_s, "/s")),
            ],
        )


def _notable_python(row: ModuleTime) -> str:
    return duration(row.python_ns) if (row.python_ns or 0) * 10 > row.total_ns else ""


def _finding(number: int, finding: Finding, has_steps: bool) -> Iterator[RenderableType]:
    cost = duration(finding.cost_ns) if finding.cost_ns else size(finding.cost_bytes)
    is_per_step = has_steps and cost and finding.code != "memory_peak"
    yield Text.assemble(
        f"{number}. ",
        (finding.code, "bold yellow"),
        printable(f" at {place(finding.file, finding.line)}" * bool(finding.file)),
        f": {cost}{' per step' * bool(is_per_step)}" * bool(cost),
    )
    yield Paragraph(finding.message, 3)
