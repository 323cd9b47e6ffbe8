"""Which spans of a long run get a box of their own, and how the rest are merged into boxes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Columns, Flags, Int64s, nesting
from tapeline.events.nesting import at
from tapeline.model.sheets import Sheet

_ROUND = np.array([digit * 10**power for power in range(19) for digit in (1, 2, 5)])


class Lengths:
    """Counts lengths of time, as finely as it takes to choose a round threshold."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_ROUND) + 1, np.int64)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, lengths: Column) -> None:
        passed = np.searchsorted(_ROUND, lengths, "right")
        self._counts += np.bincount(passed, minlength=len(self._counts))

    def threshold(self, count: int) -> int:
        """A round length that at most `count` reach."""
        reaching = len(self) - self._counts.cumsum()[:-1]
        return 0 if len(self) <= count else int(_ROUND[np.argmax(reaching <= count)])


@dataclass
class Tops(Columns):
    """One thread's spans that are not chosen, though their parents are."""

    row: Int64s
    place: Int64s  # among all of the thread's tops
    gap_ns: Int64s  # since the end of the one before
    is_parted: Flags  # from the one before, by a chosen span or by another parent


class TopFinder:
    """For one pass."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # by thread
        self._chosen: Counter[int] = Counter()
        # Of each thread's last top: the chosen spans before it, its parent and its end.
        self._last: dict[int, Column] = defaultdict(lambda: np.array([NONE, NONE, 0]))

    def tops_in(self, sheet: Sheet) -> Iterator[tuple[int, Tops]]:
        spans = sheet.spans
        is_top = sheet.is_new & ~spans.is_chosen & at(spans.is_chosen, spans.parent, True)
        for thread, run in nesting.runs(spans.thread):
            chosen = np.cumsum((sheet.is_new & spans.is_chosen)[run]) + self._chosen[thread]
            self._chosen[thread] = int(chosen[-1])
            if not len(rows := np.flatnonzero(is_top[run]) + run.start):
                continue
            known = np.stack([chosen[rows - run.start], spans.parent_id[rows], spans.end_ns(rows)])
            before = np.column_stack([self._last[thread], known[:, :-1]])
            place = np.arange(len(rows)) + self.counts[thread]
            self._last[thread], self.counts[thread] = known[:, -1].copy(), int(place[-1]) + 1
            is_parted = (known[:2] != before[:2]).any(axis=0)
            yield thread, Tops(rows, place, spans.start_ns[rows] - before[2], is_parted)


class Merger:
    """Joins neighbouring tops. It must see all sheets once before it is asked about any."""

    def __init__(self, sheets: Iterator[Sheet], least_gap_ns: int, most: int) -> None:
        finder, gaps = TopFinder(), Lengths()
        for sheet in sheets:
            for _, tops in finder.tops_in(sheet):
                gaps.add(tops.gap_ns[tops.place > 0])
            del sheet  # before the next is read
        self._gap_ns = max(least_gap_ns, gaps.threshold(most // 2))
        # A long run is cut, so that it still shows its phases as they change.
        self._longest = max(64, 2 * finder.counts.total() // max(most, 1))
        self._finder = TopFinder()
        self._boxes: dict[int, int] = {}  # each thread's latest, by the id of its first span
        self.end_ns: dict[int, int] = {}  # of each box

    def firsts_in(self, sheet: Sheet) -> Column:
        """The rows with which boxes begin."""
        spans, found = sheet.spans, [np.zeros(0, np.int64)]
        for thread, tops in self._finder.tops_in(sheet):
            begins = tops.is_parted | (tops.gap_ns >= self._gap_ns)
            begins |= tops.place % self._longest == 0
            found.append(tops.row[begins])
            firsts = np.union1d([0], np.flatnonzero(begins))
            ids = spans.id[tops.row[firsts]].tolist()
            ends = np.maximum.reduceat(spans.end_ns(tops.row), firsts).tolist()
            if not begins[0]:
                ids[0] = self._boxes[thread]
                ends[0] = max(ends[0], self.end_ns[ids[0]])
            self.end_ns.update(zip(ids, ends, strict=True))
            self._boxes[thread] = ids[-1]
        return np.concatenate(found)
