from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import JsonOption, TraceArgument, show, showing_progress


def ranks(
    path: TraceArgument,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Read the ranks on this Ray cluster.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many ranks to print; 0 for all.")] = 16,
    as_json: JsonOption = False,
) -> None:
    """Ranks side by side, who is late, and where it loses the time."""
    from tapeline.execution import ranks_at
    from tapeline.render.ranks import ranks_answer

    with showing_progress():
        found = ranks_at(Path(path), ray)
    show(ranks_answer(found, path, limit), as_json)
