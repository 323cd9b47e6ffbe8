import datetime
import decimal
import itertools
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tapeline.cli.output import (
    JsonOption,
    ProcessOption,
    StepsOption,
    TraceArgument,
    console,
    opened,
    selected_in,
)
from tapeline.errors import ArgumentError
from tapeline.escaping import printable_json
from tapeline.render.rows import query_result
from tapeline.render.text import plain

if TYPE_CHECKING:
    import duckdb

_MOST_ROWS = 1000


def sql(
    path: TraceArgument,
    query: Annotated[str, typer.Argument(help="In DuckDB's SQL. Try: describe spans")],
    steps: StepsOption = None,
    process: ProcessOption = None,
    as_json: JsonOption = False,
) -> None:
    """Ask anything of the trace's tables."""
    import duckdb

    from tapeline.tables.database import query_error

    if not query.strip(" \t\n;"):
        raise ArgumentError('The query is empty. Try "select * from steps".')
    with opened(path) as trace:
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
    output.print(
        query_result(relation.columns, rows[:_MOST_ROWS]) if rows else "No rows.", crop=False
    )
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
