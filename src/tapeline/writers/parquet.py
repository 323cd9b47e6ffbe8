"""Writes one of the public tables as Parquet."""

import os
from pathlib import Path

import duckdb

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.model.selected import Selected
from tapeline.tables import database_of
from tapeline.tables.conditions import has_times
from tapeline.tables.spilling import reason_of


def write(selected: Selected, table: str, path: Path) -> None:
    database = database_of(selected)
    names = database.public_names
    # Only a name from this list goes into a query.
    if (name := str(table).lower()) not in names:
        raise ArgumentError(f"There is no table {table!r}. Choose from {', '.join(names)}.")
    query = f"from {name}"
    if selected.selection.time is not None and not has_times(name):
        raise ArgumentError(f"The table {name} covers the whole run. Leave out the time.")
    if not selected.is_everything:
        selected.require(database.sql(f"select 1 {query} limit 1").fetchall(), name)
    database.sql("set preserve_insertion_order = false")  # or rows pile up, waiting for their turn
    relation = database.sql(query)
    progress.announce(f"exporting the table {name}")
    try:
        # By descriptor, since DuckDB reads meaning into paths, and takes only those in UTF-8.
        with path.open("wb") as file:
            target = str(path.absolute()) if os.name == "nt" else f"/dev/fd/{file.fileno()}"
            relation.write_parquet(target, compression="zstd", use_tmp_file=False)
    except duckdb.IOException as error:
        raise OSError(None, reason_of(error)) from None
