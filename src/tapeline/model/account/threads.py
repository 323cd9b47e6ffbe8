"""A thread's time: each moment of its life once, and the samples that fall between operators."""

from collections.abc import Callable

import numpy as np

from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import ALWAYS, Intervals, at
from tapeline.events.sums import Sums
from tapeline.model.account.elapsed import Timed, elapsed_times
from tapeline.model.account.entries import Entries, Part, Reason, is_sample, is_work
from tapeline.model.account.parts import Parts
from tapeline.model.account.pieces import Pieces, own_times
from tapeline.model.account.recording import Recording
from tapeline.model.excerpts import Excerpt
from tapeline.model.landmarks import Landmark
from tapeline.model.skeleton import Skeleton


class Bookkeeper:
    """Draws up the entries of one excerpt."""

    def __init__(self, excerpt: Excerpt, skeleton: Skeleton, phase: Column) -> None:
        self._excerpt, self._skeleton = excerpt, skeleton
        self._structure = structure = excerpt.structure
        self._events, spans = structure.events, structure.spans
        self._parts = Parts(excerpt, skeleton, phase)
        # What a compilation traces does no work of its own, and a range in an operator is its.
        self._rows = np.arange(len(spans), dtype=np.int32)
        self._payer = np.where(structure.work == NONE, self._rows, structure.work)
        self._own = own_times(
            spans.read_only(parent=structure.parent),
            structure.is_on_host,
            excerpt.start_ns,
            excerpt.end_ns,
        )
        self._own.reason = self._reasons()[self._own.row]
        self._own_of = nesting.rows_by(spans.thread[self._own.row])
        self._samples_of = nesting.rows_by(self._events.samples.thread)
        costs_ns = skeleton.process.event_costs_ns
        self._recording = Recording(structure, costs_ns) if costs_ns else None

    def _reasons(self) -> Column:
        labels = self._events.labels
        reason = np.full(len(labels), Reason.RANGE, np.uint8)
        for kind in (Kind.OPERATOR, Kind.COMPILE, Kind.GARBAGE_COLLECTION):
            reason[labels.are(kind)] = Reason[kind.name]
        # A tape's traced calls know their function, but not the line that each is at.
        if self._events.is_imported:
            reason[labels.are(Kind.PYTHON)] = Reason.TRACED
        return reason[self._structure.spans.label[self._payer]]

    def entries(self, times_of: Callable[[int], Intervals]) -> Entries:
        """`times_of` says which of each thread's moments count."""
        excerpt, found = self._excerpt, []
        for thread, (born, ended) in self._skeleton.lives.items():
            is_alive = born < excerpt.end_ns and ended >= excerpt.start_ns
            if is_alive and len((times := times_of(thread)).start):
                found += self._of_thread(thread, Intervals.of(born, ended), times)
        timed = Timed.joined(found)
        return self._charged(timed, elapsed_times(timed, self._structure, self._skeleton))

    def _of_thread(self, thread: int, life: Intervals, times: Intervals) -> list[Timed]:
        excerpt, own = self._excerpt, self._own.take(self._own_of[thread])
        work, ranges = own.take(is_work(own.reason)), own.take(~is_work(own.reason))
        # Of spans that overlap, as those of coroutines do, the last to begin has the moment.
        work = work.exclusive(work.row)
        busy = work.times
        beside = ranges.exclusive(ranges.row)
        if busy.within(Intervals(beside.start_ns, beside.end_ns)).any():
            beside = beside.during(ALWAYS.without(busy))
        gaps = life.between(excerpt.start_ns, excerpt.end_ns).without(busy)
        seen = self._skeleton.landmarks.times(Landmark.SAMPLED, thread)
        if not len(seen.start) and self._events.is_imported:
            seen = ALWAYS
        pieces = Pieces.joined(
            [
                work,
                beside,
                Pieces.filling(gaps.both(seen), Reason.BETWEEN),
                Pieces.filling(gaps.without(seen), Reason.UNSEEN),
                self._samples(thread, busy),
            ]
        )
        if (
            len(times.start) > 1
            or times.start[0] > excerpt.start_ns
            or times.end[0] < excerpt.end_ns
        ):
            pieces = pieces.during(times)

        parts, roster = self._parts.of(thread), self._skeleton.units.roster(thread)
        stages, bounds = self._skeleton.stages, [excerpt.start_ns, excerpt.end_ns]
        edges = [one[slice(*one.searchsorted(bounds))] for one in (roster.edges, stages.edges)]
        pieces = pieces.cut(np.unique(np.concatenate([*parts.times, *edges])))
        part, shares = parts.at(pieces.start_ns), roster.at(pieces.start_ns)
        if thread not in self._skeleton.leads and not self._events.is_main(thread):
            pieces.reason[(pieces.reason == Reason.WAITING) & (part != Part.DATA)] = Reason.IDLE
        weight, sampled = pieces.end_ns - pieces.start_ns, np.flatnonzero(is_sample(pieces.reason))
        weight[sampled] = self._events.samples.weight_ns[pieces.row[sampled]]
        # By the clock and not by the piece, so that it does not matter where a piece was cut.
        share = weight
        if len(shares.row) > len(pieces):
            share = shares.of(pieces.start_ns + weight) - shares.of(pieces.start_ns)
            pieces, part, weight = pieces.take(shares.row), part[shares.row], weight[shares.row]
        columns = {"unit": shares.unit, "part": part, "weight_ns": weight, "ns": share}
        columns |= {"stage": stages.at(pieces.start_ns), "is_first_share": shares.ordinal == 0}
        if self._recording:
            columns["recording_ns"] = self._recording.in_pieces(thread, pieces, weight)
        timed = Timed.of(len(pieces), thread=thread, **vars(pieces), **columns)
        return [timed, _overlapped(thread, ranges, beside, times)]

    def _samples(self, thread: int, busy: Intervals) -> Pieces:
        samples, rows = self._events.samples, self._samples_of[thread]
        rows = rows[busy.index_of(samples.time_ns[rows]) == NONE]
        running = Reason.PYTHON if self._skeleton.sees_operators(thread) else Reason.RUNNING
        reason = np.where(self._structure.is_running[rows], running, Reason.WAITING)
        times = samples.time_ns[rows]
        return Pieces.of(row=rows, reason=reason, start_ns=times, end_ns=times + 1)

    def _charged(self, timed: Timed, elapsed_ns: Column) -> Entries:
        structure, spans, payer = self._structure, self._structure.spans, self._payer
        sampled = np.flatnonzero(is_sample(timed.reason))
        span, sample = timed.row, np.full(len(timed), NONE, np.int32)
        sample[sampled], span[sampled] = span[sampled], NONE
        stack = at(spans.stack[payer], span)
        site = at(structure.charged_stack[payer], span)
        stack[sampled] = site[sampled] = self._events.samples.stack[sample[sampled]]
        if structure.is_compiling.any():
            span = at(np.where(structure.is_compiling, payer, self._rows), span, NONE)
        shared = {
            name: getattr(timed, name)
            for name in ("thread", "unit", "stage", "part", "reason", "ns")
        }
        if self._recording:
            shared |= self._recording_in(timed, elapsed_ns, sampled)
        return Entries.of(
            span=span, sample=sample, stack=stack, site=site, elapsed_ns=elapsed_ns, **shared
        )

    def _recording_in(self, timed: Timed, elapsed_ns: Column, sampled: Column) -> dict[str, Column]:
        """It holds a unit up on the unit's own thread, and on autograd's."""
        skeleton, own_ns = self._skeleton, timed.recording_ns * timed.is_first_share
        holds_up = at(skeleton.units.thread, timed.unit, NONE) == timed.thread
        if skeleton.autograd_threads:
            holds_up |= (
                np.isin(timed.thread, skeleton.autograd_threads)
                & is_work(timed.reason)
                & (timed.unit != NONE)
            )
        held_ns, is_dropped = timed.recording_ns * holds_up, timed.recording_ns[sampled] > 0
        own_ns[sampled], held_ns[sampled] = (
            one[sampled] * is_dropped for one in (timed.ns, elapsed_ns)
        )
        return {"recording_ns": own_ns, "elapsed_recording_ns": held_ns}


def _overlapped(thread: int, ranges: Pieces, won: Pieces, times: Intervals) -> Timed:
    """The own time that each range lost to another. It still has that, though no unit does."""
    if (ranges.end_ns - ranges.start_ns).sum() == (won.end_ns - won.start_ns).sum():
        return Timed.of()
    whole_ns, won_ns = (times.within(Intervals(one.start_ns, one.end_ns)) for one in (ranges, won))
    lost = Sums({"row": np.append(ranges.row, won.row)}, ns=np.append(whole_ns, -won_ns))
    return Timed.of(thread=thread, unit=NONE, reason=Reason.RANGE, row=lost["row"], ns=lost["ns"])
