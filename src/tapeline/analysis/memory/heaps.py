"""How the bytes that are alive on a device rise and fall, and where they peak."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, nesting
from tapeline.model.blocks import Blocks
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.whole import Whole
from tapeline.model.window import Need, Window


class Peak(NamedTuple):
    process: int
    device: str
    time_ns: int  # NONE if it was all there from the start
    bytes: int
    alive: Blocks


class Heap:
    """One process's allocations on one device."""

    def __init__(self, skeleton: Skeleton, blocks: Blocks) -> None:
        self.skeleton, self.process, self.blocks = skeleton, skeleton.process.process, blocks
        self.device = skeleton.events.devices[blocks.device[0]]
        self.made, self.freed, self.bytes = blocks.made_ns, blocks.freed_ns, blocks.bytes
        totals = self.totals()
        self.peak_index = int(totals.argmax())
        self.peak_bytes = int(totals[self.peak_index])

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

    def bytes_at(self, time_ns: int) -> int:
        is_alive = (self.made <= time_ns) & ((self.freed == NONE) | (self.freed > time_ns))
        return int(self.bytes[is_alive].sum())

    def alive_after(self, index: int) -> Blocks:
        """Just after that allocation."""
        freed = self.freed[: index + 1]
        return self.blocks.take(np.flatnonzero((freed == NONE) | (freed > self.made[index])))

    @property
    def peak(self) -> Peak:
        time_ns, alive = int(self.made[self.peak_index]), self.alive_after(self.peak_index)
        return Peak(self.process, self.device, time_ns, self.peak_bytes, alive)


def heaps_in(skeleton: Skeleton, blocks: Blocks) -> list[Heap]:
    return [Heap(skeleton, blocks.take(rows)) for _, rows in nesting.runs(blocks.device)]


def heaps(whole: Whole) -> list[Heap]:
    """Highest peak first."""
    found = (
        heap
        for process, blocks in whole.blocks.items()
        for heap in heaps_in(whole.run.skeleton(process), blocks)
    )
    return sorted(found, key=lambda heap: (-heap.peak_bytes, heap.process, heap.device))


@dataclass(frozen=True)
class Peaks(Reduction[dict[str, Peak], list[Peak]]):
    """Each device's first moment with the most bytes alive."""

    needs = Need.BLOCKS

    def reduce(self, window: Window) -> dict[str, Peak]:
        return {heap.device: heap.peak for heap in heaps_in(window.skeleton, window.blocks)}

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
