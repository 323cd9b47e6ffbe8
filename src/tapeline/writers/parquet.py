"""Writes one of the public tables as Parquet."""

import os
from pathlib import Path

import duckdb
import numpy as np

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.model.selection import FOREVER, Selection
from tapeline.model.tables import Tables

# The start and end of a row, for each table whose rows have a place in time.
_EXTENTS = {
    **dict.fromkeys(("marks", "counters", "samples"), ("time_ns", "time_ns")),
    **dict.fromkeys(("steps", "collectives"), ("start_ns", "start_ns + dur_ns")),
    "allocations": (f"coalesce(alloc_ns, {-FOREVER})", f"coalesce(free_ns, {FOREVER})"),
}


def write(tables: Tables, selection: Selection, table: str, path: Path) -> None:
    names = tables.public_names
    # Only a name from this list goes into a query.
    if (name := str(table).lower()) not in names:
        raise ArgumentError(f"There is no table {table!r}. Choose from {', '.join(names)}.")
    query = f"from {name}"
    if not selection.is_everything:
        query += f" where {_condition(tables, selection, name)}"
        selection.require(tables.rows(f"select 1 {query} limit 1"), name)
    relation = tables.relation(query)
    progress.announce(f"exporting the table {name}")
    try:
        # By descriptor, since DuckDB reads meaning into paths, and takes only those in UTF-8.
        with path.open("wb") as file:
            target = str(path.absolute()) if os.name == "nt" else f"/dev/fd/{file.fileno()}"
            relation.write_parquet(target, compression="zstd", use_tmp_file=False)
    except duckdb.IOException as error:
        raise OSError(None, str(error).splitlines()[0].rpartition(": ")[2]) from None


def _condition(tables: Tables, selection: Selection, name: str) -> str:
    if name in ("spans", "flows"):
        kept = f"in (from {tables.from_columns(id=np.flatnonzero(selection.spans))})"
        return f"id {kept}" if name == "spans" else f"from_id {kept} and to_id {kept}"
    if name not in _EXTENTS:
        raise ArgumentError(f"The table {name} covers the whole run. Leave out steps and time.")
    windows = tables.from_rows(
        "owner int, opens bigint, closes bigint",
        (
            (process, start, end)
            for process, found in enumerate(selection.windows)
            for start, end in zip(found.start.tolist(), found.end.tolist(), strict=True)
        ),
    )
    start, end = _EXTENTS[name]
    return f"""exists (from {windows}
        where owner = process and {start} < closes and greatest({end}, {start} + 1) > opens)"""
