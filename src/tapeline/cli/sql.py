import datetime
import decimal
import itertools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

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
)
from tapeline.errors import ArgumentError
from tapeline.escaping import printable_json
from tapeline.render.rows import last_column_wrapped, query_result
from tapeline.render.text import plain
from tapeline.tables.catalog import CATALOG, DESCRIPTION, without_markup

if TYPE_CHECKING:
    import duckdb

_MOST_ROWS = 1000
_TABLES = "\n".join(f"  {name:13}{without_markup(one.rows)}" for name, one in CATALOG.items())
# `\b` keeps a paragraph's lines as they are.
EPILOG = f"""\b
Tables:
{_TABLES}

\b
What each column of a table means:
  tapeline sql run.tape "describe spans"

\b
The five operators or ranges with the most time of their own:
  tapeline sql run.tape "select name, count(*) as calls,
    sum(self_ns) / 1e6 as ms from spans
    group by name order by ms desc limit 5"

Times are nanoseconds, and unknown is NULL."""


def sql(
    path: TraceArgument,
    query: Annotated[str, typer.Argument(help="In DuckDB's SQL.")],
    steps: StepsOption = None,
    process: ProcessOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ask anything of the trace's tables."""
    import duckdb

    from tapeline.tables.database import query_error

    if not query.strip(" \t\n;"):
        raise ArgumentError('The query is empty. Try "select * from steps".')
    with opened(path, ray) as trace:
        relation: duckdb.DuckDBPyRelation | None = trace.sql(query, steps=steps, process=process)
        chosen = selected_in(trace, steps, process)
    if chosen:
        console(stderr=True).print(
            plain(f"tapeline: The tables hold only {chosen}."), soft_wrap=True
        )
    try:
        (_print_json if as_json else _print_table)(relation)
    except duckdb.Error as error:
        raise query_error(error) from None


def _print_table(relation: "duckdb.DuckDBPyRelation | None") -> None:
    if relation is None:  # a statement, such as `copy`
        return
    rows, output = list(itertools.islice(relation.iter_rows(), _MOST_ROWS + 1)), console()
    if not output.is_terminal:
        output.width = 1 << 20
    shown: Sequence[Sequence[object]] = rows[:_MOST_ROWS]
    if tuple(relation.columns) == DESCRIPTION:
        shown = last_column_wrapped(DESCRIPTION, shown, output.width)
    output.print(query_result(relation.columns, shown) if rows else "No rows.", crop=False)
    if len(rows) > _MOST_ROWS:
        output.print(plain(f"These are the first {_MOST_ROWS:,} rows; --json prints all.", "dim"))


def _print_json(relation: "duckdb.DuckDBPyRelation | None") -> None:
    import orjson

    separator = b"[\n"
    if relation is not None:
        names = _distinct(relation.columns)
        holds_json = [str(kind) == "JSON" for kind in relation.types]
        for row in relation.iter_rows():
            values = (
                orjson.Fragment(v) if is_json and v else v
                for v, is_json in zip(row, holds_json, strict=True)
            )
            sys.stdout.buffer.write(separator + _encoded(dict(zip(names, values, strict=True))))
            separator = b",\n"
    sys.stdout.buffer.write(b"[]\n" if separator == b"[\n" else b"\n]\n")


def _encoded(row: dict[str, object]) -> bytes:
    import orjson

    def is_native(value: object) -> bool:
        if isinstance(value, datetime.time):
            return not value.tzinfo
        return not isinstance(value, int) or abs(value) < 2**63

    def encodable(value: object) -> object:
        if isinstance(value, dict):
            return {key_of(key): encodable(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [encodable(item) for item in value]
        return value if is_native(value) else spelled(value)

    def key_of(key: object) -> object:
        return key if is_native(key) and not isinstance(key, decimal.Decimal | bytes) else str(key)

    def spelled(value: object) -> object:
        """A float would lose digits of a 128-bit number."""
        is_number = isinstance(value, int | decimal.Decimal)
        return orjson.Fragment(str(value)) if is_number else str(value)

    try:
        text = orjson.dumps(row, spelled, orjson.OPT_NON_STR_KEYS)
    except TypeError:
        try:
            text = orjson.dumps(encodable(row), spelled, orjson.OPT_NON_STR_KEYS)
        except (TypeError, RecursionError) as error:
            raise ArgumentError(f"A value cannot be JSON: {error}. Cast it to varchar.") from None
    return printable_json(text).replace(b"\x7f", rb"\u007f")


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only the last."""
    return [
        f"{name}_{names[:at].count(name)}" if name in names[:at] else name
        for at, name in enumerate(names)
    ]
