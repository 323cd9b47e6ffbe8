"""From the ids that a file defines to rows of a trace's pools."""

import numpy as np

from tapeline.events import Column

_LONGEST_TABLE = 1 << 27  # only the pages that are written to take memory


class Translation:
    """Call it with a column of ids. What is not defined becomes 0."""

    def __init__(self) -> None:
        self._table: Column = np.zeros(1, np.int32)  # the last entry stays 0
        self._beyond: dict[int, int] = {}

    def __setitem__(self, identifier: int, row: int) -> None:
        if 0 <= identifier < _LONGEST_TABLE:
            self._make_room(identifier)
            self._table[identifier] = row
        else:
            self._beyond[identifier] = row

    def update(self, ids: Column, rows: Column) -> None:
        fits = (ids >= 0) & (ids < _LONGEST_TABLE)
        self._make_room(int(ids[fits].max(initial=0)))
        self._table[ids[fits]] = rows[fits]
        self._beyond.update(zip(ids[~fits].tolist(), rows[~fits].tolist(), strict=True))

    def _make_room(self, identifier: int) -> None:
        if identifier + 1 >= len(self._table):
            old, self._table = self._table, np.zeros(2 * (identifier + 1), np.int32)
            defined = np.flatnonzero(old)
            self._table[defined] = old[defined]

    def __getitem__(self, identifier: int) -> int:
        if 0 <= identifier < min(len(self._table), _LONGEST_TABLE):
            return int(self._table[identifier])
        return self._beyond.get(identifier, 0)

    def __call__(self, ids: Column) -> Column:
        rows = self._table.take(ids, mode="clip")
        if self._beyond:
            is_beyond = ids >= _LONGEST_TABLE
            distinct, inverse = np.unique(ids[is_beyond], return_inverse=True)
            rows[is_beyond] = np.array([self[one] for one in distinct.tolist()], np.int32)[inverse]
        return rows
