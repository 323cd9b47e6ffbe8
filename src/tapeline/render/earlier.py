"""The steps from before a ring's horizon."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.time.earlier import EarlierSteps
from tapeline.render.text import Column, Table, file_names, heading, printable
from tapeline.units import duration


def earlier_steps(found: EarlierSteps, path: str, with_process: bool) -> Iterator[RenderableType]:
    median = duration(found.median_ns)
    yield heading(
        "Earlier",
        f"step {found.first} took {median}"
        if found.count == 1
        else f"steps {found.first}-{found.last} took {median} at the median, "
        f"and {f'{found.slow:,}' if found.slow else 'none'} far longer",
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
        whose = f" --process {found.process}" * with_process
        command = f"tapeline summary {shlex.quote(path)} --steps {step.step}:{step.step + 1}{whose}"
        yield Text.assemble(("  See: ", "dim"), printable(command), overflow="ignore", no_wrap=True)
