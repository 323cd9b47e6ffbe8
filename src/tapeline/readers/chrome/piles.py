"""Rows that may be too many for memory, and the ways to go through them a part at a time."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tapeline.events import Column, Columns, nesting
from tapeline.writing import explaining_lack_of_room

AT_ONCE = 300_000
Part = TypeVar("Part", bound=Columns)


class Pile(Generic[Part]):
    """They are in a file in `folder`, or without one in memory."""

    def __init__(self, kind: type[Part], folder: str | None) -> None:
        self.kind, self.folder, self._count = kind, folder, 0
        self._dtype = np.dtype([(name, one.dtype) for name, one in vars(kind.of()).items()])
        self._path, self._held = folder and os.path.join(folder, uuid.uuid4().hex), bytearray()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Part]:
        return (self.read(first, first + AT_ONCE) for first in range(0, len(self), AT_ONCE))

    def add(self, part: Part) -> None:
        self.write(len(self), part)

    def write(self, first: int, part: Part) -> None:
        if not len(part):
            return
        records, start = np.empty(len(part), self._dtype), first * self._dtype.itemsize
        for name in self._dtype.names or ():
            records[name] = getattr(part, name)
        if self._path:
            with explaining_lack_of_room(), open(self._path, "r+b" if len(self) else "wb") as file:
                file.seek(start)
                file.write(records.view(np.uint8).data)
        else:
            self._held += bytes(max(0, start - len(self._held)))
            self._held[start : start + records.nbytes] = records.view(np.uint8).data
        self._count = max(self._count, first + len(part))

    def read(self, first: int = 0, last: int | None = None) -> Part:
        return self._columns(self._records(first, len(self) if last is None else last))

    def take(self, rows: Column) -> Part:
        """In any order. Only the stretches of the pile that they lie in are read."""
        records = np.empty(len(rows), self._dtype)
        for some in nesting.rows_by(rows // AT_ONCE).values():
            first, last = rows[some].min(), rows[some].max() + 1
            records[some] = self._records(first, last).take(rows[some] - first)
        return self._columns(records)

    def put(self, rows: Column, part: Part) -> None:
        """For a few rows."""
        for run, some in nesting.runs(rows - np.arange(len(rows))):
            self.write(run + some.start, part.take(some))

    def change(self, changed: Callable[[Part], Part]) -> None:
        """It may leave rows out."""
        count = 0
        for part in map(changed, self):
            self.write(count, part)
            count += len(part)
        self._count = count

    def sorted(self, key: Callable[[Part], Column], keys: int) -> "Sorted[Part]":
        """By a number below `keys`, and else as they were. This pile is used up."""
        if keys == 1:
            return Sorted(self, [0, len(self)])
        counts = sum((np.bincount(key(part), minlength=keys) for part in self), np.zeros(keys, int))
        edges, found = np.append(0, counts.cumsum()), Pile(self.kind, self.folder)
        free = edges.tolist()
        for part in self:
            for number, rows in nesting.rows_by(key(part)).items():
                found.write(free[number], part.take(rows))
                free[number] += len(rows)
        self.clear()
        return Sorted(found, edges.tolist())

    def grouped(self, key: Callable[[Part], Column]) -> Iterator[Part]:
        """Parts in which all rows that have one key are together. This pile is used up."""
        count = len(self) // AT_ONCE + 1

        def bucket(part: Part) -> Column:
            mixed = key(part).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            return (mixed >> np.uint64(32)).astype(np.int64) % count

        found = self.sorted(bucket, count)
        yield from found
        found.pile.clear()

    def clear(self) -> None:
        self._count, self._held = 0, bytearray()
        with contextlib.suppress(OSError):
            os.remove(self._path or "")

    def _records(self, first: int, last: int) -> Column:
        count, start = min(last, len(self)) - first, first * self._dtype.itemsize
        if count <= 0:
            return np.zeros(0, self._dtype)
        if not self._path:
            return np.frombuffer(self._held, self._dtype, count, start)
        with explaining_lack_of_room():
            return np.fromfile(self._path, self._dtype, count, offset=start)

    def _columns(self, records: Column) -> Part:
        return self.kind(**{name: records[name].copy() for name in self._dtype.names or ()})


@dataclass
class Sorted(Generic[Part]):
    """A pile that has a part between each two of `edges`."""

    pile: Pile[Part]
    edges: list[int]

    def __getitem__(self, number: int) -> Part:
        return self.pile.read(*self.edges[number : number + 2])

    def __iter__(self) -> Iterator[Part]:
        return itertools.starmap(self.pile.read, itertools.pairwise(self.edges))

    def add(self, part: Part) -> None:
        self.pile.add(part)
        self.edges.append(len(self.pile))

    def holding(self, rows: Column) -> Column:
        """The part that each row is in."""
        return np.searchsorted(self.edges, rows, "right") - 1


class Slabs:
    """Stretches of a file's time, each with about as many events as are handled at once."""

    def __init__(self, times: Iterator[Column]) -> None:
        stride = AT_ONCE // 256 + 1
        some = np.concatenate([np.zeros(0, np.int64), *(part[::stride].copy() for part in times)])
        self.cuts: Sequence[int] = np.unique(np.sort(some)[:: AT_ONCE // stride][1:]).tolist()

    def of(self, times: Column) -> Column:
        return np.searchsorted(self.cuts, times, "right")

    def sort(self, pile: Pile[Part], time: str = "time_ns") -> Sorted[Part]:
        return pile.sorted(lambda part: self.of(getattr(part, time)), len(self.cuts) + 1)
