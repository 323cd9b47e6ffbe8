"""What the verbs share: their common arguments, progress, and printing."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from tapeline import progress
from tapeline.escaping import printable
from tapeline.render.text import plain
from tapeline.schema.health import HealthCode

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
RayOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Read the processes on this Ray cluster.")
]


def limit_option(what: str, printed: int) -> Any:
    words = f"{what}; 0 for all. By default, text has {printed} and JSON has all."
    return typer.Option("--limit", "-n", min=0, metavar="N", help=words)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """A bar on a terminal, unless the work is quick. A log gets nothing."""
    errors, due = console(stderr=True), time.monotonic() + 0.5
    if not errors.is_terminal:
        yield
        return
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Column

    words = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    bar = Progress(
        BarColumn(20),
        TaskProgressColumn(),
        words,
        console=errors,
        transient=True,
        redirect_stdout=False,
    )
    tasks = {has_total: bar.add_task("", total=has_total or None) for has_total in (True, False)}

    def show(activity: str, done: float | None) -> None:
        for has_total, task in tasks.items():
            is_shown = has_total == (done is not None)
            bar.update(task, description=printable(activity), completed=done, visible=is_shown)
        if time.monotonic() > due:
            bar.start()

    token = progress.listener.set(show)
    try:
        yield
    finally:
        progress.listener.reset(token)
        if bar.live.is_started:
            bar.stop()


def on_cluster(ray: str | None) -> contextlib.AbstractContextManager[object]:
    """One connection for all of a verb's passes."""
    from tapeline.execution.on_ray import connected

    return contextlib.nullcontext() if ray is None else connected(ray)


@contextlib.contextmanager
def opened(path: str, ray: str | None = None, *, warn: bool = True) -> Iterator["Trace"]:
    """With `warn`, says on stderr what the trace lacks, which any figure from it then lacks too."""
    from tapeline.analysis.problems import problems
    from tapeline.api.reading import load
    from tapeline.render.summary import describe_problem

    with on_cluster(ray), showing_progress():
        trace = load(path, ray=ray)
        yield trace
        found = problems(trace._run_at_hand.events) if warn else ()
    # Only the summary lacks something for that, and says so itself.
    for problem in (one for one in found if one.code != HealthCode.MEMORY_UNREAD):
        console(stderr=True).print(plain(f"tapeline: {describe_problem(problem)}"), soft_wrap=True)


def selected_in(trace: "Trace", steps: str | None, process: int | None) -> str | None:
    """For a verb whose result has no room to say so itself."""
    from tapeline.model.choosing import choose, described

    run = trace._run_at_hand
    return described(run, choose(run, steps, process, needs_events=False))


def show(answer: "Answer", as_json: bool) -> None:
    if as_json:
        write_json(answer.data)
    else:
        console().print(answer, crop=False)


def write_json(data: object) -> None:
    import json

    sys.stdout.write(json.dumps(data, indent=2) + "\n")
