"""Writes one of the public tables as Parquet."""

from pathlib import Path

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.model.selected import Selected
from tapeline.tables import database_of
from tapeline.tables.conditions import has_times
from tapeline.tables.spilling import write_parquet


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
    write_parquet(relation, path, "zstd")
