"""The steps from before a ring's horizon."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.time.earlier import EarlierSteps
from tapeline.render.text import Column, Table, file_names, heading, printable
from tapeline.units import duration, plural


def earlier_steps(found: EarlierSteps, path: str, process: int | None) -> Iterator[RenderableType]:
    """`process` is given if there are several."""
    numbers = f"{found.first}" + f" to {found.last}" * (found.last > found.first)
    verdict = f"{found.slow:,} took far longer" if found.slow else "none took far longer"
    yield heading(
        "Before that",
        f"{plural(found.count, 'step')} ({numbers}) took {duration(found.median_ns)} "
        f"at the median; {verdict}",
    )
    if not found.slowest:
        return
    names = file_names(row.file for row in found.slowest if row.file)
    yield Table(
        found.slowest,
        [
            Column("  step", lambda row: f"  {row.step}", is_text=True),
            Column("took", lambda row: duration(row.dur_ns)),
            Column("after", lambda row: duration(row.after_ns), spare=1),
            Column(
                "most on",
                lambda row: (
                    f"{names[row.file]}:{row.line}"
                    if row.file
                    else ""
                    if row.is_kept
                    else "not kept"
                ),
                is_text=True,
            ),
            Column("", lambda row: duration(row.line_ns), spare=2),
            Column(
                "source",
                lambda row: (row.source or "").strip(),
                True,
                style="dim",
                keeps_start=True,
                yields=True,
            ),
        ],
    )
    if step := next((row for row in found.slowest if row.is_kept), None):
        whose = f" --process {process}" * (process is not None)
        command = f"tapeline summary {shlex.quote(path)} --steps {step.step}:{step.step + 1}{whose}"
        yield Text.assemble(("  See: ", "dim"), printable(command), overflow="ignore", no_wrap=True)
