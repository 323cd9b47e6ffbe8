"""Lists the spans that a reader of the JSON would nest wrongly, from their times alone."""

from collections import defaultdict

import numpy as np

from tapeline.events import NONE, Column, SpanFlag, nesting
from tapeline.model.sheets import Sheet
from tapeline.readers.chrome import corrections
from tapeline.writers.timeline import Timeline, by_thread


class Corrections:
    def __init__(self, timeline: Timeline) -> None:
        self._tracks = timeline.tracks
        self._threads: dict[int, _OfThread] = defaultdict(_OfThread)

    def add(self, sheet: Sheet) -> None:
        for thread, rows in by_thread(sheet.spans, sheet.spans.is_chosen):
            self._threads[thread].add(sheet, rows)

    def trailer(self) -> dict[str, object]:
        entries = [
            [*self._tracks[thread][:2], one.count, found]
            for thread, one in self._threads.items()
            if len(found := one.needed())
        ]
        return {corrections.KEY: entries} if entries else {}


class _OfThread:
    """A span's number is its place in the reader's order."""

    def __init__(self) -> None:
        self.count, self._is_in_doubt = 0, False
        self._numbers: dict[int, int] = {}  # by id, of the spans that come again
        self._found = [np.zeros((0, 3), np.int64)]

    def add(self, sheet: Sheet, rows: Column) -> None:
        spans = sheet.spans.take(rows)
        if is_in_doubt := spans.has(SpanFlag.OVERLAPS).any() or not spans.dur_ns.all():
            order, guessed = corrections.as_read(spans)
            rows, spans, self._is_in_doubt = rows[order], spans.take(order), True
        is_new, comes_again = sheet.is_new[rows], sheet.comes_again[rows]
        number = np.cumsum(is_new) + self.count - 1
        number[~is_new] = [self._numbers[one] for one in spans.id[~is_new].tolist()]
        self.count += int(is_new.sum())
        again = spans.id[comes_again].tolist(), number[comes_again].tolist()
        self._numbers = dict(zip(*again, strict=True))

        number_of_row = np.full(len(sheet.spans), NONE)
        number_of_row[rows] = number
        parent = nesting.at(number_of_row, spans.parent, NONE)
        # What the reader makes of a span's children in other sheets is not known here.
        is_wrong = ~is_new
        if is_in_doubt:
            # A parent must come first, which fails only for a child that starts with it and
            # outlasts it.
            guess = nesting.at(number, guessed.parent, NONE)
            parent = np.where(parent < number, parent, guess)
            is_wrong |= (parent != guess) | (spans.self_ns != guessed.self_ns)
        found = np.stack([number, np.where(parent < number, parent, NONE), spans.self_ns], 1)
        self._found.append(found[is_wrong & sheet.ends_here[rows]])

    def needed(self) -> Column:
        return np.concatenate(self._found if self._is_in_doubt else self._found[:1])
