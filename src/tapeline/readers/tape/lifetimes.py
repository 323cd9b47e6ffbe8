"""Pairs allocations with their frees, by address and time."""

from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.nesting import at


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
    rows = np.flatnonzero(np.isin(alloc_address, address))
    rows = rows[np.argsort(alloc_address[rows], kind="stable")]
    # Complex numbers sort by their real part and then by the imaginary one.
    keys = alloc_address[rows] + 1j * alloc_time[rows]
    found = at(rows, np.searchsorted(keys, address + 1j * time, "right") - 1, NONE)
    return np.where(at(alloc_address, found) == address, found, NONE)


class LateFrees(NamedTuple):
    """What became of the allocations that outlived their block. Blocks lie between `edges`."""

    edges: list[int]
    number: Column  # among all the file's allocations, in order of time
    free_ns: Column
    replaced_ns: Column  # when the address was given out again, where no free was seen
