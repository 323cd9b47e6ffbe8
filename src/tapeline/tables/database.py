"""A trace as SQL tables, each built when a query first names it."""

import contextlib
import ctypes
import functools
import os
import re
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import duckdb
import orjson

from tapeline import progress, system
from tapeline.errors import SHORT_OF_MEMORY, ArgumentError
from tapeline.events import Column
from tapeline.model.selected import Selected
from tapeline.scratch import Scratch
from tapeline.tables import spilling
from tapeline.tables.catalog import CATALOG, DESCRIPTION, without_markup
from tapeline.tables.conditions import condition

_DESCRIBE = re.compile(r'\s*(?:describe|desc|show)\s+(?:table\s+)?("?)(\w+)\1[\s;]*')
_connections: "weakref.WeakSet[duckdb.DuckDBPyConnection]" = weakref.WeakSet()


def _keep_connections() -> None:
    """For good: freeing one in a forked child waits for DuckDB's threads, which are not there."""
    for connection in _connections:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


system.at_fork(after_in_child=_keep_connections)


class Table(NamedTuple):
    query: Callable[["Database"], str]
    needs: tuple[str, ...] = ()  # the tables that the query names


class Database:
    """A table whose name starts with an underscore is private: others are built from it."""

    def __init__(self, selected: Selected, tables: dict[str, Table]) -> None:
        """The tables have the rows that are selected. Each span keeps its id."""
        self.selected, self.events, self.run = selected, selected.events, selected.part
        self._tables = tables
        self._built: set[str] = set()
        self._loaded = 0
        self._connection = duckdb.connect(
            config={
                # No query of ours needs the network, or the caller's variables.
                "autoinstall_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": _spill_folder(),
                # It would fill with the tables that were put on disk to spare the memory.
                "enable_external_file_cache": False,
            }
        )
        _connections.add(self._connection)
        # In a Jupyter kernel without ipywidgets there is no bar, and DuckDB refuses the setting.
        with contextlib.suppress(duckdb.InvalidInputException):
            self._connection.execute("set enable_progress_bar = false")

    @property
    def public_names(self) -> list[str]:
        return [name for name in self._tables if not name.startswith("_")]

    def sql(self, query: str) -> duckdb.DuckDBPyRelation:
        """Run a query. A table that it only seems to name is built for nothing."""
        # DuckDB would list the private tables too, and none that is not built yet.
        if re.fullmatch(r"\s*show\s+(all\s+)?tables[\s;]*", query, re.IGNORECASE):
            query = f"select unnest({self.public_names}) as name"
            return self._connection.sql(query)
        if (asked := _DESCRIBE.fullmatch(query.lower())) and asked[2] in CATALOG:
            return self._described(asked[2])
        words = set(re.findall(r"\w+", query.lower()))
        lists_tables = words & {"information_schema", "duckdb_views", "duckdb_columns"}
        for name in self.public_names:
            if lists_tables or name in words:
                self._build(name)
        try:
            return self._connection.sql(query)
        except duckdb.Error as error:
            raise query_error(error, self.public_names) from None

    def from_columns(self, **columns: Column) -> str:
        """The name of a table that reads these arrays where they are."""
        name = self._new_name()
        self._connection.register(name, columns)
        return name

    def from_batches(self, batches: Iterable[spilling.Batch]) -> str:
        """The name of a table of these rows, which are never all in memory if they are many."""
        name = self._new_name()
        spilling.create(self._connection, name, batches)
        return name

    def from_rows(self, schema: str, rows: Iterable[Sequence[object]]) -> str:
        """The name of a table of these rows. `schema` is as in `create table`."""
        types = dict(column.split(maxsplit=1) for column in schema.split(","))
        # One JSON text is by far DuckDB's quickest way in from Python objects.
        text = orjson.dumps([dict(zip(types, row, strict=True)) for row in rows]).decode()
        name = self._new_name()
        self._connection.execute(
            f"create temp table {name} as select r.* from (select unnest(from_json(?, ?)) as r)",
            [text, orjson.dumps([types]).decode()],
        )
        return name

    def _described(self, table: str) -> duckdb.DuckDBPyRelation:
        """From the catalog, so that nobody waits for a large table to be built."""
        rows = ((one.name, one.type, without_markup(one.meaning)) for one in CATALOG[table].fields)
        schema = ", ".join(f"{name} varchar" for name in DESCRIPTION)
        return self._connection.sql("from " + self.from_rows(schema, rows))

    def _new_name(self) -> str:
        self._loaded += 1
        return f"_data_{self._loaded}"

    def _build(self, name: str) -> None:
        if name in self._built:
            return
        for needed in self._tables[name].needs:
            self._build(needed)
        progress.announce(f"building the table {name.lstrip('_')}")
        query = self._tables[name].query(self)
        if not self.selected.is_everything:
            query = f"from ({query}) where {condition(self, name)}"
        self._connection.execute(f"create view {name} as {query}")
        self._built.add(name)


@functools.cache
def _scratch() -> Scratch:
    return Scratch(".spill")


def _spill_folder() -> str:
    """DuckDB makes it if it runs short of memory, and would else use the current folder."""
    try:
        return os.path.join(_scratch().path, uuid.uuid4().hex)
    except OSError:
        return ""  # for none


def query_error(error: duckdb.Error, tables: Sequence[str] = ()) -> ArgumentError:
    """DuckDB's message on one line, without its echo of the query."""
    message = " ".join(str(error).split("\nLINE ")[0].split())
    if isinstance(error, duckdb.OutOfMemoryException):
        return ArgumentError(SHORT_OF_MEMORY)
    # DuckDB's own words claim that it tried to install one.
    if missing := re.search(r'Install it first using "INSTALL (\w+)"', message):
        message = (
            f"It needs DuckDB's extension {missing[1]}, and tapeline installs none by itself. "
            f'To download it, begin the query with "install {missing[1]};".'
        )
    elif tables and isinstance(error, duckdb.CatalogException) and "Table" in message:
        message = f"{message.split(' Did you mean')[0]} The tables are {', '.join(tables)}."
    return ArgumentError(f"The query failed. {message}")
