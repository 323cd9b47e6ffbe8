"""Pairs allocations with their frees, by address and time."""

import numpy as np

from tapeline.events import NONE, Column


def match(
    alloc_time: Column,
    alloc_address: Column,
    free_time: Column,
    free_address: Column,
    block: int = 1 << 16,
) -> Column:
    """For each allocation, the index of its free. Both sides come in order of time.

    Works through time in blocks, so the cost is linear and the temporaries are small.
    """
    free_of = np.full(len(alloc_time), NONE, np.int32)
    alive = np.zeros(0, np.int64)
    first = first_free = 0
    while first < len(alloc_time):
        last = min(first + max(block, len(alive)), len(alloc_time))
        last_free = len(free_time)
        if last < len(alloc_time):
            last_free = int(np.searchsorted(free_time, alloc_time[last]))
        allocs = np.concatenate([alive, np.arange(first, last)])
        frees = np.arange(first_free, last_free)
        # Frees first: at equal times the address is given up before it is taken again.
        address = np.concatenate([free_address[frees], alloc_address[allocs]])
        order = np.lexsort((np.concatenate([free_time[frees], alloc_time[allocs]]), address))
        index, is_alloc = np.concatenate([frees, allocs])[order], order >= len(frees)
        is_followed = np.append(address[order][1:] == address[order][:-1], False)
        paired = np.flatnonzero(is_alloc & is_followed & ~np.roll(is_alloc, -1))
        free_of[index[paired]] = index[paired + 1]
        alive = index[is_alloc & ~is_followed]
        first, first_free = last, last_free
    return free_of


def alive_at(alloc_time: Column, alloc_address: Column, time: Column, address: Column) -> Column:
    """For each of a few moments and addresses, the latest allocation there."""
    found = np.full(len(time), NONE, np.int64)
    candidates = np.flatnonzero(np.isin(alloc_address, address))
    candidates = candidates[np.argsort(alloc_address[candidates], kind="stable")]
    addresses, times = alloc_address[candidates], alloc_time[candidates]
    firsts, lasts = (np.searchsorted(addresses, address, side) for side in ("left", "right"))
    for query, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        if before := np.searchsorted(times[first:last], time[query], "right"):
            found[query] = candidates[first + before - 1]
    return found
