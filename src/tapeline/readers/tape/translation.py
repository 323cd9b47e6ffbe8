"""From the ids that a file defines to rows of a trace's pools."""

import numpy as np

from tapeline.events import Column

_LONGEST_TABLE = 1 << 24


class Translation:
    """Call it with a column of ids. What is not defined becomes 0."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._table: Column | None = np.zeros(1, np.int32)  # the last entry stays 0
        self._added: list[int] = []  # ids that the table lacks

    def __setitem__(self, identifier: int, row: int) -> None:
        self._rows[identifier] = row
        if not 0 <= identifier < _LONGEST_TABLE:
            self._table = None
        if self._table is not None:
            self._added.append(identifier)

    def get(self, identifier: int, default: int) -> int:
        return self._rows.get(identifier, default)

    def __call__(self, ids: Column) -> Column:
        if self._table is None:
            distinct, inverse = np.unique(ids, return_inverse=True)
            return np.array([self.get(one, 0) for one in distinct.tolist()], np.int32)[inverse]
        if self._added:
            if (needed := max(self._added) + 2) > len(self._table):
                self._table = np.pad(self._table, (0, max(needed, len(self._table))))
            self._table[self._added] = [self._rows[one] for one in self._added]
            self._added = []
        return self._table.take(ids, mode="clip")
