"""Nesting, from times alone."""

import numpy as np

from tapeline.events import NONE, Column, SpanFlag, Spans, nesting
from tapeline.events.nesting import at

_FOREVER = np.iinfo(np.int64).max


def pairs(group: Column, is_begin: Column) -> tuple[Column, Column, Column]:
    """Matches each end with the latest open begin of its group. Rows come in order of time.

    Returns the begins, each one's end or NONE, and the ends that found nothing open.
    """
    order = np.argsort(group, kind="stable")
    end_of = [NONE] * len(group)
    strays: list[int] = []
    opened: list[int] = []
    current = None
    for row, key, begins in zip(
        order.tolist(), group[order].tolist(), is_begin[order].tolist(), strict=True
    ):
        if key != current:
            current, opened = key, []
        if begins:
            opened.append(row)
        elif opened:
            end_of[opened.pop()] = row
        else:
            strays.append(row)
    first = np.flatnonzero(is_begin)
    return first, np.array(end_of, np.int64)[first], np.array(strays, np.int64)


def nest(spans: Spans, group: Column, holds_at_end: Column) -> None:
    """Sets parents, self times and overlap flags.

    Only spans of one group nest, and each group's are together, by start, longest first. A span
    of no length is outside one that ends at that moment, unless it is marked in `holds_at_end`.
    """
    end = spans.end_ns(slice(None))
    parent = _previous_reaching(group, end, end + ((spans.dur_ns == 0) & ~holds_at_end))
    spans.parent = parent

    # Siblings end in the order that they start, so each covers what the one before did not.
    order = np.argsort(np.where(parent == NONE, -1 - group, parent), kind="stable")
    follows = (parent[order[1:]] == parent[order[:-1]]) & (group[order[1:]] == group[order[:-1]])
    shared = np.zeros(len(spans), np.int64)
    shared[order[1:]] = (end[order[:-1]] - spans.start_ns[order[1:]]).clip(0) * follows
    children = np.flatnonzero(parent != NONE)
    spans.self_ns = spans.dur_ns.copy()
    np.subtract.at(spans.self_ns, parent[children], (spans.dur_ns - shared)[children].clip(0))
    if not shared.any():
        return
    outlasting = _previous_reaching(group[::-1], end[::-1], end[::-1] + 1)[::-1]
    is_crossed = (outlasting != NONE) & (spans.start_ns[::-1][outlasting] < end)
    spans.flags[is_crossed] |= np.uint8(SpanFlag.OVERLAPS)


def nest_as_stated(spans: Spans, since_parent: Column) -> None:
    """Sets parents and self times. Each thread's spans are together, by start."""
    spans.parent = np.full(len(spans), NONE, np.int32)
    spans.self_ns = spans.dur_ns.copy()
    for _, rows in nesting.runs(spans.thread):
        start, end = spans.start_ns[rows], spans.end_ns(rows)
        stated = start - since_parent[rows].clip(0)
        parent = np.searchsorted(start, stated)
        children = np.flatnonzero((stated < start) & (start[parent] == stated))
        children = children[np.argsort(parent[children], kind="stable")]
        parent = parent[children]
        spans.parent[rows][children] = parent + rows.start
        # Children can overlap. With their parents laid end to end, one running maximum finds where.
        is_parent = np.bincount(parent, minlength=len(start)) > 0
        shift = (np.cumsum(spans.dur_ns[rows] * is_parent) - end)[parent]
        first, last = (np.minimum(ns[children], end[parent]) + shift for ns in (start, end))
        reached = np.maximum(first, np.append(0, np.maximum.accumulate(last))[:-1])
        np.subtract.at(spans.self_ns[rows], parent, (last - reached).clip(0))


def _previous_reaching(group: Column, end: Column, needed: Column) -> Column:
    """For each row, the nearest earlier one of its group whose end is at least what it needs."""
    found = np.arange(-1, len(end) - 1, dtype=np.int32)
    found[1:][group[1:] != group[:-1]] = NONE
    end = np.append(end, _FOREVER)  # so that every search stops at NONE
    rows = np.flatnonzero(end[found] < needed)
    # What was too short for a row that is itself too short can be jumped over.
    for _ in range(48):
        found[rows] = jumped = found[found[rows]]
        rows = rows[end[jumped] < needed[rows]]
        if not len(rows):
            break
    for row in rows.tolist():
        candidate, need = found[row], needed[row]
        while end[candidate] < need:
            candidate = found[candidate]
        found[row] = candidate
    return found


class Finder:
    """Finds spans by thread and time."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._rows = dict(nesting.runs(spans.thread))

    def _search(self, thread: Column, time_ns: Column, *, after: bool) -> Column:
        found = np.full(len(thread), NONE, np.int32)
        order = np.argsort(thread, kind="stable")
        for number, part in nesting.runs(thread[order]):
            if rows := self._rows.get(number):
                starts, asked = self._spans.start_ns[rows], order[part]
                place = np.searchsorted(starts, time_ns[asked] + (not after)) - (not after)
                is_there = (place >= 0) & (place < len(starts))
                found[asked] = np.where(is_there, place + rows.start, NONE)
        return found

    def next_after(self, thread: Column, time_ns: Column) -> Column:
        """The first span that starts at each time or later."""
        return self._search(thread, time_ns, after=True)

    def enclosing(self, thread: Column, time_ns: Column) -> Column:
        """The innermost span at each time, ends included."""
        spans = self._spans
        found = self._search(thread, time_ns, after=False)
        rows = np.flatnonzero(found != NONE)
        rows = rows[spans.end_ns(found[rows]) < time_ns[rows]]
        if not len(rows):
            return found
        # Ancestors end ever later, so the last that is too short is found by halving.
        jumps = [spans.parent]
        while (further := at(jumps[-1], jumps[-1], NONE)).max() != NONE:
            jumps.append(further)
        short = found[rows]
        for jump in reversed(jumps):
            above = jump[short]
            short = np.where((above != NONE) & (spans.end_ns(above) < time_ns[rows]), above, short)
        found[rows] = spans.parent[short]
        return found
