"""From a process's ticks to the trace's nanoseconds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tapeline.errors import TraceError
from tapeline.events import Column
from tapeline.readers.tape.file import Anchor, FileHeader

# Anchors are good to tens of nanoseconds, so a line between close ones has a noisy slope.
_SHORTEST_SEGMENT_NS = 500_000_000
_FAR = 2.0**59


def start_times(files: Sequence[FileHeader]) -> dict[Path, int]:
    """On the wall clock as it stood when a host's first file began, since it can step later."""
    first_on: dict[object, Anchor] = {}
    starts = {}
    for file in sorted(files, key=lambda file: file.start.monotonic_ns):
        first = first_on.setdefault(file.clock_id or file.path, file.start)
        starts[file.path] = first.wall_ns + file.start.monotonic_ns - first.monotonic_ns
    return starts


class Clock:
    """Converts one process's ticks, by the anchors that it recorded."""

    def __init__(self, start: Anchor, others: list[Anchor]) -> None:
        self.offset_ns = 0  # of this process's start, in the trace
        self._start = start
        points = {(a.tick - start.tick, a.monotonic_ns - start.monotonic_ns) for a in others}
        ordered = sorted(point for point in points | {(0, 0)} if max(map(abs, point)) < _FAR / 2)
        (first_tick, first_ns), (last_tick, last_ns) = ordered[0], ordered[-1]
        if last_ns <= first_ns or last_tick == first_tick:
            raise TraceError("its clock readings are damaged")
        self.ns_per_tick = (last_ns - first_ns) / (last_tick - first_tick)
        kept = [(0, 0)]
        for tick, ns in ordered:
            if tick > kept[-1][0] and ns - kept[-1][1] >= _SHORTEST_SEGMENT_NS:
                kept.append((tick, ns))
        far = kept[-1][0] + _FAR / self.ns_per_tick, kept[-1][1] + _FAR
        self._ticks, self._ns = np.array([*kept, far], float).T.copy()

    def ns(self, ticks: Column) -> Column:
        """Never decreases as ticks rise, so spans that nest in ticks nest in nanoseconds."""
        times = np.empty(len(ticks), np.int64)
        for first in range(0, len(ticks), 1 << 18):
            part = slice(first, first + (1 << 18))
            times[part] = np.interp(ticks[part] - self._start.tick, self._ticks, self._ns)
        times += self.offset_ns
        return times

    def ns_at(self, tick: int) -> int:
        return int(self.ns(np.array([tick]))[0])
