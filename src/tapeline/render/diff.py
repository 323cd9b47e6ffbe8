"""A comparison of two runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.diff.rows import Breakdown, Change, Diff, Part, Side, TimeChange
from tapeline.events.traits import distinct_name
from tapeline.render.text import Column, Paragraph, Table, heading, plain
from tapeline.units import duration, plural, quantity, size

_NEARLY_ALL = 0.99  # of the time; saving more would be rounded to all of it
_EXACT = 0.002  # of the peak; a narrower interval is not worth a column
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
    if beside := [row for row in found.beside if row.verdict != "noise" or not limit]:
        yield Text()
        yield from _table(f"Beside, per {found.per}", beside, step)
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
        yield plain(found.gate.message, "bold red" if found.gate.failed else "bold")


def headline(found: Diff) -> str:
    step = found.time.total
    if step.low_ns is None or step.high_ns is None:
        return "Too few steps to judge: any change below may be noise"
    change, low, high = (
        ns / max(1, step.before_ns) for ns in (step.change_ns, step.low_ns, step.high_ns)
    )
    subject = "The step" if found.per == "step" else "An item"
    if step.verdict == "noise":
        return f"{subject}'s change is within noise: {_percent(change)} ({low:+.0%} to {high:+.0%})"
    if -low > _NEARLY_ALL:
        usual, least, most = (
            step.before_ns / max(1, step.before_ns + ns)
            for ns in (step.change_ns, step.high_ns, step.low_ns)
        )
        return f"{subject} is {usual:,.0f} times as fast ({least:,.0f} to {most:,.0f} times)"
    least, most = sorted((abs(low), abs(high)))
    verdict = f"is {change:.0%} slower" if change > 0 else f"takes {-change:.0%} less time"
    return f"{subject} {verdict} ({least:.0%} to {most:.0%})"


def remarks(found: Diff) -> list[str]:
    """What a reader needs to know about the figures."""
    said = []
    if found.per == "item":
        said.append(
            f"A step has {quantity(found.before.items)} before and {quantity(found.after.items)} "
            f"after, {found.after.counted}. So all times are per item."
        )
    if paced := [side for side, run in _sides(found) if run.paced_by == "device"]:
        said.append(
            f"The device set the pace {' and '.join(paced)}, so a step lasts until the work that "
            "it queued is done. The host's tables need not add up to that."
        )
    waits = [
        f"{duration(run.core_wait_ns)} {side}" for side, run in _sides(found) if run.core_wait_ns
    ]
    if waits:
        each = " per step" * (found.per == "item")
        said.append(f"Waits for a busy core are left out: {', '.join(waits)}{each}.")
    return said


def _sides(found: Diff) -> list[tuple[str, Side]]:
    return [("before", found.before), ("after", found.after)]


def _percent(change: float) -> str:
    return f"{change:+.0%}" if abs(change) >= 0.005 else "0%"


def _steps(run: Side) -> str:
    if not run.steps:
        return "the whole run"
    warm_up = f" after {run.warm_up:,} of warm-up" * bool(run.warm_up)
    return f"{plural(run.steps, 'step')}{warm_up}" + f", rank {run.rank}" * (run.rank is not None)


def _row(row: Change, total: Change) -> _Row:
    unit: Callable[[float | None], str]
    if isinstance(row, TimeChange):
        unit, values = duration, (row.before_ns, row.after_ns, row.change_ns)
        low, high = row.low_ns, row.high_ns
    else:
        unit, values = size, (row.before_bytes, row.after_bytes, row.change_bytes)
        is_exact = row.high_bytes - row.change_bytes <= _EXACT * total.before_bytes
        low, high = (None, None) if is_exact else (row.low_bytes, row.high_bytes)

    def signed(value: int | None) -> str:
        return "+" * bool(value and value > 0) + unit(value)

    interval = "" if low is None else f"{signed(low)} to {signed(high)}"
    if row.verdict == "noise":
        interval = "within noise"
    return _Row(row, unit(values[0] or None), unit(values[1] or None), signed(values[2]), interval)


def _total(total: Change) -> str:
    row = _row(total, total)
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
            yield from _table(title, notable[: limit or None], found.total)
            if limit and len(notable) > limit:
                yield plain(f"and {len(notable) - limit:,} more (a limit of 0 shows all)", "dim")
        elif rows:
            quiet.append(title.lower())
    if quiet and (isinstance(found.total, TimeChange) or found.total.verdict != "noise"):
        names = " and ".join(filter(None, (", ".join(quiet[:-1]), quiet[-1])))
        if len(quiet) < sum(map(bool, tables.values())):
            yield Text()
        yield Paragraph(f"All {names} are within noise.")


def _table(title: str, changes: Sequence[Change], total: Change) -> Iterator[RenderableType]:
    rows = [_row(change, total) for change in changes]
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
        return distinct_name(part.name)
    if part.line is None or part.before_line is None:
        return f"{part.name} ({'gone' if part.line is None else 'new'})"
    return part.name + f" (was {part.before_line})" * (part.line != part.before_line)
