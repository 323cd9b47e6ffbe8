"""The bytes that are alive on each device over time, by role, in a bounded size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.memory.alive import Alive, alive_at_peak
from tapeline.analysis.memory.heaps import Heap, Peak, heaps_in
from tapeline.events import NONE, Column
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Role


@dataclass(frozen=True)
class HeapCurve:
    """The exact bytes alive at each of some moments, of which one is the peak."""

    process: int
    peak: Alive
    time_ns: Column
    by_role: dict[str, Column]
    is_thinned: bool


class _Size(NamedTuple):
    made: int
    freed: int
    first_ns: int


@dataclass(frozen=True)
class HeapSizes(Reduction[list[tuple[str, _Size]], dict[str, _Size]]):
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> list[tuple[str, _Size]]:
        found = []
        for heap in heaps_in(window):
            freed = heap.freed[heap.is_new]
            size = _Size(len(freed), int((freed != NONE).sum()), int(heap.made[0]))
            found.append((heap.device, size))
        return found

    def finish(self, partial: list[tuple[str, _Size]], skeleton: Skeleton) -> dict[str, _Size]:
        found: dict[str, _Size] = {}
        for device, size in partial:
            made, freed, first_ns = found.get(device, (0, 0, size.first_ns))
            found[device] = _Size(made + size.made, freed + size.freed, first_ns)
        return found


def heap_curves(run: Run, peaks: list[Peak], points: int) -> list[HeapCurve]:
    """One for each of these peaks' devices, with about so many points."""
    plotters = {
        (peak.process, peak.device): _Plotter(
            run.skeleton(peak.process),
            run.result(HeapSizes(), peak.process)[peak.device],
            points,
        )
        for peak in peaks
    }
    for process in sorted({peak.process for peak in peaks}):
        for window in run.windows(process, Need.BLOCKS, "drawing the memory"):
            heaps = {heap.device: heap for heap in heaps_in(window)}
            for (owner, device), plotter in plotters.items():
                if owner == process:
                    plotter.add(heaps.get(device), window.start_ns, window.end_ns)
            del window, heaps  # before the next is read
    return [
        plotters[peak.process, peak.device].curve(alive_at_peak(run.skeleton(peak.process), peak))
        for peak in peaks
    ]


class _Plotter:
    """Keeps every moment; or the highest and the lowest of each stretch of allocations."""

    def __init__(self, skeleton: Skeleton, size: _Size, points: int) -> None:
        self._process, self._size, self._count = skeleton.process, size, 0
        self._start_ns = max(self._process.start_ns, int(skeleton.times.start[0]))
        self._is_thinned = size.made + size.freed > points
        most = points * 3 // 4
        self._width = (
            math.ceil(2 * size.made / most) if self._is_thinned and size.made > most else 1
        )
        first_ns = max(size.first_ns, self._start_ns)
        # The grid catches frees that no allocation follows.
        grid = np.linspace(first_ns, self._process.end_ns, points // 4 * self._is_thinned)
        self._grid = np.append(first_ns, grid.astype(np.int64))
        self._moments: list[Column] = []  # each a time and then the bytes of each role
        # Likewise, after a stretch and a total.
        self._extremes = [np.zeros((3 + len(Role), 0), np.int64)]

    def add(self, heap: Heap | None, start_ns: int, end_ns: int) -> None:
        times = self._grid
        if heap and not self._is_thinned:
            times = np.append(times, heap.freed[heap.freed != NONE])
        self._moments.append(_by_role(heap, times[(times >= start_ns) & (times < end_ns)]))
        if not heap or not len(new := np.flatnonzero(heap.is_new)):
            return
        place = np.arange(len(new)) + self._count
        self._count += len(new)
        made, totals, stretch = heap.made[new], heap.totals()[new], place // self._width
        rows = _extremes(stretch, totals)
        self._extremes.append(np.vstack([stretch[rows], totals[rows], _by_role(heap, made[rows])]))
        if self._count == self._size.made:
            self._moments.append(_by_role(heap, made[-1:]))

    def curve(self, peak: Alive) -> HeapCurve:
        extremes = np.hstack(self._extremes)
        found = np.hstack([*self._moments, extremes[2:, _extremes(*extremes[:2])]])
        found = found[:, found[0] >= self._start_ns]
        found = np.ascontiguousarray(found[:, np.unique(found[0], return_index=True)[1]])
        by_role = {role.name.lower(): found[1 + role] for role in Role if found[1 + role].any()}
        return HeapCurve(self._process.process, peak, found[0], by_role, self._is_thinned)


def _extremes(stretch: Column, totals: Column) -> Column:
    """The rows of each stretch's first highest and first lowest."""
    firsts = np.flatnonzero(np.diff(stretch, prepend=NONE))
    found = []
    for extreme in (np.maximum, np.minimum):
        rows = np.flatnonzero(totals == extreme.reduceat(totals, firsts)[stretch - stretch[:1]])
        found.append(rows[np.diff(stretch[rows], prepend=NONE) != 0])
    return np.union1d(*found)


def _by_role(heap: Heap | None, times: Column) -> Column:
    """The times, and beneath them the bytes that were alive in each role."""
    distinct, which = np.unique(times, return_inverse=True)
    changes = np.zeros((len(Role), len(distinct) + 1), np.int64)
    if heap:
        roles, is_freed = heap.blocks.role, heap.freed != NONE
        np.add.at(changes, (roles, np.searchsorted(distinct, heap.made)), heap.bytes)
        freed = roles[is_freed], np.searchsorted(distinct, heap.freed[is_freed])
        np.subtract.at(changes, freed, heap.bytes[is_freed])
    return np.vstack([times, changes.cumsum(axis=1)[:, which]])
