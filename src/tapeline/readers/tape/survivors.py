"""The allocations that outlive the records which a follower of a file lets go of."""

import numpy as np

from tapeline.events import Column
from tapeline.readers.tape.file import RECORDS, joined_records
from tapeline.schema.layout import ChunkKind

MOST_SURVIVORS = 250_000  # as in docs/watch.md
_BATCH = 1 << 19  # records
_SIZE = (1 << 56) - 1


class Survivors:
    """Takes allocations and frees in any order. The latest event at each address decides."""

    def __init__(self) -> None:
        self.forgotten = 0
        self.alive = np.zeros(0, RECORDS[ChunkKind.ALLOCATIONS])
        self._made: list[Column] = []
        self._freed: list[Column] = []
        self._waiting = 0

    def add(self, records: Column) -> None:
        (self._made if "bytes" in (records.dtype.names or ()) else self._freed).append(records)
        self._waiting += len(records)
        if self._waiting > _BATCH + len(self.alive):
            self._pair()

    def drop_before(self, tick: int) -> None:
        self._pair()
        self.alive = self.alive[self.alive["tick"] >= tick]

    def settle(self, resumed: int) -> None:
        """Once all events up to some tick are in. A resume states anew what is alive."""
        self.drop_before(resumed)
        self._freed, self._waiting = [], 0
        if (excess := len(self.alive) - MOST_SURVIVORS) > 0:
            self.alive = self.alive[np.argpartition(self.alive["bytes"] & _SIZE, excess)[excess:]]
            self.forgotten += excess

    def _pair(self) -> None:
        made = joined_records(self.alive, *self._made)
        freed = joined_records(np.zeros(0, RECORDS[ChunkKind.FREES]), *self._freed)
        address = np.concatenate([made["address"], freed["address"]])
        # At equal ticks the address is given up before it is taken again.
        order = np.concatenate([made["tick"] * 2 + 1, freed["tick"] * 2])
        # Addresses are used over and over, so this is far quicker than sorting the events.
        ordered = np.sort(address)
        distinct = ordered[np.diff(ordered, prepend=-1) != 0]
        index = distinct.searchsorted(address)
        latest = np.full(len(distinct), np.iinfo(np.int64).min)
        np.maximum.at(latest, index, order)
        rows = np.flatnonzero(order == latest[index])
        rows = rows[np.unique(index[rows], return_index=True)[1]]
        self.alive = made[rows[rows < len(made)]]
        self._made, self._freed = [], [freed[rows[rows >= len(made)] - len(made)]]
        self._waiting = -len(self._freed[0])
