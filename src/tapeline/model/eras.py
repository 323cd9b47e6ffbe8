"""Parts a sequence where all that came before is over, as between the trials of a sweep."""

import numpy as np

from tapeline.events import Column


def eras_of(position: Column, key: Column, count: int) -> Column:
    """Numbers `count` positions. A new era begins where no key is both before and from there on.

    Each key occurs at the position beside it. A position with none belongs to the era before.
    """
    distinct, key = np.unique(key, return_inverse=True)
    first, last = np.full(len(distinct), count), np.zeros(len(distinct), np.int64)
    np.minimum.at(first, key, position)
    np.maximum.at(last, key, position)
    order = np.argsort(first, kind="stable")
    first, reach = first[order], np.maximum.accumulate(last[order])
    return np.searchsorted(first[1:][first[1:] > reach[:-1]], np.arange(count), "right")
