"""Allocations, with where each is charged and what it was for."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import (
    NONE,
    AllocationOutcomes,
    Allocations,
    Column,
    Columns,
    Int32s,
    Int64s,
    SpanFlag,
    Uint8s,
)
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.model.landmarks import Crowd
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase, Structure
from tapeline.schema.layout import Role


@dataclass
class Blocks(Columns):
    """One process's allocations: each device's together, in order of time."""

    device: Uint8s
    made_ns: Int64s  # NONE for what was there before the recording
    freed_ns: Int64s
    bytes: Int64s
    stack: Int32s
    site: Int32s
    owner: Int32s  # a label, as `owner_labels` gives it
    phase: Uint8s
    role: Uint8s
    module: Int32s  # that holds it, or else that made it


def allocation_sites(structure: Structure, phase: Column, allocations: Allocations) -> Column:
    """Inside an operator, the operator's site, so that the backward pass is charged as it is."""
    span, stack = allocations.span, allocations.stack
    in_backward = at(structure.is_operator, span) & (at(phase, span) == Phase.BACKWARD)
    if not in_backward.any():
        return stack
    return np.where(in_backward, at(structure.charged_stack, span), stack)


def owner_labels(structure: Structure, allocations: Allocations) -> Column:
    """Of the innermost span around each allocation that does more than allocate, or NONE."""
    owner = at(structure.allocation_owner, allocations.span, NONE)
    return at(structure.spans.label, owner, NONE)


def blocks_of(
    structure: Structure,
    phase: Column,
    skeleton: Skeleton,
    allocations: Allocations,
    outcomes: AllocationOutcomes,
) -> Blocks:
    """`phase` has a value for each of the structure's spans."""
    site = allocation_sites(structure, phase, allocations)
    blocks = Blocks.of(
        len(allocations),
        device=allocations.device,
        made_ns=allocations.alloc_ns,
        freed_ns=outcomes.free_ns,
        bytes=allocations.bytes,
        stack=allocations.stack,
        site=site,
        owner=owner_labels(structure, allocations),
        phase=at(phase, allocations.span),
        module=np.where(outcomes.module, outcomes.module, structure.by_site("module", site)),
    )
    has_link, span = structure.spans.has(SpanFlag.HAS_LINK), allocations.span
    records_gradients = at(has_link, span) | at(has_link, at(structure.spans.parent, span, NONE))
    for first in range(0, len(blocks), _AT_ONCE):
        rows = slice(first, first + _AT_ONCE)
        inferred = _roles(blocks.take(rows), records_gradients[rows], skeleton)
        blocks.role[rows] = np.where(outcomes.role[rows], outcomes.role[rows], inferred)
    return blocks


_AT_ONCE = 1 << 19


def _roles(blocks: Blocks, records_gradients: Column, skeleton: Skeleton) -> Column:
    """From when each was made and when it was freed."""
    loop, backward, of_sites = (
        skeleton.main_loop,
        skeleton.backward_passes,
        skeleton.glossary.of_sites,
    )
    made, phase = blocks.made_ns, blocks.phase
    freed = np.where(blocks.freed_ns == NONE, EVER, blocks.freed_ns)
    in_model = of_sites("module")[blocks.stack] != 0

    def outlives(intervals: Intervals) -> Column:
        return np.greater_equal(freed, at(intervals.end, intervals.index_of(made)))

    # Without steps, the whole run up to its last operator counts as one.
    step_end = np.full(
        len(made), skeleton.landmarks.extents(Crowd.ANY).last_start_ns.max(initial=0)
    )
    if loop:
        step_end = at(loop.steps.end, loop.steps.index_of(made))
    next_backward = np.append(backward.start, EVER)[np.searchsorted(backward.start, made)]
    is_needed = (freed > next_backward) & (
        (next_backward <= step_end) | (backward.index_of(freed) != NONE)
    )
    if loop:  # what lasts for further steps is no activation, such as DDP's buckets
        ends = np.append(loop.steps.end, [EVER, EVER])
        is_needed &= freed <= ends[np.searchsorted(ends, made) + 1]
    # A program that died in its forward pass never got to the backward pass.
    is_stranded = (freed == EVER) & (next_backward == EVER) & in_model & records_gradients
    if not len(backward.start):
        is_stranded |= in_model & (freed > step_end)  # in inference: caches and outputs
    rules = {
        Role.OTHER: (made == NONE) | (phase == Phase.DATA),
        Role.PARAMETER: (of_sites("moves_parameters") | of_sites("makes_parameter"))[blocks.stack],
        Role.GRADIENT: (phase == Phase.BACKWARD) & outlives(backward),
        Role.OPTIMIZER: (phase == Phase.OPTIMIZER) & outlives(skeleton.optimizer_ranges),
        Role.ACTIVATION: (phase == Phase.FORWARD) & (is_needed | is_stranded),
        Role.TEMPORARY: (freed <= step_end) | (phase >= Phase.BACKWARD),
    }
    return np.select(list(rules.values()), [int(role) for role in rules], int(Role.OTHER))
