"""How the bytes that are alive on a device rise and fall, and where they peak."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, nesting
from tapeline.events.nesting import ALWAYS, Intervals
from tapeline.model.blocks import Blocks
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window


class Peak(NamedTuple):
    process: int
    device: str
    time_ns: int  # NONE if it was all there from the start
    bytes: int
    alive: Blocks


class Heap:
    """One process's allocations on one device. Its peak is the highest within `times`."""

    def __init__(self, skeleton: Skeleton, blocks: Blocks, times: Intervals) -> None:
        self.skeleton, self.process, self.blocks = skeleton, skeleton.process.process, blocks
        self.device = skeleton.events.devices[blocks.device[0]]
        self.made, self.freed, self.bytes = blocks.made_ns, blocks.freed_ns, blocks.bytes
        self.times = times
        self._is_within = times.index_of(self.made) != NONE
        totals = self._totals_within()
        self.peak_index = int(totals.argmax())  # of the allocation that led to the most
        self.peak_bytes, self._peak_at_start = int(totals[self.peak_index]), None
        # A step may begin with more than it ever has again.
        at_starts = self.bytes_at(times.start)
        most, start_ns = int(at_starts.max()), int(times.start[at_starts.argmax()])
        if most and (most, -start_ns) > (self.peak_bytes, -int(self.made[self.peak_index])):
            self.peak_bytes, self._peak_at_start = most, start_ns

    def _totals_within(self, without: Column | None = None) -> Column:
        totals = self.totals(without)
        totals[~self._is_within] = NONE
        return totals

    def peak_without(self, is_left_out: Column) -> int:
        """What the peak would be."""
        at_starts = self.bytes_at(self.times.start, is_left_out)
        return int(max(self._totals_within(is_left_out).max(), at_starts.max()))

    def totals(self, without: Column | None = None) -> Column:
        """The bytes alive just after each allocation."""
        changes = np.append(self.bytes, 0)
        if without is not None:
            changes[:-1][without] = 0
        for first in range(0, len(self.made), 1 << 18):
            block = slice(first, first + (1 << 18))
            is_freed = self.freed[block] != NONE
            if without is not None:
                is_freed &= ~without[block]
            next_made = np.searchsorted(self.made, self.freed[block][is_freed])
            np.subtract.at(changes, next_made, self.bytes[block][is_freed])
        return np.cumsum(changes, out=changes)[:-1]

    def bytes_at(self, times: Column, without: Column | None = None) -> Column:
        """At each of these sorted times. The total after an allocation ignores later frees."""
        changes = np.zeros(len(times) + 1, np.int64)
        is_made = (self.made <= times[-1]) & (without is None or ~without)
        is_freed = is_made & (self.freed != NONE)
        np.add.at(changes, np.searchsorted(times, self.made[is_made]), self.bytes[is_made])
        np.subtract.at(changes, np.searchsorted(times, self.freed[is_freed]), self.bytes[is_freed])
        return np.cumsum(changes)[:-1]

    @property
    def is_new(self) -> Column:
        """Whether each was made from the start of its times on."""
        return np.greater_equal(self.made, self.times.start[0])

    def highest(self, stretches: Intervals) -> tuple[Column, Column, Column]:
        """Of the stretches in which this window allocated: which they are, the first allocation
        in each that led to its most bytes, and those.
        """
        since = np.searchsorted(self.made, self.times.start[0])
        first, last = (np.searchsorted(self.made, edge).clip(since) for edge in stretches)
        which, totals = np.flatnonzero(first < last), self.totals()
        pairs = zip(first[which].tolist(), last[which].tolist(), strict=True)
        rows = np.array([a + totals[a:b].argmax() for a, b in pairs], np.int64)
        return which, rows, totals[rows]

    def alive_at(self, time_ns: int) -> Blocks:
        is_kept = (self.freed == NONE) | (self.freed > time_ns)
        return self.blocks.take((self.made <= time_ns) & is_kept)

    def alive_after(self, index: int) -> Blocks:
        """Just after that allocation."""
        freed = self.freed[: index + 1]
        return self.blocks.take(np.flatnonzero((freed == NONE) | (freed > self.made[index])))

    @property
    def peak(self) -> Peak:
        if (time_ns := self._peak_at_start) is not None:
            alive = self.alive_at(time_ns)
        else:
            time_ns, alive = int(self.made[self.peak_index]), self.alive_after(self.peak_index)
        return Peak(self.process, self.device, time_ns, self.peak_bytes, alive)


def heaps_in(window: Window, times: Intervals | None = None) -> list[Heap]:
    """Those that had anything within the times, which by default are the selected ones."""
    times = (times or window.skeleton.times).between(window.start_ns, window.end_ns)
    devices = nesting.runs(window.blocks.device) if len(times.start) else ()
    found = (Heap(window.skeleton, window.blocks.take(rows), times) for _, rows in devices)
    return [heap for heap in found if heap.peak_bytes != NONE]


def heap_in(window: Window, device: str) -> Heap | None:
    """Whatever is selected."""
    return next((heap for heap in heaps_in(window, ALWAYS) if heap.device == device), None)


@dataclass(frozen=True)
class Peaks(Reduction[dict[str, Peak], list[Peak]]):
    """Each device's first moment with the most bytes alive."""

    needs = Need.BLOCKS

    def reduce(self, window: Window) -> dict[str, Peak]:
        return {heap.device: heap.peak for heap in heaps_in(window)}

    def merge(self, earlier: dict[str, Peak], later: dict[str, Peak]) -> dict[str, Peak]:
        both = earlier.keys() & later.keys()
        return (
            earlier
            | later
            | {one: earlier[one] for one in both if earlier[one].bytes >= later[one].bytes}
        )

    def finish(self, partial: dict[str, Peak], skeleton: Skeleton) -> list[Peak]:
        return [partial[device] for device in sorted(partial)]


def peaks_of(run: Run) -> list[Peak]:
    """Highest first."""
    return sorted(
        (one for some in run.results(Peaks()) for one in some), key=lambda one: -one.bytes
    )
