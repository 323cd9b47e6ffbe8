"""A comparison of two runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.diff.rows import Breakdown, Change, Diff, Part, Run, TimeChange
from tapeline.render.text import Column, Paragraph, Table, heading, plain
from tapeline.render.top import short_name
from tapeline.units import duration, plural, size

_NOTABLE = 0.05  # a smaller change of the machine's is not worth a remark
_UNDECIDED = ("noise", "unknown")


class _Row(NamedTuple):
    part: Part
    before: str
    after: str
    change: str
    interval: str


def diff(found: Diff, limit: int | None) -> Iterator[RenderableType]:
    step = found.time.total
    colour = {"slower": "bold red", "faster": "bold green"}.get(step.verdict, "bold")
    yield plain(headline(found), colour)
    yield Table(
        [("before", found.before, step.before_ns), ("after", found.after, step.after_ns)],
        [
            Column("", lambda row: f"  {row[0]}", is_text=True),
            Column("", lambda row: duration(row[2])),
            Column("", lambda row: _steps(row[1]), is_text=True),
            Column("", lambda row: row[1].path, is_text=True, style="dim", yields=True),
        ],
    )
    yield from map(Paragraph, remarks(found))
    yield from _tables(found.time, "Operators", limit)
    if found.device:
        yield Text()
        yield heading("Device work", _total(found.device.total))
        yield from _tables(found.device, "Kernels", limit)
    if found.memory:
        yield Text()
        device = found.memory.total.name.removeprefix("peak").removesuffix(" on cpu")
        yield heading("Peak memory", f"{device} {_total(found.memory.total)}".strip())
        yield from _tables(found.memory, "Operators", limit)
    if found.warnings:
        yield Text()
        yield heading("Warnings")
        yield from (Paragraph(warning.message) for warning in found.warnings)
    if found.gate:
        yield Text()
        yield plain(gate_result(found), "bold red" if found.gate.failed else "bold")


def headline(found: Diff) -> str:
    step = found.time.total
    if step.low_ns is None or step.high_ns is None:
        return "Too few steps to judge: any change below may be noise"
    change, low, high = (
        ns / max(1, step.before_ns) for ns in (step.change_ns, step.low_ns, step.high_ns)
    )
    if step.verdict == "noise":
        return f"The step's change is within noise: {_percent(change)} ({low:+.0%} to {high:+.0%})"
    least, most = sorted((abs(low), abs(high)))
    verdict = "slower" if step.verdict == "slower" else "shorter"
    return f"The step is {abs(change):.0%} {verdict} ({least:.0%} to {most:.0%})"


def remarks(found: Diff) -> list[str]:
    """What was put down to the machine, and what else a reader needs to judge the figures."""
    said, (ratio, discounted) = [], (found.machine.ratio, found.machine.discounted)
    if found.time.total.verdict == "unknown":
        pass
    elif ratio is None:
        said.append(
            "Too little work is the same in both runs to show the machine's speed, so the "
            "intervals allow for a change in it."
        )
    elif abs(ratio - 1) >= _NOTABLE:
        took = f"{abs(ratio - 1):.0%} {'longer' if ratio > 1 else 'less time'}"
        part = "That" if discounted == ratio else f"A factor of {discounted:.2g}"
        what = "the changes" if not found.device else "the host's changes"
        said.append(
            f"Work that is the same in both runs took {took} all round. {part} is put down to "
            f"the machine, and left out of {what}. A setting that affects everything, such as "
            "the number of threads, would look the same."
        )
    waits = [
        f"{duration(run.core_wait_ns)} {side}"
        for side, run in (("before", found.before), ("after", found.after))
        if run.core_wait_ns
    ]
    if waits:
        said.append(f"The machine was busy. Waits for a core are left out: {', '.join(waits)}.")
    return said


def gate_result(found: Diff) -> str:
    assert found.gate
    step, limit = found.time.total, f"{found.gate.percent:g}%"
    if found.gate.failed:
        return f"Failed: the step is more than {limit} slower, beyond noise."
    if step.high_ns is None:
        return f"Not checked: too few steps to tell whether the step is {limit} slower."
    if step.high_ns > step.before_ns * found.gate.percent / 100:
        return f"Passed, but the noise is too large to rule out that it is {limit} slower."
    return f"Passed: the step is not more than {limit} slower."


def _percent(change: float) -> str:
    return f"{change:+.0%}" if abs(change) >= 0.005 else "0%"


def _steps(run: Run) -> str:
    if not run.steps:
        return "the whole run"
    warm_up = f" after {run.warm_up:,} of warm-up" * bool(run.warm_up)
    return f"{plural(run.steps, 'step')}{warm_up}" + f", rank {run.rank}" * (run.rank is not None)


def _row(row: Change) -> _Row:
    unit: Callable[[float | None], str]
    if isinstance(row, TimeChange):
        unit, values = duration, (row.before_ns, row.after_ns, row.change_ns)
        low, high = row.low_ns, row.high_ns
    else:
        unit, values = size, (row.before_bytes, row.after_bytes, row.change_bytes)
        low, high = row.low_bytes, row.high_bytes

    def signed(value: int | None) -> str:
        return "+" * bool(value and value > 0) + unit(value)

    interval = "" if low is None else f"{signed(low)} to {signed(high)}"
    if row.verdict == "noise":
        interval = "within noise"
    return _Row(row, unit(values[0] or None), unit(values[1] or None), signed(values[2]), interval)


def _total(total: Change) -> str:
    row = _row(total)
    if row.before == row.after and total.verdict == "noise":
        return f"is {row.after} in both"
    return f"went from {row.before} to {row.after}: {row.change}" + (
        f" ({row.interval})" * bool(row.interval)
    )


def _tables(
    found: Breakdown[Change], operators: str, limit: int | None
) -> Iterator[RenderableType]:
    """What is beyond noise; with no limit, everything."""
    tables = {
        "Phases": found.phases,
        "Layers": found.modules,
        "Lines": found.lines,
        operators: found.operators,
    }
    quiet = []
    for title, rows in tables.items():
        notable = [row for row in rows if row.verdict != "noise"] if limit else rows
        if notable:
            yield Text()
            yield from _table(title, notable[: limit or None])
            if limit and len(notable) > limit:
                yield plain(f"and {len(notable) - limit:,} more (a limit of 0 shows all)", "dim")
        elif rows:
            quiet.append(title.lower())
    if quiet and (isinstance(found.total, TimeChange) or found.total.verdict != "noise"):
        names = " and ".join(filter(None, (", ".join(quiet[:-1]), quiet[-1])))
        if len(quiet) < sum(map(bool, tables.values())):
            yield Text()
        yield Paragraph(f"All {names} are within noise.")


def _table(title: str, changes: Sequence[Change]) -> Iterator[RenderableType]:
    rows = [_row(change) for change in changes]
    yield Table(
        rows,
        [
            Column(title, lambda row: _name(row.part), is_text=True),
            Column("before", lambda row: row.before),
            Column("after", lambda row: row.after),
            Column("change", lambda row: row.change),
            Column("interval", lambda row: row.interval),
        ],
    )
    if (first := changes[0]).source and first.verdict not in _UNDECIDED:
        yield Paragraph(f"{first.name}: {first.source.strip()[:300]}")


def _name(part: Part) -> str:
    if part.line is None and part.before_line is None:
        return short_name(part.name)
    if part.line is None or part.before_line is None:
        return f"{part.name} ({'gone' if part.line is None else 'new'})"
    return part.name + f" (was {part.before_line})" * (part.line != part.before_line)
