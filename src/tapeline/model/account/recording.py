"""Which of a thread's time is the recorder's own, by the costs that it measured."""

import numpy as np

from tapeline.events import NONE, Column, Label, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, at
from tapeline.model.account.entries import is_sample
from tapeline.model.account.pieces import Pieces
from tapeline.model.structure import Structure

EVENTS = ("operator", "span", "call", "allocation")
_EVENT_OF_KIND = {Kind.OPERATOR: 0, Kind.USER: 1, Kind.OTHER: 1, Kind.PYTHON: 2}


def event_of(label: Label) -> int:
    """Indexes `EVENTS`, or is NONE."""
    return _EVENT_OF_KIND.get(label.kind, NONE)


class Recording:
    """A span's clock is read last at its start and first at its end, so what is around it pays.

    Its cost is booked at its end, and an allocation's as it is made.
    """

    def __init__(self, structure: Structure, costs_ns: dict[str, int]) -> None:
        spans, made = structure.spans, structure.events.allocations
        each_ns = np.array([*(costs_ns.get(event, 0) for event in EVENTS), 0])
        event = structure.events.labels.each(event_of, "i1")[spans.label]
        self._structure, self._span_ns = structure, each_ns[event] * structure.is_on_host
        made = made.take((made.alloc_ns != NONE) & (made.span != NONE))
        self._rows = dict(nesting.runs(spans.thread))
        self._made, self._made_of = made, nesting.rows_by(spans.thread[made.span])
        self._allocation_ns = costs_ns.get("allocation", 0)

    def in_pieces(self, thread: int, pieces: Pieces, weight_ns: Column) -> Column:
        """A sample is all the recorder's or not at all."""
        spans, rows = self._structure.spans, self._rows.get(thread, slice(0, 0))
        made_ns = self._made.alloc_ns[self._made_of[thread]]
        times = np.append(spans.end_ns(rows), made_ns)
        costs = np.append(self._span_ns[rows], np.full(len(made_ns), self._allocation_ns))
        order = np.argsort(times, kind="stable")
        times, total = times[order], np.append(0, np.cumsum(costs[order]))
        first = times.searchsorted(pieces.start_ns)
        # Most end where the next begins, which spares a search.
        last, apart = (
            np.roll(first, -1),
            np.flatnonzero(pieces.end_ns != np.roll(pieces.start_ns, -1)),
        )
        last[apart] = times.searchsorted(pieces.end_ns[apart])
        found: Column = total.take(last) - total.take(first)
        sampled = np.flatnonzero(is_sample(pieces.reason))
        found[sampled] = weight_ns[sampled] * self._is_recording(rows, pieces.start_ns[sampled])
        return found

    def _is_recording(self, rows: slice, times: Column) -> Column:
        """So a line that calls many small operators loses samples, and one that computes none."""
        structure, spans = self._structure, self._structure.spans
        found = np.zeros(len(times), bool)
        for is_chosen, edges in (
            ((structure.is_outermost & structure.is_operator)[rows], spans.end_ns(rows)),
            (structure.of_kind(Kind.PYTHON)[rows], spans.start_ns[rows]),
        ):
            latest = spans.start_ns[rows][is_chosen].searchsorted(times, "right") - 1
            until = edges[is_chosen] + self._span_ns[rows][is_chosen]
            found |= times < at(until, latest, -EVER)
        return found
