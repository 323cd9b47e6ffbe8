from typing import Annotated

import typer

from tapeline.cli.output import JsonOption, console, opened, show
from tapeline.render.text import plain


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The trace to compare with.")],
    after: Annotated[
        str, typer.Argument(metavar="AFTER", help="The trace of the changed program.")
    ],
    fail_over: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if the step is this much slower beyond noise."
        ),
    ] = None,
    limit: Annotated[
        int,
        typer.Option("--limit", "-n", min=0, help="Rows in each table; 0 for all, noise included."),
    ] = 5,
    as_json: JsonOption = False,
) -> None:
    """What changed between two runs, and whether it is noise."""
    with opened(before, warn=False) as trace:
        answer = trace.diff(after, fail_over=fail_over, limit=limit)
    show(answer, as_json)
    found = answer.data
    for warning in found["warnings"] if as_json else ():
        console(stderr=True).print(plain(f"tapeline: {warning['message']}"), soft_wrap=True)
    if found["gate"] and found["gate"]["failed"]:
        raise typer.Exit(1)
