from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    TraceArgument,
    opened,
    show,
)


def lines(
    path: TraceArgument,
    file: Annotated[
        str | None, typer.Argument(help="One file, by the end of its path. It may be a library's.")
    ] = None,
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Your source, with each line's cost in the margin."""
    with opened(path, ray) as trace:
        answer = trace.lines(file, steps=steps, process=process)
    show(answer, as_json)
