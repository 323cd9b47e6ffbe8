"""What an optimizer's step does for its closure, which is none of the optimizer's work."""

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.nesting import EVER, NO_INTERVALS, Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.landmarks import Crowd
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase, Structure


def in_closure(structure: Structure, skeleton: Skeleton, rows: slice) -> Column:
    """For these spans of one process: whether each is an operator that a closure ran."""
    spans, in_step = structure.spans.take(rows), structure.is_in_optimizer[rows]
    if not in_step.any() or not len(
        (holders := Intervals.all_of(skeleton.steps_with_closures.values())).start
    ):
        return np.zeros(len(spans), bool)
    lines = np.setdiff1d(skeleton.landmarks.extents(Crowd.IN_CLOSURE).key, [0])
    found = np.isin(structure.glossary.purposes.optimizer_line, lines)[spans.stack]
    found |= structure.evident_phase[rows] != Phase.OPTIMIZER
    # With no stack to go by, a closure that is called once has all up to its backward pass's end.
    passes = skeleton.backward_passes
    first, end = (passes.start.searchsorted(times) for times in holders)
    until = at(passes.end, np.where(end - first == 1, first, NONE), -EVER)
    found |= (spans.stack == 0) & (
        spans.start_ns < at(until, holders.index_of(spans.start_ns), -EVER)
    )
    return np.logical_and(found, in_step)


def closure_times(structure: Structure, skeleton: Skeleton, thread: int) -> Intervals:
    """From a step's start, and from each of a closure's operators, to the optimizer's next own."""
    holders = skeleton.steps_with_closures.get(thread, NO_INTERVALS)
    if not len(holders.start):
        return NO_INTERVALS
    spans, every = structure.spans, slice(0, len(structure.spans))
    rows = np.flatnonzero(structure.is_outermost & structure.is_operator & (spans.thread == thread))
    is_own = (structure.is_in_optimizer & ~in_closure(structure, skeleton, every))[rows]
    start = spans.start_ns[rows]
    until = np.minimum(np.append(start[1:], EVER), at(holders.end, holders.index_of(start), -EVER))
    own = Intervals(start, until).take(is_own & (until > start))
    clears = np.flatnonzero(structure.with_trait(Trait.ZERO_GRAD) & (spans.thread == thread))
    return holders.without(own).without(
        Intervals.merged(spans.start_ns[clears], spans.end_ns(clears))
    )
