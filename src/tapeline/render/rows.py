"""The result of a user's query."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

from tapeline.render.text import Column, Table, printable


def query_result(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table[Sequence[Any]]:
    def column(index: int, name: str) -> Column[Sequence[Any]]:
        is_text = not any(isinstance(row[index], Number) for row in rows)
        return Column(
            printable(name),
            lambda row: "NULL" if row[index] is None else str(row[index]) or " ",
            is_text,
        )

    return Table(rows, [column(index, name) for index, name in enumerate(names)])
