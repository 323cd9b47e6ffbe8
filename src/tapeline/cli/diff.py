import sys
from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    console,
    limit_option,
    opened,
    show,
)
from tapeline.render.text import plain


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def diff(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="The trace to compare with.")],
    after: Annotated[
        str, typer.Argument(metavar="AFTER", help="The trace of the changed program.")
    ],
    fail_over: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            parser=percent,
            help="Exit 1 if the step is over this much slower, and 2 if that cannot be judged.",
        ),
    ] = None,
    limit: Annotated[int | None, limit_option("Rows to keep in each table", 5)] = None,
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """What changed between two runs, and whether it is noise."""
    with opened(before, ray, warn=False) as trace:
        answer = trace.diff(after, fail_over=fail_over, limit=limit, steps=steps, process=process)
    show(answer, as_json)
    found = answer.data
    gate = found["gate"] or {"failed": False, "verdict": None, "message": ""}
    is_unjudged = gate["verdict"] == "unknown"
    lines = [one["message"] for one in found["warnings"] if as_json]
    if is_unjudged and (as_json or not sys.stdout.isatty()):  # else it is on the screen already
        lines = [line for line in lines if line not in gate["message"]] + [gate["message"]]
    for line in lines:
        console(stderr=True).print(plain(f"tapeline: {line}"), soft_wrap=True)
    if gate["failed"]:
        raise typer.Exit(2 if is_unjudged else 1)
