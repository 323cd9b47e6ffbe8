"""Stretches of one thread's time, and the few things that are done to them."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tapeline.events import NONE, Column, Columns, Int32s, Int64s, Spans, Uint8s, nesting
from tapeline.events.nesting import EVER, Intervals


@dataclass
class Pieces(Columns):
    """A sample is a piece of one nanosecond, at its time."""

    row: Int32s  # of a span or a sample, or NONE
    reason: Uint8s
    start_ns: Int64s
    end_ns: Int64s

    @classmethod
    def filling(cls, times: Intervals, reason: int) -> Self:
        start, end = times
        return cls.of(len(start), row=NONE, reason=reason, start_ns=start, end_ns=end)

    def cut(self, edges: Column) -> Self:
        """So that none has one of these sorted times inside it."""
        if not len(edges):
            return self
        first = nesting.passed(edges, self.start_ns)
        crosses = np.flatnonzero(edges.take(first, mode="clip") < self.end_ns)
        crosses = crosses[first[crosses] < len(edges)]
        if not len(crosses):
            return self
        first, last = first[crosses], edges.searchsorted(self.end_ns[crosses])
        rows, edge = nesting.ranges(first, last - first)
        later = self.take(crosses[rows])
        later.start_ns = edges[edge]
        later.end_ns = np.where(
            edge + 1 < last[rows], edges.take(edge + 1, mode="clip"), later.end_ns
        )
        found = self.joined([self, later])
        found.end_ns[crosses] = edges[first]
        return found

    def during(self, times: Intervals) -> Self:
        found = self.cut(np.unique(np.append(*times)))
        return found.take(times.index_of(found.start_ns) != NONE)

    @property
    def times(self) -> Intervals:
        return Intervals.merged(self.start_ns, self.end_ns)

    def exclusive(self, rank: Column) -> Self:
        """In order of time. Where several overlap, the one that ranks highest has the moment."""
        order = np.argsort(self.start_ns, kind="stable")
        found = self.take(order)
        if (found.start_ns[1:] >= found.end_ns[:-1]).all():
            return found
        columns = (column.tolist() for column in (found.start_ns, found.end_ns, rank[order]))
        rows, start_ns, end_ns = np.array(list(_highest(*columns)), np.int64).reshape(-1, 3).T
        return replace(found.take(rows), start_ns=start_ns, end_ns=end_ns)


def _highest(
    starts: list[int], ends: list[int], ranks: list[int]
) -> Iterator[tuple[int, int, int]]:
    """Which piece has each stretch of time, with the stretch's start and end."""
    begun: list[tuple[int, int]] = []
    now = starts[0]
    for index, next_start in enumerate([*starts[1:], EVER]):
        heapq.heappush(begun, (-ranks[index], index))
        while begun and now < next_start:
            _, top = begun[0]
            if ends[top] <= now:
                heapq.heappop(begun)
            else:
                yield top, now, (now := min(ends[top], next_start))
        now = next_start


def own_times(spans: Spans, is_chosen: Column, start_ns: int, end_ns: int) -> Pieces:
    """When each chosen span was open and none of its children was, between two times."""
    end = spans.end_ns(slice(None))
    children = np.flatnonzero(is_chosen & nesting.at(is_chosen, spans.parent))
    children = children[np.argsort(spans.parent[children], kind="stable")]
    parent, covered = spans.parent[children], end[children]
    # Siblings seldom overlap, and then this ends in its first round.
    reach = 1
    while reach < len(children):
        is_later = (parent[reach:] == parent[:-reach]) & (covered[:-reach] > covered[reach:])
        if not is_later.any():
            break
        covered[reach:][is_later] = covered[:-reach][is_later]
        reach *= 2
    is_first = np.append(True, parent[1:] != parent[:-1])[: len(parent)]
    is_last = np.roll(is_first, -1)
    # A piece before each child, and one after the last.
    resumed = spans.start_ns.copy()
    resumed[parent[is_last]] = covered[is_last]
    tails = np.flatnonzero(is_chosen)
    row = np.append(parent, tails)
    start = np.append(np.where(is_first, start_ns, np.roll(covered, 1)), resumed[tails])
    stop = np.append(np.minimum(spans.start_ns[children], end[parent]), end[tails])
    start, stop = np.maximum(start, spans.start_ns[row]).clip(start_ns), stop.clip(max=end_ns)
    found = Pieces.of(len(row), row=row, start_ns=start, end_ns=stop)
    return found.take(stop > start)
