from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    RayOption,
    StepsOption,
    TraceArgument,
    opened,
    show,
)


def memory(
    path: TraceArgument,
    process: Annotated[
        int | None,
        typer.Option(metavar="N", help="Its number; by default, the one with the highest peak."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="As in cpu or cuda:1; by default, the fullest GPU.")
    ] = None,
    end: Annotated[bool, typer.Option("--end", help="Show the end instead of the peak.")] = False,
    steps: StepsOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """What was alive at the peak, by role, line and module."""
    with opened(path, ray) as trace:
        answer = trace.memory(process=process, device=device, end=end, steps=steps)
    show(answer, as_json)
