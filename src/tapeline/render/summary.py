"""The summary screen."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.problems import Problem
from tapeline.analysis.summary import Summary
from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime, display_name
from tapeline.analysis.time.overhead import Overhead
from tapeline.events.kinds import Kind
from tapeline.render import device, earlier, memory, reasons, stages, steps, top
from tapeline.render.text import (
    Column,
    Paragraph,
    Table,
    file_names,
    heading,
    plain,
    printable,
)
from tapeline.units import duration, flops, place, plural, quantity, share, size

_FINDINGS = _MODELS = 5
_LONGEST_LAYER = 20  # in a finding's first line


def summary(found: Summary, path: str) -> Iterator[RenderableType]:
    processes = f"{plural(found.processes, 'process')}, " * (found.processes > 1)
    yield heading(
        printable(found.name or path),
        f"{'was recorded' if found.has_gaps else 'ran'} for {duration(found.dur_ns)}: "
        f"{processes}{plural(found.spans, 'span')}",
    )
    if found.processes > 1 or found.rank is not None:
        yield Paragraph(f"Figures are those of {whose(found.process, found.rank)}.")
    yield from stages.overview(found.stages)
    shown = found.steps.kinds[0].stage if found.steps and found.per_step else None
    yield from stages.details(found.stages, shown, found.process)
    whole = "a step" if found.per_step else "the run"
    if found.steps:
        yield Text()
        yield steps.headline(found.steps)
        if found.per_step:
            yield from steps.parts(found.steps)
        else:
            yield Paragraph(
                "The steps are a sliver of the run, so what follows is of the whole run."
            )
    yield from reasons.reasons(found.reasons, found.cores, whole)
    if found.steps and found.per_step:
        yield from steps.other_kinds(found.steps)
    if found.earlier_steps:
        yield Text()
        yield from earlier.earlier_steps(found.earlier_steps, path, found.processes > 1)
    if compiling := found.compiling:
        again = f", {compiling.recompilations:,} of them again" * bool(compiling.recompilations)
        count = plural(compiling.compilations, "compilation")
        yield Text()
        yield heading("Compiling", f"took {duration(compiling.total_ns)}: {count}{again}")
    if found.devices:
        yield Text()
        yield from device.devices(found.devices)
    for table in _tables(found):
        yield Text()
        yield table
    yield from _models(found)
    if found.peak:
        roles = [row for row in found.peak.by_role if row.bytes * 20 >= found.peak.bytes]
        yield Text()
        on = _on(found.process, found.peak_process, found.peak_rank)
        yield heading(f"Peak memory{on}", memory.describe(found.peak))
        yield Paragraph(", ".join(f"{row.role} {size(row.bytes)}" for row in roles))
    if found.overhead:
        yield Text()
        yield from _overhead(found.overhead, whole)
    if found.health:
        yield Text()
        yield heading("Health")
        yield from (Paragraph(describe_problem(problem)) for problem in found.health)
    if found.findings:
        yield Text()
        yield heading("Findings")
        for number, finding in enumerate(found.findings[:_FINDINGS], 1):
            yield Text(f"{number}. ") + finding_title(finding, found.per_step, found.process)
            yield Paragraph(finding.message, 3)
        if more := found.findings[_FINDINGS:]:
            yield plain(f"and {len(more)} more in the table `findings`")
    yield Text()
    verb = "lines" if found.lines else "top"
    if found.in_library or found.model_is_in_library:
        verb = "tree"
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


def _models(found: Summary) -> Iterator[RenderableType]:
    """Where those that the screen names come from, if they share a class."""
    named = {row.model for row in found.modules}
    named |= {one.model or "" for one in found.steps.kinds[:_MODELS]} if found.steps else set()
    alike = defaultdict(list)
    for model in found.models:
        if model.model in named:
            alike[top.whence(model)].append(model.model)
    if alike:
        yield Text()
    for whence, names in alike.items():
        who = names[0] if len(names) == 1 else f"Each of {', '.join(names)}"
        yield Paragraph(f"{who} {whence}.", 0)


def whose(process: int | None, rank: int | None) -> str:
    return f"process {process}" if rank is None else f"rank {rank}"


def _on(main: int, process: int | None, rank: int | None) -> str:
    """For a figure that need not be the main process's."""
    return f" on {whose(process, rank)}" * (process is not None and process != main)


def _overhead(found: Overhead, whole: str) -> Iterator[RenderableType]:
    part = share(found.ns, found.of_ns) if found.ns * 100 >= found.of_ns else "under 1%"
    most = found.events[0]
    yield heading(
        "Overhead",
        f"about {duration(found.ns)}, {part} of {whole}: "
        f"{plural(most.count, most.event)} at {duration(most.each_ns)}"
        + ", and more"
        * (most.count * most.each_ns < 0.8 * found.ns),
    )
    if found.ns * 100 >= found.of_ns:
        yield Paragraph("It is taken out of the step and the rankings, and left in the stages.")


def _times(
    rows: list[Any], per_step: bool, on_host: str, on_device: str = "device_ns"
) -> list[Column[Any]]:
    time = "per step" if per_step else "time"
    host: Column[Any] = Column(time, lambda row: duration(getattr(row, on_host)))
    if not top.on_device(rows):
        return [host]
    title = "device/step" if per_step else "device"
    return [
        Column(title, lambda row: duration(getattr(row, on_device))),
        replace(host, title="host"),
    ]


def _with_passes(rows: list[Any], per_step: bool, on_host: str) -> list[Column[Any]]:
    first, *host = _times(rows, per_step, on_host)
    return [first, *(top.DEVICE_PASSES if host else [top.FORWARD, top.BACKWARD]), *host]


def lines_table(rows: list[CodeTime], per_step: bool, in_library: bool) -> Table[CodeTime]:
    names = file_names(row.file for row in rows)
    title = "Lines, in libraries" if in_library else "Lines"
    return Table(
        rows,
        [
            Column(title, lambda row: f"{names[row.file]}:{row.line}", is_text=True),
            *_with_passes(rows, per_step, "self_ns"),
            top.source_column(),
        ],
    )


def layers_table(rows: list[ModuleTime], per_step: bool) -> Table[ModuleTime]:
    several = len({row.model for row in rows}) > 1
    return Table(
        rows,
        [
            Column("Layers", lambda row: display_name(row.model, row.module, several), True),
            *_with_passes(rows, per_step, "total_ns"),
            Column("python", _notable_python, spare=1),
            Column("work", lambda row: flops(row.flops), spare=3 * top.on_device(rows)),
            Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=2),
        ],
    )


def _tables(found: Summary) -> Iterator[RenderableType]:
    if found.lines:
        yield lines_table(found.lines, found.per_step, bool(found.in_library))
    if found.classes:
        yield Table(
            found.classes,
            [
                Column("Layers by class", lambda row: row.name, is_text=True),
                Column("count", lambda row: f"{row.count:,}"),
                *_with_passes(found.classes, found.per_step, "total_ns"),
                Column("rate", lambda row: flops(row.flops_per_s, "/s"), spare=2),
                Column("where", top.layer_paths, is_text=True, spare=1, style="dim"),
            ],
        )
    elif found.modules:
        yield layers_table(found.modules, found.per_step)
    if found.operators:
        only_operators = all(row.kind == Kind.OPERATOR for row in found.operators)
        keys = (
            ("self_per_step_ns", "device_per_step_ns")
            if found.per_step
            else ("self_ns", "device_ns")
        )
        yield Table(
            found.operators,
            [
                Column("Operators" if only_operators else "Spans", top.operator_name, is_text=True),
                *_times(found.operators, found.per_step, *keys),
                Column(
                    "calls",
                    lambda row: quantity(row.calls_per_step if found.per_step else row.calls),
                ),
                Column("rate", lambda row: flops(row.flops_per_s, "/s")),
            ],
        )


def _notable_python(row: ModuleTime) -> str:
    is_notable = (row.python_ns or 0) * 10 > row.total_ns and not row.device_ns
    return duration(row.python_ns) if is_notable else ""


def finding_title(finding: Finding, per_step: bool, main: int) -> Text:
    """`main` is the process that needs no mention."""
    cost = size(finding.cost_bytes) or duration(finding.cost_ns or None)
    layer = display_name(finding.model or "", finding.module) if finding.module else ""
    is_per_step = (
        per_step and cost and (not finding.cost_bytes or finding.code == FindingCode.MEMORY_GROWTH)
    )
    return Text.assemble(
        (finding.code, "bold yellow"),
        printable(f" at {place(finding.file, finding.line)}" * bool(finding.file)),
        printable(f" in {layer}" * (0 < len(layer) <= _LONGEST_LAYER)),
        _on(main, finding.process, finding.rank),
        f": {cost}{' per step' * bool(is_per_step)}" * bool(cost),
    )
