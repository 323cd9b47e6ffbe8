"""Questions about a forest of spans and about sets of intervals, answered on whole columns."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from tapeline.events import NONE, Column

EVER = 2**63 - 1  # later than any time
_FEW, _MOST_RUNS = 4096, 32


def follow(target: Column) -> Column:
    """Where each chain of rows ends: at a row that points to itself, or at NONE."""
    # Counted from 1, with NONE first and pointing to itself. NumPy is slow on negative rows.
    target = np.append(np.int32(0), target + np.int32(1))
    # Each round halves every chain. The limit ends a loop, which only a damaged file can hold.
    for _ in range(32):
        jumped = target.take(target)
        if np.array_equal(jumped, target):
            break
        target = jumped
    return np.subtract(target[1:], np.int32(1))


def nearest(is_marked: Column, parent: Column) -> Column:
    """For each span, itself if it is marked, or else its nearest marked ancestor."""
    if not is_marked.any():
        return np.full(len(parent), NONE, np.int32)
    return follow(parent + is_marked * (np.arange(len(parent), dtype=np.int32) - parent))


def at(values: Column, rows: Column, default: int = 0) -> Column:
    """`values[rows]`, with the default where a row is NONE."""
    if not len(values):
        return np.full(len(rows), default, values.dtype)
    if len(values) < 4 * len(rows):  # then a copy costs less than a branch for each row
        return np.append(np.array(default, values.dtype), values).take(rows + 1)
    found: Column = values.take(rows)
    found[rows == NONE] = default
    return found


def is_inside(is_marked: Column, parent: Column) -> Column:
    """Whether each span has a marked ancestor."""
    if not is_marked.any():
        return np.zeros(len(parent), bool)
    return at(nearest(is_marked, parent) != NONE, parent)


def with_ancestors(is_marked: Column, parent: Column) -> Column:
    """Whether each span is marked, or has a marked span inside it."""
    is_marked, rows = is_marked.copy(), np.flatnonzero(is_marked)
    while len(rows):
        rows = parent[rows]
        rows = np.unique(rows[(rows != NONE) & ~is_marked[rows]])
        is_marked[rows] = True
    return is_marked


def depths(parent: Column) -> Column:
    """How many ancestors each row has."""
    depth, above = (parent != NONE).astype(np.int32), parent
    # Each round doubles the reach, as in `follow`.
    for _ in range(32):
        if (above == NONE).all():
            break
        depth, above = depth + at(depth, above), at(above, above, NONE)
    return depth


def find_rows(keys: Column, wanted: Column) -> Column:
    """The row of each wanted key among these sorted ones, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE, np.int32)
    rows = np.searchsorted(keys, wanted).astype(np.int32)
    rows[keys.take(rows, mode="clip") != wanted] = NONE
    return rows


def passed(edges: Column, times: Column) -> Column:
    """How many of these sorted edges lie at or before each time.

    Times mostly come in a few sorted runs. It is then far quicker to look the edges up in those.
    """
    descents = np.flatnonzero(times[1:] < times[:-1]) + 1 if len(times) > _FEW else None
    if descents is None or len(descents) > _MOST_RUNS:
        return edges.searchsorted(times, "right")
    found = []
    for run in np.split(times, descents):
        first, last = edges.searchsorted(run[[0, -1]], "right")
        if 2 * (last - first) > len(run):
            found.append(edges.searchsorted(run, "right"))
        else:
            counts = np.diff(run.searchsorted(edges[first:last]), prepend=0, append=len(run))
            found.append(np.repeat(np.arange(first, last + 1), counts))
    return np.concatenate(found)


def subtree_sums(values: Column, parent: Column) -> Column:
    """Each span's value, plus those of all that lies inside it."""
    sums, ancestor = values.copy(), parent
    # Each round doubles the depth that the sums reach.
    for _ in range(32):
        rows = np.flatnonzero(ancestor != NONE)
        if not len(rows):
            break
        np.add.at(sums, ancestor[rows], sums[rows])
        ancestor = at(ancestor, ancestor, NONE)
    return sums


def runs(values: Column) -> Iterator[tuple[int, slice]]:
    """Each stretch of equal neighbours, with its value."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    for first, last in itertools.pairwise(edges) if len(values) else ():
        yield int(values[first]), slice(first, last)


def rows_by(values: Column) -> dict[int, Column]:
    """The rows that have each value, in order. Any other value has none."""
    order = np.argsort(values, kind="stable")
    found = {value: order[part] for value, part in runs(values[order])}
    return defaultdict(lambda: order[:0], found)


def ranges(first: Column, counts: Column) -> tuple[Column, Column]:
    """Each row `counts` times, and beside it the numbers from its `first` on."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts - first)[rows]


class Intervals(NamedTuple):
    """Stretches of time that are in order and do not overlap."""

    start: Column
    end: Column

    @classmethod
    def merged(cls, start: Column, end: Column) -> Self:
        if not len(start):
            return cls(start, end)
        if (start[1:] < start[:-1]).any():
            order = np.argsort(start, kind="stable")
            start, end = start[order], end[order]
        end = np.maximum.accumulate(end)
        gaps = start[1:] > end[:-1]
        return cls(start[np.append(True, gaps)], end[np.append(gaps, True)])

    @classmethod
    def of(cls, start_ns: int, end_ns: int) -> Self:
        return cls(np.array([start_ns], np.int64), np.array([end_ns], np.int64))

    @classmethod
    def all_of(cls, parts: "Iterable[Intervals]") -> Self:
        return cls.merged(*map(np.concatenate, zip(NO_INTERVALS, *parts, strict=True)))

    def union(self, other: "Intervals") -> "Intervals":
        if not len(self.start) or not len(other.start):
            return self if len(self.start) else other
        return self.merged(np.append(self.start, other.start), np.append(self.end, other.end))

    def both(self, other: "Intervals") -> "Intervals":
        """Where these and the others overlap."""
        first = np.searchsorted(other.end, self.start, "right")
        counts = (np.searchsorted(other.start, self.end) - first).clip(0)
        mine, theirs = ranges(first, counts)
        start = np.maximum(self.start[mine], other.start[theirs])
        end = np.minimum(self.end[mine], other.end[theirs])
        return Intervals(start[end > start], end[end > start])

    def without(self, other: "Intervals") -> "Intervals":
        return self.both(Intervals(np.append(-EVER, other.end), np.append(other.start, EVER)))

    def between(self, start_ns: int, end_ns: int) -> "Intervals":
        """What lies between the two times."""
        rows = slice(self.end.searchsorted(start_ns, "right"), self.start.searchsorted(end_ns))
        return Intervals(np.maximum(self.start[rows], start_ns), np.minimum(self.end[rows], end_ns))

    def take(self, rows: Column | slice) -> "Intervals":
        return Intervals(self.start[rows], self.end[rows])

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.start.tolist(), self.end.tolist(), strict=True))

    @property
    def ns(self) -> int:
        return int((self.end - self.start).sum())

    def index_of(self, times: Column) -> Column:
        """The interval that holds each time."""
        begun = passed(self.start, times)
        return (begun * (times < at(self.end, begun - 1)) - 1).astype(np.int32)

    def within(self, windows: "Intervals") -> Column:
        """How much of each window these cover."""
        return np.subtract(self._before(windows.end), self._before(windows.start))

    def _before(self, times: Column) -> Column:
        index = np.searchsorted(self.start, times, "right") - 1
        whole = at(np.cumsum(self.end - self.start), index)
        return np.subtract(whole, (at(self.end, index) - times).clip(0))


NO_INTERVALS = Intervals(np.zeros(0, np.int64), np.zeros(0, np.int64))
ALWAYS = Intervals.of(-EVER, EVER)
