"""What a window's spans are among all of their lane's: their rows, and their exact self times."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column, Columns, Int64s, Spans
from tapeline.events.nesting import EVER, at, find_rows
from tapeline.readers.tape.file import FLAG_SHIFT, TapeFile
from tapeline.schema.layout import UNKNOWN_COVER, ChunkKind


@dataclass
class _Children(Columns):
    """For each span, by its start, the lengths of all its children that have been seen."""

    start: Int64s
    ticks: Int64s
    ns: Int64s


class LaneNumbering:
    """`opened` are the records of the lane's unfinished spans."""

    def __init__(self, file: TapeFile, lane: int, opened: Column) -> None:
        self._file, self._lane, self._opened = file, lane, np.sort(opened["start"])
        self._newest = (file.is_live and file.latest.get(lane)) or EVER - 1
        self._children = _Children.of()

    @cached_property
    def count(self) -> int:
        return int(self._before(np.array([self._newest + 1]))[0])

    def rows_of(self, starts: Column) -> Column:
        """Of rising ticks. In a window, all but the first few spans follow one another."""
        if not len(starts):
            return np.zeros(0, np.int64)
        places = np.arange(len(starts))
        probes = np.unique(np.minimum([0, 32, 32**2, 32**3, EVER], places[-1]))
        skipped = self._before(starts[probes]) - probes
        apart = probes[np.argmax(skipped == skipped[-1])]
        shift = np.full(len(starts), skipped[-1])
        shift[:apart] = self._before(starts[:apart]) - places[:apart]
        # Only in a damaged file do two spans begin at one tick.
        return np.add(np.maximum.accumulate(shift), places)

    def _before(self, ticks: Column) -> Column:
        """How many spans began before each of these rising ticks. Most chunks need no reading."""
        file, kind = self._file, ChunkKind.SPANS
        first, last, counts = file.ranges(kind, self._lane).T
        passed, reached = (np.searchsorted(ticks, edge, "right") for edge in (last, first))
        is_plain = (passed == reached) & (first >= file.kept_from)
        whole = np.bincount(passed[is_plain], counts[is_plain], len(ticks) + 1).astype(np.int64)
        found = whole.cumsum()[:-1] + np.searchsorted(self._opened, ticks)
        for chunk in np.flatnonzero(~is_plain & (reached < len(ticks))).tolist():
            starts = file.records(kind, self._lane, [chunk])["start"]
            found += np.searchsorted(np.sort(starts), ticks)
        return np.asarray(found)

    def self_ns(self, records: Column, order: Column, spans: Spans, first_row: int) -> Column:
        """With the children that earlier windows had. `order` has each span's record."""
        starts, before = records["start"][order], self._children
        known = find_rows(before.start, starts)
        found = self._children = _Children(starts, at(before.ticks, known), at(before.ns, known))
        children = np.flatnonzero((known == NONE) & (spans.parent != NONE))
        parents = spans.parent[children] - first_row
        np.add.at(found.ticks, parents, records["duration"][order[children]])
        np.add.at(found.ns, parents, spans.dur_ns[children])
        covered = records["flags_and_covered"][order].view(np.int64) & (1 << FLAG_SHIFT) - 1
        is_explained = (known != NONE) & ((covered == found.ticks) | (covered == UNKNOWN_COVER))
        return np.where(is_explained, (spans.dur_ns - found.ns).clip(0), spans.self_ns)
