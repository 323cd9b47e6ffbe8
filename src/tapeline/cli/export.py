from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import JsonOption, TraceArgument, console, opened, write_json
from tapeline.render.text import plain
from tapeline.units import size


def export(
    path: TraceArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .json or .json.gz file.")],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a timeline for Perfetto or chrome://tracing."""
    with opened(path) as trace:
        written = trace.export(output, force=force).stat().st_size
    if as_json:
        write_json({"path": str(output), "bytes": written})
    else:
        message = f"Wrote {output} ({size(written)}). Open it at https://ui.perfetto.dev"
        console().print(plain(message), soft_wrap=True)
