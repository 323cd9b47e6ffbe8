"""Turns one file's rows into spans, flows and allocations, a slab of time at a time."""

from collections import Counter

import numpy as np

from tapeline import progress
from tapeline.events import Column, Events, nesting
from tapeline.events.nesting import EVER
from tapeline.readers.chrome.links import Linker
from tapeline.readers.chrome.memory import Heaps
from tapeline.readers.chrome.nester import Nester
from tapeline.readers.chrome.piles import Pile, Slabs, Sorted
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.slices import slices_of
from tapeline.readers.chrome.sorts import Sorts
from tapeline.readers.chrome.stored import Extent, Store, StoredFlows, StoredSpans
from tapeline.readers.chrome.streamed import Extras
from tapeline.readers.chrome.tracks import Tracks


def store_of(
    events: Events, records: Records, tracks: Tracks, extras: Extras, shift_ns: int, last_ns: int
) -> tuple[Store, Counter[int]]:
    """And how many spans each thread has. The records' rows are left in order of their slabs."""
    slabs = Slabs(part.time_ns for part in records.rows)
    rows, memory = slabs.sort(records.rows), slabs.sort(records.memory)
    records.rows, records.memory = rows.pile, memory.pile
    slices = slabs.sort(slices_of(records, rows, last_ns))
    sorts = Sorts(events, records, tracks, slices.pile, extras)
    nester = Nester(events, records, tracks, sorts)
    tracks.add_stated_steps(shift_ns)
    linker = Linker(events, records, tracks, sorts.has_correlations)
    heaps = Heaps(events, records, tracks)
    for slab, end_ns in enumerate([*slabs.cuts, EVER]):
        progress.announce(f"nesting the spans of {tracks.source}", slab / (len(slabs.cuts) + 1))
        spans = nester.add(slices[slab], end_ns)
        linker.add(rows[slab], spans)
        heaps.add(memory[slab], spans)
        del spans  # before the next is made
    slices.pile.clear()

    stored, followed = nester.spans, Sorted(Pile(StoredFlows, records.folder), [0])
    process_of = np.array([thread.process for thread in events.threads], np.int32)
    others, extents = [], []
    for slab, (final, own, other) in enumerate(linker.finish(stored)):
        stored.pile.write(stored.edges[slab], final)
        followed.add(own)
        others.append(other)
        extents.append(_extents(final, process_of))
    blocks = slabs.sort(heaps.finish(), "alloc_ns")
    store = Store(slabs, stored, followed, StoredFlows.drained(others), blocks, extents)
    return store, sorts.counts_by_thread


def _extents(spans: StoredSpans, process_of: Column) -> dict[int, Extent]:
    return {
        process: Extent(
            int(spans.due_ns[rows].min()),
            int(spans.due_ns[rows].max()),
            int(spans.start_ns[rows].min()),
            int(spans.end_ns(rows).max()),
            rows.stop - rows.start,
        )
        for process, rows in nesting.runs(process_of[spans.thread])
    }
