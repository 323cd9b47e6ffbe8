"""The nesting that times alone do not tell, as of coroutines that share a thread.

tapeline's export lists it after the events, under KEY, as `[pid, tid, spans, corrections]` for
each thread that needs it. A correction is `[span, parent, self_ns]`, with spans numbered within
the thread in the reader's order, and -1 for no parent.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from tapeline.events import NONE, Column, SpanFlag, Spans, nesting
from tapeline.readers.chrome import forest
from tapeline.readers.chrome.records import Records, Template
from tapeline.readers.chrome.tracks import Tracks
from tapeline.schema.health import HealthCode

KEY = "tapelineNesting"
_Entry = tuple[int, int, int, list[tuple[int, int, int]]]


def as_read(spans: Spans) -> tuple[Column, Spans]:
    """Of one thread's spans: the order that the reader gives them, and how it would nest them."""
    order = np.lexsort((~spans.has(SpanFlag.OVERLAPS), -spans.dur_ns, spans.start_ns))
    guessed = spans.take(order)
    forest.nest(guessed, guessed.thread, np.ones(len(order), bool))
    return order, guessed


class Corrections:
    def __init__(self, records: Records, tracks: Tracks, counts: Mapping[int, int]) -> None:
        """`counts` has the number of each thread's spans."""
        self._tables: dict[int, Column] = {}
        listed: Any = records.header.get(KEY, []) if records.is_own else []
        try:
            entries = msgspec.convert(listed, list[_Entry])
            tables = [np.array(entry[3], np.int64).reshape(-1, 3).T for entry in entries]
        except (msgspec.ValidationError, OverflowError):
            records.losses.add(HealthCode.GUESSED_NESTING)
            return
        for (pid, tid, count, _), table in zip(entries, tables, strict=True):
            thread, (span, parent, _) = (
                tracks.thread_of(Template("X", None, None, pid, tid, None, b"{}")),
                table,
            )
            if (
                counts.get(thread) == count
                and ((parent >= NONE) & (parent < span) & (span < count)).all()
            ):
                self._tables[thread] = table
            else:
                records.losses.add(HealthCode.GUESSED_NESTING)

    def apply(self, spans: Spans, ordinal: Column) -> None:
        """To some of the spans, each of which has that number within its thread."""
        for thread, rows in nesting.runs(spans.thread) if self._tables else ():
            if (table := self._tables.get(thread)) is not None:
                span = nesting.find_rows(ordinal[rows], table[0])
                span, (_, parent, self_ns) = span[span != NONE], table[:, span != NONE]
                parent = nesting.find_rows(ordinal[rows], parent)
                spans.parent[rows][span] = np.where(parent == NONE, NONE, parent + rows.start)
                spans.self_ns[rows][span] = self_ns.clip(0, spans.dur_ns[rows][span])
