"""Which part of a step each moment of a thread is."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Part
from tapeline.model.closures import closure_times
from tapeline.model.excerpts import Excerpt
from tapeline.model.landmarks import Landmark
from tapeline.model.purposes import Purpose
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase

# Where two claim a moment, the earlier has it, after an optimizer that a backward hook steps. A
# loop's thread waits for its helpers, so some of
# their claims count for it too.
_OWN, _HELPERS = False, True
_CLAIMS = (
    (Part.COMPILE, _OWN),
    (Part.COMPILE, _HELPERS),
    (Part.BACKWARD, _OWN),
    (Part.BACKWARD, _HELPERS),
    (Part.DATA, _OWN),
    (Part.FORWARD, _OWN),
    (Part.OPTIMIZER, _OWN),
    (Part.COMM, _OWN),
    (Part.COMM, _HELPERS),
    (Part.FORWARD, _HELPERS),
)
_OWN_OPERATORS = -1  # of the optimizer, which a closure's time does not cover
_PASSES = {Part.FORWARD: Landmark.FORWARD_PASS, Part.BACKWARD: Landmark.BACKWARD_PASS}


class PartTimes(NamedTuple):
    times: Intervals
    part: Column

    def at(self, times: Column) -> Column:
        return at(self.part, self.times.index_of(times), Part.OTHER)


class Parts:
    """Within one excerpt."""

    def __init__(self, excerpt: Excerpt, skeleton: Skeleton, phase: Column) -> None:
        self._skeleton, self._spans = skeleton, excerpt.structure.spans
        self._loop_threads = {loop.thread for loop in skeleton.loops}
        self._bounds = excerpt.start_ns, excerpt.end_ns
        structure, opened = excerpt.structure, excerpt.structure.opened_phase
        communicates = structure.with_trait(Trait.COMMUNICATION) & structure.is_on_host
        communicates &= ~structure.with_trait(Trait.PEER_TRANSFER)  # open long before it blocks
        computes = structure.is_outermost & structure.is_operator & ~communicates
        self._structure, is_worker = structure, np.bool_(skeleton.process.is_worker)
        chosen: dict[int, Column] = {
            Part.COMPILE: structure.of_kind(Kind.COMPILE),
            Part.DATA: (opened == Phase.DATA) | (computes & (phase == Phase.DATA) & ~is_worker),
            # Those that are in a pass are left to it.
            Part.FORWARD: computes & (phase == Phase.FORWARD) & ~structure.is_in_model,
            Part.BACKWARD: computes
            & (phase == Phase.BACKWARD)
            & (structure.evident_phase != phase),
            # Gradient clipping has no range.
            _OWN_OPERATORS: computes & (phase == Phase.OPTIMIZER),
            Part.OPTIMIZER: opened == Phase.OPTIMIZER,
            Part.COMM: communicates,
        }
        self._rows: dict[tuple[int, int], Column] = {}
        for part, is_chosen in chosen.items():
            rows = np.flatnonzero(is_chosen)
            for thread, mine in nesting.rows_by(self._spans.thread[rows]).items():
                self._rows[part, thread] = rows[mine]

    def of(self, thread: int) -> PartTimes:
        hooked = self._skeleton.landmarks.marks(Landmark.OPTIMIZER_IN_BACKWARD)
        is_awaited = np.isin(hooked.thread, self._skeleton.autograd_threads) & (
            thread in self._loop_threads
        )
        taken = hooked.take((hooked.thread == thread) | is_awaited).intervals.between(*self._bounds)
        blocked = self._skeleton.log.blocked(thread).between(*self._bounds)
        found = [(blocked, Part.COMM), (taken.without(blocked), Part.OPTIMIZER)]
        taken = taken.union(blocked)
        for part, whose in _CLAIMS:
            if whose == _OWN:
                claim = self._own(part, thread)
            else:
                claim = self._of_helpers[part] if thread in self._loop_threads else NO_INTERVALS
            if whose == _HELPERS and part == Part.FORWARD and len(claim.start):
                claim = claim.both(self._skeleton.awaiting(thread).between(*self._bounds))
            if whose == _HELPERS and part == Part.BACKWARD and len(claim.start):
                claim = claim.both(self._may_await_backward(thread))
            if len(claim.start):
                found.append((claim.without(taken), part))
                taken = taken.union(claim)
        start, end = map(np.concatenate, zip(*(times for times, _ in found), strict=True))
        parts = np.repeat([part for _, part in found], [len(times.start) for times, _ in found])
        order = np.argsort(start, kind="stable")
        return PartTimes(Intervals(start[order], end[order]), parts[order].astype(np.uint8))

    def _may_await_backward(self, thread: int) -> Intervals:
        """A thread of the program's own may run backward passes that nobody waits for."""
        skeleton = self._skeleton
        of_engine = (self._passes(Part.BACKWARD, one) for one in skeleton.autograd_threads)
        return Intervals.all_of([skeleton.awaiting(thread).between(*self._bounds), *of_engine])

    def _own(self, part: Part, thread: int) -> Intervals:
        claim = self._passes(part, thread).union(self._spans_of(part, thread))
        if part == Part.DATA and thread in self._loop_threads:
            # A loader also starts and ends its workers, and a library's may do more in Python.
            visits = self._skeleton.visits(thread)[Purpose.FETCHES_DATA].surely.between(
                *self._bounds
            )
            passes = (self._passes(one, thread) for one in _PASSES)
            return claim.union(visits.without(Intervals.all_of(passes)))
        if part == Part.OPTIMIZER:
            closure = closure_times(self._structure, self._skeleton, thread)
            updates = self._skeleton.updates
            claim = claim.union(
                updates.take(updates.thread == thread).intervals.between(*self._bounds)
            )
            return claim.without(closure).union(self._spans_of(_OWN_OPERATORS, thread))
        return claim

    def _passes(self, part: Part, thread: int) -> Intervals:
        if part not in _PASSES:
            return NO_INTERVALS
        return self._skeleton.landmarks.times(_PASSES[part], thread).between(*self._bounds)

    def _spans_of(self, part: int, thread: int) -> Intervals:
        if (rows := self._rows.get((part, thread))) is None:
            return NO_INTERVALS
        return Intervals.merged(self._spans.start_ns[rows], self._spans.end_ns(rows))

    @cached_property
    def _of_helpers(self) -> dict[Part, Intervals]:
        threads = [one for one in self._skeleton.lives if one not in self._skeleton.leads]
        return {
            part: Intervals.all_of(
                (self._passes if part in _PASSES else self._spans_of)(part, thread)
                for thread in threads
            )
            for part, whose in _CLAIMS
            if whose == _HELPERS
        }
