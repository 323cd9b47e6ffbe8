"""Which forward operator made an autograd node."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tapeline.events import NONE, Column, Columns, Int32s, Int64s, Uint32s
from tapeline.events.nesting import at

# As in docs/limits.md. A graph may be kept for ever, and nothing says that it has been let go.
MOST_REMEMBERED = 1 << 20
_MOST_NODES_OF_ONE = 1024


@dataclass
class Makers(Columns):
    """Operators that recorded gradients, by link and then by start."""

    link: Uint32s
    start_ns: Int64s
    value: Int32s  # what is wanted of each: its row, or the stack that it is charged to

    @classmethod
    def among(cls, link: Column, start_ns: Column, value: Column) -> Self:
        """From a process's operators, in the order of their rows."""
        # Operators start with the number that the next node will get, so its maker is the last.
        found = cls.of(link=link, start_ns=start_ns, value=value)
        found = found.take(np.append(link[1:] != link[:-1], True)[: len(link)])
        return found.take(np.lexsort((found.start_ns, found.link)))

    def followed_by(self, later: Self) -> Self:
        found = self.joined([self, later])
        if (excess := len(found) - MOST_REMEMBERED) > 0:
            found = found.take(found.start_ns >= np.partition(found.start_ns, excess)[excess])
        return found.take(np.argsort(found.link, kind="stable"))

    def of_nodes(self, link: Column, start_ns: Column) -> Column:
        """Each node's maker has its number; or a slightly lower one, if it made several."""
        if not len(self):
            return np.full(len(link), NONE)
        maker = np.searchsorted(self.link, link, "right") - 1
        is_near = link - self.link[maker] < _MOST_NODES_OF_ONE
        return np.where(is_near & (self.start_ns[maker] < start_ns), maker % len(self), NONE)

    def beats(self, rows: Column, other: Self, other_rows: Column, link: Column) -> Column:
        """For each node, whether its maker among these is the better of the two."""
        mine, theirs = link - at(self.link, rows), link - at(other.link, other_rows)
        is_later = at(self.start_ns, rows) >= at(other.start_ns, other_rows)
        is_better = (other_rows == NONE) | (mine < theirs) | ((mine == theirs) & is_later)
        return np.logical_and(rows != NONE, is_better)
