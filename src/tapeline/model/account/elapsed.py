"""A unit's elapsed time: of all that threads did for it, the one thing that it was doing.

That is its own thread's operator. While that thread is in none, it is the operator of a helper that
works on the model, or has a turn at the unit. Else it is whatever its own thread did. So a thread
that loads or logs in the background has time of its own, and none of the step's.
"""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Int32s, Int64s, Uint8s, nesting
from tapeline.events.nesting import Intervals, at
from tapeline.model.account.entries import is_sample, is_work
from tapeline.model.account.pieces import Pieces
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Structure


@dataclass
class Timed(Pieces):
    """Pieces of all threads, each once for every unit that it serves."""

    thread: Int32s
    unit: Int32s
    part: Uint8s
    weight_ns: Int64s  # its length, or what a sample stands for
    ns: Int64s  # the unit's share of that


def elapsed_times(timed: Timed, structure: Structure, skeleton: Skeleton) -> Column:
    units, works = skeleton.units, is_work(timed.reason)
    is_lead = at(units.thread, timed.unit, NONE) == timed.thread
    elapsed_ns: Column = timed.weight_ns * is_lead
    is_helper = ~is_lead & (timed.unit != NONE) & (timed.row != NONE) & ~is_sample(timed.reason)
    if not is_helper.any():
        return elapsed_ns
    helping = np.flatnonzero(is_helper & works)
    # Units are laid end to end, so that those that overlap can all be settled at once.
    lengths = units.end_ns - units.start_ns
    shift = np.cumsum(lengths) - lengths - units.start_ns

    def laid_out(rows: Column) -> Intervals:
        by = shift[timed.unit[rows]]
        return Intervals(timed.start_ns[rows] + by, timed.end_ns[rows] + by)

    root = structure.outermost[timed.row[helping]]
    claims, claimant = _claims(np.flatnonzero(structure.is_outermost), structure, skeleton, shift)
    leads_work = Intervals.merged(*laid_out(np.flatnonzero(works & is_lead)))
    held = claims.without(leads_work)
    start, end = laid_out(helping)
    end = np.minimum(end, structure.spans.end_ns(root) + shift[timed.unit[helping]])
    claim = claims.index_of(end - 1)
    mine = Intervals(np.maximum(start, at(claims.start, claim)).clip(max=end), end)
    elapsed_ns[helping] = held.within(mine) * (at(claimant, claim, NONE) == root)

    waiting = np.flatnonzero(is_lead & ~works)
    lost = held.within(laid_out(waiting))
    elapsed_ns[waiting] -= np.where(
        is_sample(timed.reason[waiting]), lost * elapsed_ns[waiting], lost
    )
    # A helper's range, such as a collective's, tells of the time that no operator has.
    ranges = np.flatnonzero(is_helper & ~works)
    elapsed_ns[ranges] = timed.weight_ns[ranges] - held.union(leads_work).within(laid_out(ranges))
    return elapsed_ns


def _claims(
    rows: Column, structure: Structure, skeleton: Skeleton, shift: Column
) -> tuple[Intervals, Column]:
    """When each of these outermost spans helps, and which it is. The first to begin has it."""
    spans, units, parts = structure.spans, skeleton.units, []
    for thread, mine in nesting.rows_by(spans.thread[rows]).items():
        mine, roster = rows[mine], units.roster(thread)
        times = {"start_ns": spans.start_ns[mine], "end_ns": spans.end_ns(mine)}
        pieces = Pieces.of(len(mine), row=mine, **times).cut(roster.edges)
        shares = roster.at(pieces.start_ns)
        pieces, unit = pieces.take(shares.row), shares.unit
        pieces.start_ns += at(shift, unit)
        pieces.end_ns += at(shift, unit)
        helps = (unit != NONE) & (at(units.thread, unit) != thread)
        parts.append(
            pieces.take(helps & ((thread in skeleton.model_threads) | (unit >= units.step_count)))
        )
    pieces = Pieces.joined(parts)
    pieces = pieces.take(np.lexsort((pieces.row, pieces.start_ns)))
    start = np.maximum(pieces.start_ns, np.append(0, np.maximum.accumulate(pieces.end_ns))[:-1])
    is_left = pieces.end_ns > start
    return Intervals(start[is_left], pieces.end_ns[is_left]), pieces.row[is_left]
