"""A trace as SQL tables, each built when a query first names it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import duckdb
import orjson

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.events import Column, Events
from tapeline.model.batches import batch_links
from tapeline.model.roles import roles_of
from tapeline.model.steps import Steps
from tapeline.model.structure import Structure

Builder = Callable[["Tables"], str]


class Tables:
    """`builders` maps each table's name to a function that returns its query.

    Names that start with an underscore are private. They are narrow, and are what analyses use.
    """

    def __init__(self, events: Events, builders: dict[str, Builder]) -> None:
        self.events = events
        self.structure = Structure(events)
        self.steps = Steps(self.structure)
        self._builders = builders
        self._built: set[str] = set()
        self._kept: dict[str, dict[str, Column]] = {}
        self._loaded = 0
        self._connection = duckdb.connect(
            # No query of ours needs the network, or the caller's variables.
            config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
        )
        # In a Jupyter kernel without ipywidgets there is no bar, and DuckDB refuses the setting.
        with contextlib.suppress(duckdb.InvalidInputException):
            self._connection.execute("set enable_progress_bar = false")

    @cached_property
    def roles(self) -> Column:
        return roles_of(self.structure, self.steps)

    @cached_property
    def batch_links(self) -> tuple[Column, Column]:
        return batch_links(self.structure)

    @property
    def public_names(self) -> list[str]:
        return [name for name in self._builders if not name.startswith("_")]

    def sql(self, query: str) -> duckdb.DuckDBPyRelation:
        """Run a user's query."""
        # DuckDB would list the private tables too, and none that is not built yet.
        if re.fullmatch(r"\s*show\s+(all\s+)?tables[\s;]*", query, re.IGNORECASE):
            query = f"select unnest({self.public_names}) as name"
            return self._connection.sql(query)
        words = set(re.findall(r"\w+", query.lower()))
        lists_tables = words & {"information_schema", "duckdb_views", "duckdb_columns"}
        for name in self.public_names:
            if lists_tables or name in words:
                self._build(name)
        try:
            return self._connection.sql(query)
        except duckdb.Error as error:
            raise query_error(error, self.public_names) from None

    def rows(self, query: str, **parameters: object) -> list[Any]:
        self._build_those_in(query)
        return self._connection.execute(query, parameters).fetchall()

    def named_rows(self, query: str) -> list[dict[str, Any]]:
        relation = self.relation(query)
        return [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]

    def relation(self, query: str) -> duckdb.DuckDBPyRelation:
        self._build_those_in(query)
        return self._connection.sql(query)

    def from_columns(self, **columns: Column) -> str:
        """The name of a table that reads these arrays where they are."""
        name = self._new_name()
        self._connection.register(name, columns)
        return name

    def from_kept_columns(self, table: str, /, **columns: Column) -> str:
        """As `from_columns`, for the builder of a table that may be `widened`."""
        self._kept[table] = columns
        return self.from_columns(**columns)

    def widened(self, table: str, /, **more: Column) -> str:
        """The name of a table that has the columns of this one, and more."""
        self._build(table)
        return self.from_columns(**self._kept[table], **more)

    def release(self, columns: str) -> None:
        self._connection.unregister(columns)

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

    def stored(self, query: str) -> str:
        """The name of a table of this query's result, for what is small and often asked."""
        self._build_those_in(query)
        name = self._new_name()
        self._connection.execute(f"create temp table {name} as {query}")
        return name

    def _new_name(self) -> str:
        self._loaded += 1
        return f"_data_{self._loaded}"

    def _build_those_in(self, query: str) -> None:
        for name in re.findall(r"\b(?:from|join)\s+(\w+)", query):
            if name in self._builders:
                self._build(name)

    def _build(self, name: str) -> None:
        if name in self._built:
            return
        progress.announce(f"building the table {name.lstrip('_')}")
        query = self._builders[name](self)
        self._build_those_in(query)
        self._connection.execute(f"create view {name} as {query}")
        self._built.add(name)


def query_error(error: duckdb.Error, tables: Sequence[str] = ()) -> ArgumentError:
    """DuckDB's message on one line, without its echo of the query."""
    message = " ".join(str(error).split("\nLINE ")[0].split())
    # DuckDB's own words claim that it tried to install one.
    if missing := re.search(r'Install it first using "INSTALL (\w+)"', message):
        message = (
            f"It needs DuckDB's extension {missing[1]}, and tapeline installs none by itself. "
            f'To download it, begin the query with "install {missing[1]};".'
        )
    elif tables and isinstance(error, duckdb.CatalogException) and "Table" in message:
        message = f"{message.split(' Did you mean')[0]} The tables are {', '.join(tables)}."
    return ArgumentError(f"The query failed. {message}")
