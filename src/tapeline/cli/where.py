from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    TraceArgument,
    show,
    showing_progress,
)


def where(
    path: TraceArgument,
    steps: Annotated[
        str | None, typer.Option(metavar="A:B", help="As the last of these steps ended.")
    ] = None,
    process: ProcessOption = None,
    as_json: JsonOption = False,
) -> None:
    """What each thread is inside now, or was when it died."""
    from tapeline.api.reading import Trace
    from tapeline.readers.opening import open_trace

    with showing_progress():
        answer = Trace(open_trace(Path(path), only_latest=steps is None), path).where(
            steps=steps, process=process
        )
    show(answer, as_json)
