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


def tree(
    path: TraceArgument,
    depth: Annotated[int | None, typer.Option(help="Levels of calls to show at most.")] = None,
    percent: Annotated[
        float | None,
        typer.Option(help="Leave out calls under this share of the time. By default, what fits."),
    ] = None,
    fold: Annotated[
        bool, typer.Option("--fold/--no-fold", help="Fold frames that only pass a call on.")
    ] = True,
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """The calls from your lines into any library, down to operators and waits."""
    with opened(path, ray) as trace:
        answer = trace.tree(depth=depth, percent=percent, fold=fold, steps=steps, process=process)
    show(answer, as_json)
