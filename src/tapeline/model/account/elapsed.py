"""A unit's elapsed time: of all that threads did for it, the one thing that it was doing.

That is its own thread's operator. Between those, it is a helper's work if the unit is waiting for
that, and else whatever its own thread did. So a thread that loads, logs or evaluates in the
background has time of its own, and none of the step's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Flags, Int32s, Int64s, Uint8s, nesting
from tapeline.events.nesting import ALWAYS, NO_INTERVALS, Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Reason, is_sample, is_work
from tapeline.model.account.pieces import Pieces
from tapeline.model.landmarks import Landmark
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Structure


@dataclass
class Timed(Pieces):
    """Pieces of all threads, each once for every unit that it serves."""

    thread: Int32s
    unit: Int32s
    stage: Uint8s
    part: Uint8s
    weight_ns: Int64s  # its length, or what a sample stands for
    ns: Int64s  # the unit's share of that
    recording_ns: Int64s  # of the whole piece
    is_first_share: Flags


def elapsed_times(timed: Timed, structure: Structure, skeleton: Skeleton) -> Column:
    units, works = skeleton.units, is_work(timed.reason)
    is_lead = at(units.thread, timed.unit, NONE) == timed.thread
    elapsed_ns: Column = timed.weight_ns * is_lead
    if not len(helping := np.flatnonzero(~is_lead & (timed.unit != NONE))):
        return elapsed_ns
    # Units are laid end to end, so that those that overlap can all be settled at once.
    lengths = units.end_ns - units.start_ns
    shift = np.cumsum(lengths) - lengths - units.start_ns

    def laid_out(pieces: Pieces) -> Pieces:
        by = shift[timed.unit[pieces.row]]
        return pieces.read_only(start_ns=pieces.start_ns + by, end_ns=pieces.end_ns + by)

    def settled(claims: Pieces, taken: Intervals) -> Pieces:
        """An operator comes before Python, and else the order of the threads decides."""
        rank = timed.thread[claims.row] + works[claims.row] * 2**31
        found = laid_out(claims).exclusive(rank).during(ALWAYS.without(taken))
        np.add.at(elapsed_ns, found.row, found.end_ns - found.start_ns)
        return found.take(np.argsort(found.start_ns, kind="stable"))

    leads_work = laid_out(_pieces(timed, np.flatnonzero(works & is_lead))).times
    held = settled(Pieces.joined(list(_claims(timed, helping, skeleton))), leads_work)

    rows = np.flatnonzero(is_lead & ~works)
    waiting = laid_out(_pieces(timed, rows))
    lost = held.times.within(Intervals(waiting.start_ns, waiting.end_ns))
    elapsed_ns[rows] -= np.where(is_sample(timed.reason[rows]), lost * elapsed_ns[rows], lost)

    rows = helping[is_sample(timed.reason[helping])]
    holder = Intervals(held.start_ns, held.end_ns).index_of(laid_out(_pieces(timed, rows)).start_ns)
    is_holders = at(timed.thread[held.row], holder, NONE) == timed.thread[rows]
    elapsed_ns[rows] = timed.weight_ns[rows] * is_holders

    # A collective's range, on a thread of the backend's, tells what the time between was for.
    rows = helping[timed.reason[helping] == Reason.RANGE]
    rows = rows[structure.with_trait(Trait.COMMUNICATION)[timed.row[rows]]]
    settled(_pieces(timed, rows), held.times.union(leads_work))
    return elapsed_ns


def _pieces(timed: Timed, rows: Column) -> Pieces:
    """Their `row` is one of `timed`."""
    return Pieces.of(len(rows), row=rows, start_ns=timed.start_ns[rows], end_ns=timed.end_ns[rows])


def _claims(timed: Timed, rows: Column, skeleton: Skeleton) -> Iterator[Pieces]:
    """What of the helpers' time their units may have been waiting for."""
    units, unit = skeleton.units, timed.unit[rows]
    # A turn says so itself.
    lead = np.where(unit < units.led_count, units.thread[unit], NONE).astype(np.int64)
    for key, mine in nesting.rows_by((lead + 1) << 32 | timed.thread[rows]).items():
        leader, thread, mine = (key >> 32) - 1, key & 0xFFFFFFFF, rows[mine]
        awaited = ALWAYS
        if leader != NONE and thread not in skeleton.autograd_threads:
            awaited = (
                skeleton.awaiting(leader) if thread in skeleton.model_threads else NO_INTERVALS
            )
        bounds = timed.start_ns[mine].min(), timed.end_ns[mine].max()
        if len((awaited := awaited.between(*bounds)).start):
            running = skeleton.landmarks.times(Landmark.RUNNING, thread).between(*bounds)
            yield _pieces(timed, mine[is_work(timed.reason[mine])]).during(awaited)
            between = _pieces(timed, mine[timed.reason[mine] == Reason.BETWEEN])
            yield between.during(awaited.both(running))
