from typing import Annotated

import typer

from tapeline.cli.output import JsonOption, TraceArgument, opened, show


def top(
    path: TraceArgument,
    by: Annotated[
        str,
        typer.Option(help="op, shape, module, class, line, function, package, kernel or thread."),
    ] = "op",
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, help="Rows to print; 0 for all. JSON has all.")
    ] = 20,
    library: Annotated[
        bool | None,
        typer.Option(
            "--library/--no-library",
            help="Rank libraries' lines too, or yours alone. By default, whichever has the time.",
            show_default=False,
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """A ranked table of where the time went."""
    with opened(path) as trace:
        answer = trace.top(by, limit=limit, library=library)
    show(answer, as_json)
