"""A process's file, of which some stretches of time are never read."""

import numpy as np

from tapeline.events import Column
from tapeline.events.nesting import Intervals, at
from tapeline.readers.tape.clock import Clock
from tapeline.readers.tape.file import Chosen, TapeFile, first_ticks, last_ticks
from tapeline.schema.layout import ChunkKind

# The kinds that are skipped, and how far from its own time each record still says something.
_REACH_NS = {
    **dict.fromkeys((ChunkKind.SPANS, ChunkKind.ALLOCATIONS, ChunkKind.FREES), 0),
    ChunkKind.SAMPLES: 5_000_000_000,
}


class PartialFile(TapeFile):
    """It lacks the records that lie wholly within one of the skipped times."""

    def __init__(self, whole: TapeFile, clock: Clock, skipped: Intervals) -> None:
        vars(self).update(vars(whole))
        self._whole, self._clock, self._skipped = whole, clock, skipped
        self._chunks, self._ranges = dict(self._chunks), {}
        for kind in _REACH_NS:
            for lane in whole.lanes(kind):
                ranges, chunks = whole.ranges(kind, lane), self._chunks[kind, lane]
                rows = np.flatnonzero(self._is_needed(kind, ranges[:, 0], ranges[:, 1]))
                self._chunks[kind, lane] = [chunks[row] for row in rows.tolist()]
                self._ranges[kind, lane] = ranges[rows]

    @property
    def whole(self) -> TapeFile:
        return self._whole

    def records(self, kind: ChunkKind, lane: int, chunks: Chosen = slice(None)) -> Column:
        found = super().records(kind, lane, chunks)
        if kind not in _REACH_NS:
            return found
        return found.compress(self._is_needed(kind, first_ticks(found), last_ticks(found)))

    def _is_needed(self, kind: ChunkKind, first: Column, last: Column) -> Column:
        within = self._skipped.index_of(self._clock.ns(first) - _REACH_NS[kind])
        end_ns = at(self._skipped.end, within)
        return np.greater_equal(self._clock.ns(last) + _REACH_NS[kind], end_ns)
