import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    RayOption,
    TraceArgument,
    console,
    opened,
    selected_in,
    write_json,
)
from tapeline.render.text import plain
from tapeline.units import size


def report(
    path: TraceArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .html file. By default, named after the trace."),
    ] = None,
    opens: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
    steps: Annotated[
        str | None,
        typer.Option(metavar="A:B", help="Show every span of these steps, and outline the rest."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="BEFORE", help="Also show what changed since this earlier trace."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    process: Annotated[
        int | None, typer.Option(metavar="N", help="Give the figures of this process alone.")
    ] = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """One page that shows the whole run, and needs no server or network."""
    from tapeline.report.assembly import target_of

    output = target_of(path, output, force)  # before a long load
    with opened(path, ray) as trace:
        trace.report(output, force=force, steps=steps, against=against, process=process)
        chosen = selected_in(trace, None, process)
    written = output.stat().st_size
    if as_json:
        write_json({"path": str(output), "bytes": written})
    else:
        advice = "" if opens else " Open it in any browser."
        only = f", for {chosen}" * bool(chosen)
        console().print(plain(f"Wrote {output} ({size(written)}){only}.{advice}"), soft_wrap=True)
    if opens and not webbrowser.open(output.absolute().as_uri()):
        message = f"tapeline: found no browser here. Copy {output} to a machine that has one."
        console(stderr=True).print(plain(message), soft_wrap=True)
