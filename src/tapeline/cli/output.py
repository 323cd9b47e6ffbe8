"""What the verbs share: their common arguments, progress, and printing."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from tapeline import progress
from tapeline.render.text import plain

if TYPE_CHECKING:
    from tapeline.api.reading import Trace
    from tapeline.render.answer import Answer

TraceArgument = Annotated[
    str, typer.Argument(metavar="TRACE", help="A tape, a Chrome JSON file, or a folder of either.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
StepsOption = Annotated[
    str | None, typer.Option(metavar="A:B", help="Only these steps, as a Python slice: 10:20.")
]
ProcessOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="Only this process, by its number, which may not be its rank."),
]


def limit_option(what: str, printed: int) -> Any:
    words = f"{what}; 0 for all. By default, text has {printed} and JSON has all."
    return typer.Option("--limit", "-n", min=0, metavar="N", help=words)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """A spinner on a terminal, and a line every few seconds in a log. Quick work shows nothing."""
    errors = console(stderr=True)
    status = errors.status("")
    due = time.monotonic() + (0.5 if errors.is_terminal else 3)

    def show(activity: str) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        if errors.is_terminal:
            status.update(plain(activity))
            status.start()
        else:
            errors.print(plain(f"tapeline: {activity}"))
            due = time.monotonic() + 3

    token = progress.listener.set(show)
    try:
        yield
    finally:
        progress.listener.reset(token)
        status.stop()


@contextlib.contextmanager
def opened(path: str, *, warn: bool = True) -> Iterator["Trace"]:
    """With `warn`, says on stderr what the trace lacks, which any figure from it then lacks too."""
    from tapeline.analysis.problems import problems
    from tapeline.api.reading import load
    from tapeline.render.summary import describe_problem

    with showing_progress():
        trace = load(path)
        yield trace
    for problem in problems(trace._run.events) if warn else ():
        console(stderr=True).print(plain(f"tapeline: {describe_problem(problem)}"), soft_wrap=True)


def selected_in(trace: "Trace", steps: str | None, process: int | None) -> str | None:
    """For a verb whose result has no room to say so itself."""
    from tapeline.model.choosing import choose, described

    return described(trace._run, choose(trace._run, steps, process))


def show(answer: "Answer", as_json: bool) -> None:
    if as_json:
        write_json(answer.data)
    else:
        console().print(answer, crop=False)


def write_json(data: object) -> None:
    import json

    sys.stdout.write(json.dumps(data, indent=2) + "\n")
