from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    TraceArgument,
    limit_option,
    opened,
    show,
)


def top(
    path: TraceArgument,
    by: Annotated[
        str,
        typer.Option(help="op, shape, module, class, line, function, package, kernel or thread."),
    ] = "op",
    limit: Annotated[int | None, limit_option("Rows to keep", 20)] = None,
    library: Annotated[
        bool | None,
        typer.Option(
            "--library/--no-library",
            help="Rank libraries' lines too, or yours alone. By default, whichever has the time.",
            show_default=False,
        ),
    ] = None,
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """A ranked table of where the time went."""
    with opened(path, ray) as trace:
        answer = trace.top(by, limit=limit, library=library, steps=steps, process=process)
    show(answer, as_json)
