"""The `tapeline` command."""

import io
import sys
from typing import Annotated

import typer

import tapeline
from tapeline import scratch
from tapeline.cli import (
    diff,
    doctor,
    export,
    lines,
    memory,
    pause,
    ranks,
    report,
    run,
    sql,
    summary,
    top,
    where,
)
from tapeline.record import notes
from tapeline.render.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.RunCommand)(run.run)
for verb in (
    summary.summary,
    top.top,
    lines.lines,
    memory.memory,
    sql.sql,
    export.export,
    report.report,
    ranks.ranks,
    diff.diff,
    where.where,
    pause.pause,
    pause.resume,
    doctor.doctor,
):
    app.command()(verb)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tapeline {tapeline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A profiler for PyTorch programs. Start with: tapeline run train.py"""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    scratch.sweep()
    try:
        app(prog_name="tapeline")
    except tapeline.Error as error:
        notes.say(printable(str(error)))
        sys.exit(2)
