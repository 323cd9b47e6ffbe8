"""Allocations, from torch's `[memory]` events."""

from collections.abc import Iterator

import numpy as np

from tapeline.events import NONE, AllocationOutcomes, Allocations, Column, Events, Spans, nesting
from tapeline.events.nesting import at
from tapeline.readers.chrome import forest
from tapeline.readers.chrome.event import whole
from tapeline.readers.chrome.labels import args_of
from tapeline.readers.chrome.losses import Losses
from tapeline.readers.chrome.records import MemoryRows, Records, Template
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import DEVICE_TYPES
from tapeline.schema.health import HealthCode

_MOST_BYTES = 1 << 50
_MOST_DEVICES = 256


def heaps_of(
    events: Events, records: Records, tracks: Tracks, spans: Spans
) -> Iterator[tuple[Allocations, AllocationOutcomes]]:
    """For each process and device."""
    rows = records.memory
    if not len(rows):
        return
    templates, template = np.unique(rows.template, return_inverse=True)
    used = [records.templates[index] for index in templates.tolist()]
    thread = np.array([tracks.thread_of(one) for one in used])[template]
    device = np.array([_device(events, one, records.losses) for one in used])[template]
    process = np.array([one.process for one in events.threads])[thread]
    span = forest.Finder(spans).enclosing(thread, rows.time_ns)
    # -1 is what a missing size reads as.
    is_valid = (device != NONE) & (rows.bytes > -_MOST_BYTES) & (rows.bytes < _MOST_BYTES)
    is_valid &= (rows.bytes != NONE) | (rows.address != NONE)
    records.losses.add(HealthCode.NOT_AN_EVENT, (~is_valid).sum())
    heap = process * _MOST_DEVICES + device
    order = np.flatnonzero(is_valid & (rows.bytes != 0))
    order = order[np.lexsort((rows.time_ns[order], heap[order]))]
    for number, part in nesting.runs(heap[order]):
        mine = rows.take(order[part])
        made, freed, size = _blocks(mine, records.losses)
        within = at(span[order[part]], made, NONE)
        allocations = Allocations.of(
            len(made),
            process=number // _MOST_DEVICES,
            device=number % _MOST_DEVICES,
            alloc_ns=at(mine.time_ns, made, NONE),
            bytes=size,
            span=within,
            stack=at(spans.stack, within),
        )
        yield allocations, AllocationOutcomes.of(len(made), free_ns=at(mine.time_ns, freed, NONE))


def _device(events: Events, template: Template, losses: Losses) -> int:
    args = args_of(template, losses)
    kind, index = whole(args.get("Device Type")) or 0, whole(args.get("Device Id"))
    name = DEVICE_TYPES.get(kind, f"device{kind}")
    if kind and index is not None and index >= 0:
        name = f"{name}:{index}"
    if name not in events.devices and len(events.devices) == _MOST_DEVICES:
        return NONE
    return events.devices.add(name)


def _blocks(rows: MemoryRows, losses: Losses) -> tuple[Column, Column, Column]:
    """Each block's allocating row, freeing row and size. Those from before the trace come first."""
    is_alloc = rows.bytes > 0
    if (rows.address == NONE).all():
        made, freed, strays = forest.pairs(np.abs(rows.bytes), is_alloc)
        losses.add(HealthCode.GUESSED_FREE, (freed != NONE).sum())
    else:
        order = np.argsort(rows.address, kind="stable")
        is_same = rows.address[order[1:]] == rows.address[order[:-1]]
        following = np.full(len(rows), NONE)
        following[order[:-1][is_same]] = order[1:][is_same]
        made = np.flatnonzero(is_alloc)
        freed = following[made]
        losses.add(HealthCode.UNSEEN_FREE, at(is_alloc, freed).sum())
        strays = np.setdiff1d(np.flatnonzero(~is_alloc), freed)
    sizes = -rows.bytes[strays]
    # The running total tells how much else was there before, and stayed.
    if 0 <= rows.total[0] < _MOST_BYTES:
        rest = rows.total[0] - rows.bytes[0] - sizes.sum()
        if rest > 0:
            strays, sizes = np.append(NONE, strays), np.append(rest, sizes)
    return (
        np.append(np.full(len(strays), NONE), made),
        np.append(strays, freed),
        np.append(sizes, rows.bytes[made]),
    )
