"""Allocations, from torch's `[memory]` events."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Events, Int32s, Int64s, nesting
from tapeline.events.nesting import at
from tapeline.readers.chrome import forest
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.labels import args_of
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.nester import Nested
from tapeline.readers.chrome.piles import Pile
from tapeline.readers.chrome.records import MemoryRows, Records, Template
from tapeline.readers.chrome.stored import StoredBlocks
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import DEVICE_TYPES
from tapeline.schema.health import HealthCode

_MOST_BYTES = 1 << 50
_MOST_DEVICES = 256


@dataclass
class _Placed(MemoryRows):
    span: Int64s
    stack: Int32s
    place: Int64s  # among all, by time


class Heaps:
    """A heap is one process's memory on one device. What is alive waits for the next slab."""

    def __init__(self, events: Events, records: Records, tracks: Tracks) -> None:
        self._losses, self._blocks = records.losses, Pile(StoredBlocks, records.folder)
        used = np.flatnonzero(records.uses(records.memory)).tolist()
        self._thread, self._heap = np.full((2, len(records.templates)), NONE)
        self._thread[used] = [tracks.thread_of(records.templates[one]) for one in used]
        for one in used:
            if (device := _device(events, records.templates[one], records.losses)) != NONE:
                self._heap[one] = events.threads[self._thread[one]].process * _MOST_DEVICES + device
        self._with_addresses: set[int] = set()
        for rows in records.memory:
            has_address = self._is_valid(rows) & (rows.bytes != 0) & (rows.address != NONE)
            self._with_addresses.update(np.unique(self._heap[rows.template[has_address]]).tolist())
        self._alive: dict[int, _Placed] = defaultdict(_Placed.of)
        self._unexplained: Counter[int] = Counter()  # of the bytes that were there at the start
        self._count = 0

    def _is_valid(self, rows: MemoryRows) -> Column:
        is_valid = (rows.bytes > -_MOST_BYTES) & (rows.bytes < _MOST_BYTES)
        # -1 is what a missing size reads as.
        is_valid &= (rows.bytes != NONE) | (rows.address != NONE)
        return np.logical_and(is_valid, self._heap[rows.template] != NONE)

    def add(self, rows: MemoryRows, spans: Nested) -> None:
        """A slab's."""
        is_valid = self._is_valid(rows)
        self._losses.add(HealthCode.NOT_AN_EVENT, (~is_valid).sum())
        rows = rows.take(is_valid & (rows.bytes != 0))
        rows = rows.take(np.argsort(rows.time_ns, kind="stable"))
        span = forest.Finder(spans).enclosing(self._thread[rows.template], rows.time_ns)
        place, self._count = np.arange(len(rows)) + self._count, self._count + len(rows)
        placed = _Placed(
            **vars(rows),
            span=at(spans.serial, span, NONE),
            stack=at(spans.stack, span),
            place=place,
        )
        for heap, some in nesting.rows_by(self._heap[rows.template]).items():
            self._match(heap, placed.take(some))

    def _match(self, heap: int, rows: _Placed) -> None:
        # The running total tells how much was there before.
        if heap not in self._alive and 0 <= rows.total[0] < _MOST_BYTES:
            self._unexplained[heap] = int(rows.total[0] - rows.bytes[0])
        rows = _Placed.drained([self._alive[heap], rows])
        made, freed, strays = _pairs(rows, heap in self._with_addresses, self._losses)
        self._alive[heap] = rows.take(made[freed == NONE])
        self._keep(heap, rows.take(made[freed != NONE]), rows.time_ns[freed[freed != NONE]])
        old = rows.take(strays)
        before = _Placed.of(len(old), time_ns=NONE, bytes=-old.bytes, span=NONE, place=old.place)
        self._keep(heap, before, old.time_ns)
        if heap in self._unexplained:
            self._unexplained[heap] -= int(before.bytes.sum())

    def _keep(self, heap: int, made: _Placed, free_ns: Column | int) -> None:
        process, device = divmod(heap, _MOST_DEVICES)
        same = {name: getattr(made, name) for name in ("bytes", "span", "stack", "place")}
        times = {"alloc_ns": made.time_ns, "free_ns": free_ns}
        self._blocks.add(
            StoredBlocks.of(len(made), process=process, device=device, **times, **same)
        )

    def finish(self) -> Pile[StoredBlocks]:
        for heap, alive in self._alive.items():
            self._keep(heap, alive, NONE)
        for heap, rest in (+self._unexplained).items():
            self._keep(heap, _Placed.of(1, time_ns=NONE, bytes=rest, span=NONE, place=NONE), NONE)
        return self._blocks


def _device(events: Events, template: Template, losses: Losses) -> int:
    args = args_of(template, losses)
    kind, index = whole(args.get("Device Type")) or 0, whole(args.get("Device Id"))
    name = DEVICE_TYPES.get(kind, f"device{kind}")
    if kind and index is not None and index >= 0:
        name = f"{name}:{index}"
    if name not in events.devices and len(events.devices) == _MOST_DEVICES:
        return NONE
    return events.devices.add(name)


def _pairs(rows: MemoryRows, has_addresses: bool, losses: Losses) -> tuple[Column, Column, Column]:
    """Each block's allocating row and freeing row; and the frees of what was there before."""
    is_alloc = rows.bytes > 0
    if not has_addresses:
        made, freed, strays = forest.pairs(np.abs(rows.bytes), is_alloc)
        losses.add(HealthCode.GUESSED_FREE, (freed != NONE).sum())
        return made, freed, strays
    order = np.argsort(rows.address, kind="stable")
    is_same = rows.address[order[1:]] == rows.address[order[:-1]]
    following = np.full(len(rows), NONE)
    following[order[:-1][is_same]] = order[1:][is_same]
    made = np.flatnonzero(is_alloc)
    freed = following[made]
    losses.add(HealthCode.UNSEEN_FREE, at(is_alloc, freed).sum())
    return made, freed, np.setdiff1d(np.flatnonzero(~is_alloc), freed)
