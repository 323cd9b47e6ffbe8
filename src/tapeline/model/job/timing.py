"""Pairs collectives by their times alone, for a trace that does not number them."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import Column, Columns, Flags, Int32s, Int64s

Pairs = tuple[Column, Column]  # rows of one rank's, and of the job's

_TOGETHER_NS = 200_000  # ranks leave a collective within about this of each other
_PROBES, _COMPARISONS = 32, 200_000


@dataclass
class Series(Columns):
    """Collectives in the order of calling: those of one rank, or of all ranks so far."""

    id: Int64s
    key: Int64s  # made from the sequence number; NONE without one
    sort: Int32s  # equal where the group and name are, and the size if all ranks must agree on it
    start_ns: Int64s
    end_ns: Int64s
    is_timed: Flags
    holds_all: Flags  # no rank can leave it before the last has come


def can_be_same(mine: Series, theirs: Series) -> Column:
    """Row for row, on one clock: whether the two ranks were in it at the same time."""
    overlaps = (mine.start_ns <= theirs.end_ns) & (theirs.start_ns <= mine.end_ns)
    return overlaps | (np.abs(mine.end_ns - theirs.end_ns) < _TOGETHER_NS)


def nearest_pairs(mine: Series, theirs: Series) -> Pairs:
    """On one clock: those of a sort that overlap, and end nearer each other than any other does."""
    ours, others = np.flatnonzero(mine.is_timed), np.flatnonzero(theirs.is_timed)
    found: list[Pairs] = [(ours[:0], others[:0])]
    # Buckets in flight together may end in another order on each rank, so try the rest again.
    while len(ours) and len(others) and len(found) < 4:
        left, right = mine.take(ours), theirs.take(others)
        there = _nearest(right, left.sort, left.end_ns)
        back = _nearest(left, right.sort, right.end_ns)
        is_pair = (back[there] == np.arange(len(left))) & (left.sort == right.sort[there])
        is_pair &= can_be_same(left, right.take(there))
        found.append((ours[is_pair], others[there[is_pair]]))
        ours, others = ours[~is_pair], np.delete(others, there[is_pair])
    return np.concatenate([rows for rows, _ in found]), np.concatenate([rows for _, rows in found])


def likeliest_offset(mine: Series, theirs: Series, expected: list[int]) -> int:
    """How far ahead our clock must be for the most collectives to end together.

    A loop repeats, so an offset that is a whole step out fits nearly as well. What tells them apart
    is that no two steps take quite the same time. Of equal fits, the earlier of `expected` wins.
    """
    mine, theirs = mine.take(mine.is_timed), theirs.take(theirs.is_timed)
    if not len(mine) or not len(theirs):
        return expected[0]
    probes = mine.take(np.unique(np.linspace(0, len(mine) - 1, _PROBES).astype(int)))
    anchors = probes if len(theirs) < 200 else probes.take(slice(len(probes) // 6, None, 11))
    each = _COMPARISONS // len(probes) // len(anchors)
    candidates = [np.array(expected)]
    for sort, end_ns in zip(anchors.sort, anchors.end_ns, strict=True):
        offsets = end_ns - theirs.end_ns[theirs.sort == sort]
        candidates.append(offsets[np.argsort(np.abs(offsets - expected[0]))[:each]])
    offsets = np.concatenate(candidates)

    ends = (probes.end_ns - offsets[:, None]).ravel()
    sorts = np.tile(probes.sort, len(offsets))
    there = _nearest(theirs, sorts, ends)
    fit = (theirs.sort[there] == sorts) / (1 + np.abs(theirs.end_ns[there] - ends) / _TOGETHER_NS)
    scores = fit.reshape(len(offsets), -1).sum(1)
    scores[len(expected) :] -= 1  # each of these fits the pair that it was made from
    return int(offsets[np.argmax(scores)])


def _nearest(among: Series, sorts: Column, ends: Column) -> Column:
    """The row that ends nearest to each end, and is of its sort if any is."""
    # Complex numbers sort by their real part and then by the imaginary one.
    order = np.lexsort((among.end_ns, among.sort))
    after = np.searchsorted((among.sort + 1j * among.end_ns)[order], sorts + 1j * ends)
    rows = order.take([after - 1, after], mode="clip")
    distance = np.where(among.sort[rows] == sorts, np.abs(among.end_ns[rows] - ends), np.inf)
    return np.where(distance[0] <= distance[1], rows[0], rows[1])
