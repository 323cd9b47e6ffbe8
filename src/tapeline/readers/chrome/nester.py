"""Slices to spans, a slab at a time: put in order, nested and given stacks.

The spans that are still open come along into the next slab, where their children are.
"""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Events, Flags, Int32s, Int64s, SpanFlag, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.readers.chrome import forest, stacks
from tapeline.readers.chrome.corrections import Corrections
from tapeline.readers.chrome.piles import Pile, Sorted
from tapeline.readers.chrome.records import Records
from tapeline.readers.chrome.slices import Slices
from tapeline.readers.chrome.sorts import Sorts
from tapeline.readers.chrome.stored import StoredSpans
from tapeline.readers.chrome.tracks import Tracks
from tapeline.schema.health import HealthCode


@dataclass
class Nested(StoredSpans):
    """A slab's spans, with the earlier ones that reach into it."""

    serial: Int64s
    is_new: Flags
    sort: Int32s
    correlation: Int64s
    is_async: Flags
    identifier: Int64s  # of an async one
    since_parent: Int64s
    is_counted: Flags  # as overlapping others


class Nester:
    def __init__(self, events: Events, records: Records, tracks: Tracks, sorts: Sorts) -> None:
        self._events, self._records, self._sorts = events, records, sorts
        self.spans = Sorted(Pile(StoredSpans, records.folder), [0])
        self._corrections = Corrections(records, tracks, sorts.counts_by_thread)
        self._process_of = np.array([one.process for one in events.threads], np.int64)
        self._counts = np.zeros(len(events.threads), np.int64)
        self._open = Nested.of()

    def add(self, slices: Slices, end_ns: int) -> Nested:
        """The slices that begin in the next slab, which ends at that time."""
        old, new = self._open, self._spans_of(slices)
        spans, was_at = new, np.zeros(0, np.int64)
        if len(old):
            spans = Nested.joined([old, new])
            order = np.argsort(self._place(spans.thread), kind="stable")
            spans, was_at = spans.take(order), np.flatnonzero(order < len(old))
        self._nest(spans)
        if len(old):
            # Their self times go down by what only this slab's children take.
            self._nest(alone := old.take(np.arange(len(old))))
            spans.self_ns[was_at] += old.self_ns - alone.self_ns
            spans.parent[was_at] = at(was_at, old.parent, NONE)
        self._count_overlaps(spans)
        if self._records.is_own:
            self._corrections.apply(spans, spans.ordinal)
        else:
            stacks.add_traced_stacks(self._events, spans, self._records.losses)
        is_operator = self._events.labels.are(Kind.OPERATOR)[spans.label]
        spans.above = np.where(spans.is_new, at(spans.serial, spans.parent, NONE), spans.above)
        spans.operator = at(spans.serial, nesting.nearest(is_operator, spans.parent), NONE)

        self.spans.add(spans.take(spans.is_new) if len(old) else spans)
        self.spans.pile.put(spans.serial[was_at], spans.take(was_at))
        # The search for the span around a moment starts from the last that its thread began.
        stays = (spans.end_ns(slice(None)) >= end_ns) | (np.diff(spans.thread, append=NONE) != 0)
        self._open = spans.only(nesting.with_ancestors(stays, spans.parent))
        self._open.is_new[:] = False
        return spans

    def _place(self, thread: Column) -> Column:
        return self._process_of[thread] << 32 | thread

    def _spans_of(self, slices: Slices) -> Nested:
        sorts, sort = self._sorts, self._sorts.of(slices)
        is_async = slices.flags & np.uint8(SpanFlag.OVERLAPS) != 0
        correlation, link, has_link = sorts.numbers(slices, sort)
        tie = ~is_async if self._records.is_own else sorts.outside_in[sort]
        tie = tie * 2 * len(slices) + np.arange(len(slices)) * np.where(
            sorts.is_reversed[sort], -1, 1
        )
        spans = Nested.of(
            len(slices),
            thread=sorts.thread[sort],
            start_ns=slices.time_ns,
            dur_ns=slices.dur_ns,
            label=sorts.label[sort],
            stack=sorts.stack[sort],
            link=link,
            flags=slices.flags | sorts.flags[sort] | has_link * np.uint8(SpanFlag.HAS_LINK),
            due_ns=slices.time_ns,
            is_new=True,
            sort=sort,
            correlation=correlation,
            is_async=is_async,
            identifier=np.where(is_async, slices.number, 0),
            since_parent=slices.since_parent,
        )
        spans = spans.take(_sorted(self._place(spans.thread), spans.start_ns, spans.dur_ns, tie))
        spans.serial = np.arange(len(spans)) + len(self.spans.pile)
        for thread, rows in nesting.runs(spans.thread):
            spans.ordinal[rows] = np.arange(rows.stop - rows.start) + self._counts[thread]
            self._counts[thread] += rows.stop - rows.start
        return spans

    def _nest(self, spans: Nested) -> None:
        records = self._records
        # A launch too short for the clock, at the very end of an operator, is still the operator's.
        holds_at_end = self._sorts.are(Kind.RUNTIME)[spans.sort] | records.is_own
        if records.is_streamed:
            forest.nest_as_stated(spans, spans.since_parent)
        elif spans.is_async.any() and not records.is_own:
            _nest_by_id(spans, holds_at_end)
        else:
            forest.nest(spans, spans.thread, holds_at_end)

    def _count_overlaps(self, spans: Nested) -> None:
        rows = np.flatnonzero(self._sorts.should_nest[spans.sort] & ~spans.is_async)
        if not spans.has(SpanFlag.OVERLAPS)[rows].any():
            return
        chosen = spans.take(rows)
        chosen.flags[:] = 0
        forest.nest(chosen, chosen.thread, np.zeros(len(chosen), bool))
        found = rows[chosen.has(SpanFlag.OVERLAPS) & ~chosen.is_counted]
        spans.is_counted[found] = True
        self._records.losses.add(HealthCode.OVERLAPPING_SPANS, len(found))


def _sorted(place: Column, start_ns: Column, dur_ns: Column, tie: Column) -> Column:
    """By place, start, longest first, then tie. The last two keys are seldom needed."""
    order = np.lexsort((start_ns, place))
    is_tied = (np.diff(start_ns[order]) == 0) & (np.diff(place[order]) == 0)
    slots = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))[: len(order)]
    rows = order[slots]
    order[slots] = rows[np.lexsort((tie[rows], -dur_ns[rows], start_ns[rows], place[rows]))]
    return order


def _nest_by_id(spans: Nested, holds_at_end: Column) -> None:
    """An async span lies only inside one with the same id."""
    order = np.lexsort((spans.identifier, spans.thread))
    grouped = spans.take(order)
    is_next = (np.diff(grouped.thread) != 0) | (np.diff(grouped.identifier) != 0)
    forest.nest(grouped, np.append(0, np.cumsum(is_next)), holds_at_end[order])
    spans.parent[order] = np.where(grouped.parent == NONE, NONE, order[grouped.parent])
    spans.self_ns[order], spans.flags[order] = grouped.self_ns, grouped.flags
