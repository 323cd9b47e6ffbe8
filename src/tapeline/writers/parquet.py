"""Writes one of the public tables as Parquet."""

import os
from pathlib import Path

import duckdb
import numpy as np

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.model.selected import Selected
from tapeline.model.selection import FOREVER
from tapeline.model.whole import Whole
from tapeline.tables import database_of
from tapeline.tables.database import Database

# The start and end of a row, for each table whose rows have a place in time.
_EXTENTS = {
    **dict.fromkeys(("marks", "counters", "samples"), ("time_ns", "time_ns")),
    **dict.fromkeys(("steps", "collectives"), ("start_ns", "start_ns + dur_ns")),
    "allocations": (f"coalesce(alloc_ns, {-FOREVER})", f"coalesce(free_ns, {FOREVER})"),
}


def write(whole: Whole, selected: Selected, table: str, path: Path) -> None:
    database = database_of(whole)
    names = database.public_names
    # Only a name from this list goes into a query.
    if (name := str(table).lower()) not in names:
        raise ArgumentError(f"There is no table {table!r}. Choose from {', '.join(names)}.")
    query = f"from {name}"
    if not selected.is_everything:
        query += f" where {_condition(database, selected, name)}"
        selected.require(database.sql(f"select 1 {query} limit 1").fetchall(), name)
    relation = database.sql(query)
    progress.announce(f"exporting the table {name}")
    try:
        # By descriptor, since DuckDB reads meaning into paths, and takes only those in UTF-8.
        with path.open("wb") as file:
            target = str(path.absolute()) if os.name == "nt" else f"/dev/fd/{file.fileno()}"
            relation.write_parquet(target, compression="zstd", use_tmp_file=False)
    except duckdb.IOException as error:
        raise OSError(None, str(error).splitlines()[0].rpartition(": ")[2]) from None


def _condition(database: Database, selected: Selected, name: str) -> str:
    if name in ("spans", "flows"):
        kept = f"in (from {database.from_columns(id=np.flatnonzero(selected.spans))})"
        return f"id {kept}" if name == "spans" else f"from_id {kept} and to_id {kept}"
    if name not in _EXTENTS:
        raise ArgumentError(f"The table {name} covers the whole run. Leave out steps and time.")
    times = database.from_rows(
        "owner int, opens bigint, closes bigint",
        (
            (process, start, end)
            for process, found in enumerate(selected.times)
            for start, end in zip(found.start.tolist(), found.end.tolist(), strict=True)
        ),
    )
    start, end = _EXTENTS[name]
    return f"""exists (from {times}
        where owner = process and {start} < closes and greatest({end}, {start} + 1) > opens)"""
