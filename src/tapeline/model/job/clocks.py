"""How far one rank's clock is from the job's. All ranks leave a collective at about one moment."""

from typing import NamedTuple, Self

import numpy as np

from tapeline.events import Column

# Clocks drift, so a long job gets an offset for each stretch that is at least this well measured.
_STRETCH_NS, _STRETCH_PAIRS = 10_000_000_000, 25
_NEGLIGIBLE_NS = 20_000


class Clock(NamedTuple):
    """At each of `times`, this clock was ahead by that of `offsets`."""

    times: Column
    offsets: Column

    @classmethod
    def steady(cls, offset_ns: int) -> Self:
        return cls(np.zeros(1), np.array([offset_ns]))

    @classmethod
    def fitted(cls, mine: Column, theirs: Column) -> Self:
        """From the ends of the same collectives, on this clock and on the job's."""
        order = np.argsort(mine)
        mine, ahead = mine[order], (mine - theirs)[order]
        count = min(len(mine) // _STRETCH_PAIRS, int(mine[-1] - mine[0]) // _STRETCH_NS)
        if count < 2:
            offset = _middle(ahead)
            noise = max(_NEGLIGIBLE_NS, _middle(np.abs(ahead - offset)))
            return cls.steady(offset if abs(offset) > noise else 0)
        times, offsets = (
            np.array([_middle(part) for part in np.array_split(column, count)])
            for column in (mine, ahead)
        )
        # Before the first stretch's middle, and after the last one's, the drift goes on.
        rate = (offsets[-1] - offsets[0]) / max(1, times[-1] - times[0])
        first, last = offsets[[0, -1]] + (rate * (mine[[0, -1]] - times[[0, -1]])).astype(np.int64)
        return cls(np.r_[mine[0], times, mine[-1]], np.r_[first, offsets, last])

    @property
    def offset_ns(self) -> int:
        return _middle(self.offsets)

    def aligned(self, times: Column) -> Column:
        drift = np.interp(times, self.times, self.offsets - self.offsets[0])
        return times - self.offsets[0] - drift.astype(np.int64)


def _middle(values: Column) -> int:
    """A median that stays an exact integer."""
    return int(np.partition(values, len(values) // 2)[len(values) // 2])
