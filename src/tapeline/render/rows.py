"""The result of a user's query."""

import textwrap
from collections.abc import Sequence
from numbers import Number
from typing import Any

from tapeline.render.text import Column, Table, printable


def last_column_wrapped(
    names: Sequence[str], rows: Sequence[Sequence[Any]], width: int
) -> list[Sequence[Any]]:
    """For sentences, which a table would cut in the middle. They go on in rows of their own."""
    before = [max(len(str(row[at])) for row in (names, *rows)) + 2 for at in range(len(names) - 1)]
    return [
        (*([""] * len(first) if number else first), line)
        for *first, last in rows
        for number, line in enumerate(
            textwrap.wrap(str(last), max(width - sum(before), 20)) or [""]
        )
    ]


def query_result(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table[Sequence[Any]]:
    def column(index: int, name: str) -> Column[Sequence[Any]]:
        is_text = not any(isinstance(row[index], Number) for row in rows)
        return Column(
            printable(name),
            lambda row: "NULL" if row[index] is None else str(row[index]) or " ",
            is_text,
        )

    return Table(rows, [column(index, name) for index, name in enumerate(names)])
