import functools
from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    on_cluster,
    show,
    showing_progress,
)
from tapeline.errors import ArgumentError


def where(
    path: Annotated[
        str | None,
        typer.Argument(
            metavar="[TRACE]", help="A tape, a Chrome JSON file, or a folder of either."
        ),
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="A:B", help="As the last of these steps ended.")
    ] = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
    pid: Annotated[
        int | None,
        typer.Option(
            "--pid",
            metavar="PID",
            help="In place of a trace: a Python process that runs, and its children.",
        ),
    ] = None,
) -> None:
    """Why a job hangs, and what each thread is inside now, or was when it died."""
    if (path is None) == (pid is None):
        raise ArgumentError("Give either a trace, or --pid with the id of a running process.")
    if pid is not None and (steps is not None or process is not None):
        raise ArgumentError("--steps and --process choose from a trace. Leave them out with --pid.")
    if pid is not None and ray is not None:
        raise ArgumentError("--ray reads a trace. Leave it out with --pid.")
    with on_cluster(ray), showing_progress():
        if pid is not None:
            from tapeline.api.where import in_process

            answer = in_process(pid)
        else:
            from tapeline.api.reading import Trace
            from tapeline.execution.imports import each_file
            from tapeline.readers.opening import open_trace

            assert path is not None
            events = open_trace(Path(path), steps is None, functools.partial(each_file, ray))
            answer = Trace(events, path, ray).where(steps=steps, process=process)
    show(answer, as_json)
