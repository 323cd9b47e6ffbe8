"""A run's events in memory all at once, for what shows each of them: tables, exports, timelines."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from tapeline.events import Column, nesting
from tapeline.events.kinds import FLOW_KINDS, FlowKind
from tapeline.model.batches import batch_links, handovers_in
from tapeline.model.blocks import Blocks, blocks_of
from tapeline.model.placement import Placement
from tapeline.model.run import Run
from tapeline.model.structure import Structure
from tapeline.model.units import Units


class Whole:
    """Each column has a value for every span of every process."""

    def __init__(self, run: Run) -> None:
        self.run, self.events, self.glossary = run, run.events, run.glossary
        self.structure = Structure(run.events, run.glossary)

    @cached_property
    def _placements(self) -> list[tuple[Placement, Units]]:
        return [
            (
                Placement(self.structure, skeleton := self.run.skeleton(process), rows),
                skeleton.units,
            )
            for process, rows in self.structure.rows_of_process.items()
        ]

    def _joined(self, column: Callable[[Placement, Units], Column], dtype: str) -> Column:
        parts = [column(*one).astype(dtype, copy=False) for one in self._placements]
        return np.concatenate([np.zeros(0, dtype), *parts])

    @cached_property
    def phase(self) -> Column:
        return self._joined(lambda placement, _: placement.phase, "u1")

    @cached_property
    def unit(self) -> Column:
        """Among those of the span's process."""
        return self._joined(lambda placement, _: placement.unit, "i4")

    @cached_property
    def step_number(self) -> Column:
        return self._joined(lambda placement, units: units.step_number(placement.unit), "i4")

    @cached_property
    def links(self) -> dict[FlowKind, tuple[Column, Column]]:
        """Sources and targets, stated or derived."""
        made, awaited = batch_links(self.events, handovers_in(self.structure))
        order = np.argsort(awaited.span, kind="stable")
        return {kind: self.events.flows.of_kind(kind) for kind in FLOW_KINDS} | {
            FlowKind.BACKWARD: self.structure.backward_links,
            FlowKind.BATCH: (made.span[order], awaited.span[order]),
        }

    @cached_property
    def blocks(self) -> dict[int, Blocks]:
        """By process, and in that order row for row with the allocations."""
        allocations, outcomes = self.events.allocations, self.events.outcomes
        return {
            process: blocks_of(
                self.structure,
                self.phase,
                self.run.skeleton(process),
                allocations.take(rows),
                outcomes.take(rows),
            )
            for process, rows in nesting.runs(allocations.process)
        }
