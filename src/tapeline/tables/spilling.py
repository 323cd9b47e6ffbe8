"""Tables that grow with the run. A large one is kept in the temporary folder, as Parquet."""

import glob
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import duckdb
import numpy as np

from tapeline.events import Column
from tapeline.scratch import Scratch
from tapeline.writing import explaining_lack_of_room

MOST_ROWS_HELD = 300_000
Batch = dict[str, Column]


def create(connection: duckdb.DuckDBPyConnection, name: str, batches: Iterable[Batch]) -> None:
    """There must be a batch, though it may be empty."""
    held: list[Batch] = []
    files: _Files | None = None
    for batch in batches:
        held.append(batch)
        del batch  # before the next is made
        if sum(len(next(iter(one.values()))) for one in held) > MOST_ROWS_HELD:
            files = files or _Files(connection, name)
            files.add(_drained(held))
    if not files:
        connection.register(name, _drained(held))
        return
    if held:
        files.add(_drained(held))
    connection.read_parquet(files.pattern, hive_partitioning=False).create_view(name)


def _drained(batches: list[Batch]) -> Batch:
    found = {name: np.concatenate([one.pop(name) for one in batches]) for name in list(batches[0])}
    batches.clear()
    return found


class _Files:
    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str) -> None:
        with explaining_lack_of_room():
            scratch = Scratch(".tables")
        self._connection, self._name, self._folder, self._count = connection, name, scratch.path, 0
        self.pattern = os.path.join(glob.escape(scratch.path), "*.parquet")
        # A query's result can outlive its trace, and keeps the connection alive.
        weakref.finalize(connection, Scratch.__exit__, scratch)

    def add(self, batch: Batch) -> None:
        self._count += 1
        path = os.path.join(self._folder, f"{self._count:09}.parquet")
        self._connection.register(self._name, batch)
        with explaining_lack_of_room():
            write_parquet(self._connection.table(self._name), Path(path))
        self._connection.unregister(self._name)


def write_parquet(
    relation: duckdb.DuckDBPyRelation, path: Path, compression: str = "snappy"
) -> None:
    try:
        # By descriptor, since DuckDB reads meaning into paths, and takes only those in UTF-8.
        with path.open("wb") as file:
            target = str(path.absolute()) if os.name == "nt" else f"/dev/fd/{file.fileno()}"
            relation.write_parquet(target, compression=compression, use_tmp_file=False)
    except duckdb.IOException as error:
        raise OSError(None, str(error).splitlines()[0].rpartition(": ")[2]) from None
