"""The `tapeline` command."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import tapeline
from tapeline import scratch
from tapeline.cli import (
    attach,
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
    tree,
    watch,
    where,
)
from tapeline.errors import SHORT_OF_MEMORY
from tapeline.escaping import printable
from tapeline.record import notes


class _Verbs(TyperGroup):
    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        with _escaping_usage_errors():
            return super().parse_args(context, args)

    def invoke(self, context: Any) -> Any:
        with _escaping_usage_errors():
            return super().invoke(context)


@contextlib.contextmanager
def _escaping_usage_errors() -> Iterator[None]:
    """These repeat an argument, which a shell's `*` may have taken from any file's name."""
    try:
        yield
    except Exception as error:
        # By its attribute, since their class has moved between Typer's versions.
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = "\n".join(map(printable, message.split("\n")))
        raise


app = typer.Typer(
    cls=_Verbs,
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
    tree.tree,
    lines.lines,
    memory.memory,
    sql.sql,
    export.export,
    report.report,
    ranks.ranks,
    diff.diff,
    watch.watch,
    where.where,
    attach.attach,
    pause.pause,
    pause.resume,
    doctor.doctor,
):
    app.command(epilog=sql.EPILOG if verb is sql.sql else None)(verb)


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
        notes.say(str(error))
        sys.exit(2)
    except MemoryError:
        notes.say(SHORT_OF_MEMORY)
        sys.exit(2)
