"""What each allocation was for, from when it was made and when it was freed."""

import numpy as np

from tapeline.events import NONE, Column, SpanFlag, nesting
from tapeline.events.nesting import Intervals, at
from tapeline.model.steps import Steps
from tapeline.model.structure import Phase, Structure
from tapeline.schema.layout import Role

_NEVER = np.iinfo(np.int64).max
_BLOCK = 1 << 19


def roles_of(structure: Structure, steps: Steps) -> Column:
    events = structure.events
    roles = events.outcomes.role.copy()
    for process, rows in nesting.runs(events.allocations.process):
        rules = _Rules(structure, steps, process)
        for first in range(rows.start, rows.stop, _BLOCK):
            block = slice(first, min(first + _BLOCK, rows.stop))
            roles[block] = np.where(roles[block], roles[block], rules.infer(block))
    return roles


class _Rules:
    def __init__(self, structure: Structure, steps: Steps, process: int) -> None:
        self._structure, self._steps = structure, steps
        self._loop = steps.loops.get(process)
        self._backward = steps.passes(process, Phase.BACKWARD)
        self._optimizer = steps.ranges(process, Phase.OPTIMIZER)
        self._has_link = structure.spans.has(SpanFlag.HAS_LINK)
        rows = structure.rows_of_process.get(process, slice(0, 0))
        self._last_start = structure.spans.start_ns[rows].max(initial=0)

    def infer(self, rows: slice) -> Column:
        events = self._structure.events
        made, span = events.allocations.alloc_ns[rows], events.allocations.span[rows]
        freed = np.where(
            events.outcomes.free_ns[rows] == NONE, _NEVER, events.outcomes.free_ns[rows]
        )
        phase = at(self._steps.phase, span)
        stacks = events.allocations.stack[rows]
        in_model = self._structure.by_site(lambda site: site.module != 0, stacks)

        def outlives(intervals: Intervals) -> Column:
            return np.greater_equal(freed, at(intervals.end, intervals.index_of(made)))

        # Without steps, the whole run up to its last operator counts as one.
        step_end = np.full(len(made), self._last_start)
        if self._loop:
            step_end = at(self._loop.steps.end, self._loop.steps.index_of(made))
        next_backward = np.append(self._backward.start, _NEVER)[
            np.searchsorted(self._backward.start, made)
        ]
        is_needed = (freed > next_backward) & (
            (next_backward <= step_end) | (self._backward.index_of(freed) != NONE)
        )
        if self._loop:  # what lasts for further steps is no activation, such as DDP's buckets
            ends = np.append(self._loop.steps.end, [_NEVER, _NEVER])
            is_needed &= freed <= ends[np.searchsorted(ends, made) + 1]
        # A program that died in its forward pass never got to the backward pass.
        is_stranded = (freed == _NEVER) & (next_backward == _NEVER) & in_model
        is_stranded &= at(self._has_link, span) | at(
            self._has_link, at(events.spans.parent, span, NONE)
        )
        if not len(self._backward.start):
            is_stranded |= in_model & (freed > step_end)  # in inference: caches and outputs
        rules = {
            Role.OTHER: (made == NONE) | (phase == Phase.DATA),
            Role.PARAMETER: self._structure.by_site(
                lambda site: site.moves_parameters or site.makes_parameter, stacks
            ),
            Role.GRADIENT: (phase == Phase.BACKWARD) & outlives(self._backward),
            Role.OPTIMIZER: (phase == Phase.OPTIMIZER) & outlives(self._optimizer),
            Role.ACTIVATION: (phase == Phase.FORWARD) & (is_needed | is_stranded),
            Role.TEMPORARY: (freed <= step_end) | (phase >= Phase.BACKWARD),
        }
        return np.select(list(rules.values()), [int(role) for role in rules], int(Role.OTHER))
