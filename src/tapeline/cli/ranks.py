from pathlib import Path
from typing import Annotated

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    TraceArgument,
    limit_option,
    on_cluster,
    show,
    showing_progress,
)


def ranks(
    path: TraceArgument,
    ray: RayOption = None,
    limit: Annotated[int | None, limit_option("Ranks to keep", 16)] = None,
    steps: StepsOption = None,
    process: ProcessOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ranks side by side, who is late, and where it loses the time."""
    from tapeline.api.ranks import ranks_answer

    with on_cluster(ray), showing_progress():
        if process is None:
            answer = ranks_answer(Path(path), path, ray, limit, steps)
        else:  # only the whole trace gives a process its number
            from tapeline.api.reading import load

            answer = load(path, ray=ray).ranks(limit=limit, steps=steps, process=process)
    show(answer, as_json)
