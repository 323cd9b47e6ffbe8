import warnings
from pathlib import Path
from typing import Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    RayOption,
    StepsOption,
    TraceArgument,
    console,
    opened,
    selected_in,
    write_json,
)
from tapeline.render.text import plain
from tapeline.units import size

_NEXT = {
    ".folded": "Weights are nanoseconds. Open it at https://speedscope.app",
    ".parquet": "Read it with DuckDB, pandas or Polars.",
}


def export(
    path: TraceArgument,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A .json, .json.gz, .pftrace, .folded or .parquet file."
        ),
    ],
    steps: StepsOption = None,
    time: Annotated[
        str | None, typer.Option(metavar="A:B", help="Only this time from the start: 1.5s:2s.")
    ] = None,
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="The table for Parquet, if not spans.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a timeline for Perfetto, stacks for a flame graph, or a table."""
    from tapeline.readers.opening import check_apart
    from tapeline.writers.export import suffix_of
    from tapeline.writers.timeline import ExportWarning

    # Before a long load.
    suffix = suffix_of(output)
    check_apart(Path(path), output)
    with opened(path, ray) as trace, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ExportWarning)
        trace.export(output, force=force, steps=steps, time=time, table=table, process=process)
        chosen = selected_in(trace, steps, process)
    for warning in caught:
        console(stderr=True).print(plain(f"tapeline: {warning.message}"), soft_wrap=True)
    written = output.stat().st_size
    if as_json:
        write_json({"path": str(output), "bytes": written})
    else:
        advice = _NEXT.get(suffix, "Open it at https://ui.perfetto.dev")
        only = f", with only {chosen}" * bool(chosen)
        console().print(plain(f"Wrote {output} ({size(written)}){only}. {advice}"), soft_wrap=True)
