"""Totals by key, on whole columns. Those of two windows add up to those of both."""

import functools
from collections import Counter, namedtuple
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from tapeline.events import Column


class Sums:
    """One row for each combination of keys, in their order, with the sum of each value."""

    def __init__(self, keys: Mapping[str, Column], **values: Column) -> None:
        example, group = groups_of(*keys.values())
        self.keys = {name: column[example] for name, column in keys.items()}
        self.values = {name: add_up(group, one, len(example)) for name, one in values.items()}

    def __getitem__(self, name: str) -> Column:
        return self.keys[name] if name in self.keys else self.values[name]

    def __add__(self, other: "Sums") -> Self:
        def both(columns: Mapping[str, Column]) -> dict[str, Column]:
            return {name: np.append(mine, other[name]) for name, mine in columns.items()}

        return type(self)(both(self.keys), **both(self.values))

    def by(self, *keys: str) -> "Sums":
        """Summed over the other keys."""
        return Sums({name: self.keys[name] for name in keys}, **self.values)

    def rows(self) -> Iterator[Any]:
        """Each has the keys and values as attributes."""
        columns = self.keys | self.values
        lists = (column.tolist() for column in columns.values())
        return map(_row_type(tuple(columns)), *lists)


def groups_of(*keys: Column) -> tuple[Column, Column]:
    """A row of each distinct combination of these small integers, in order; and each row's."""
    count = len(keys[0])
    code, size, room = np.zeros(count, np.int64), min(count, 1), 4 * count + 4096
    for key in keys if count else ():
        low = int(key.min())
        if (width := int(key.max()) - low + 1) == 1:
            continue
        digit = np.subtract(key, low, dtype=np.int64) if low else key
        if size * width > room:
            code, size = _renumbered(code, size, room)
        if size * width > room:
            digit, width = _renumbered(digit.astype(np.int64), width, room)
        code *= width
        np.add(code, digit, out=code, casting="unsafe")
        size *= width
    code, size = _renumbered(code, size, room)
    example = np.empty(size, np.int64)
    example[code] = np.arange(count)
    return example, code


def _renumbered(codes: Column, size: int, room: int) -> tuple[Column, int]:
    """From 0 with none left out. Marking those that occur is several times quicker than sorting."""
    if size > room:
        distinct, codes = np.unique(codes, return_inverse=True)
        return codes, len(distinct)
    occurs = np.zeros(size, bool)
    occurs[codes] = True
    distinct = np.flatnonzero(occurs)
    numbers = np.empty(size, np.int64)
    numbers[distinct] = np.arange(len(distinct))
    return numbers[codes], len(distinct)


def add_up(group: Column, values: Column, size: int) -> Column:
    """Exactly, where `np.bincount` would round to floats."""
    sums = np.zeros(size, object if values.dtype == object else np.int64)
    np.add.at(sums, group, values.astype(sums.dtype, copy=False))
    return sums


def totals_by(keys: Column, values: Column) -> Counter[int]:
    """Those that are not zero."""
    return Counter({key: n for key, n in Sums({"key": keys}, n=values).rows() if n})


@functools.cache
def _row_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names)
