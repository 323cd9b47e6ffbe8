"""Which unit of work and which phase each span belongs to."""

from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.kinds import FlowKind, Kind
from tapeline.events.nesting import at
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase, Structure
from tapeline.model.units import Shares


class Placement:
    """Of one process's spans, which are `rows` of the structure. Its columns count from those."""

    def __init__(self, structure: Structure, skeleton: Skeleton, rows: slice) -> None:
        self._structure, self._skeleton, self._rows = structure, skeleton, rows
        self._spans = structure.spans.take(rows)

    def _as_launched(self, values: Column) -> Column:
        """Device work belongs where it was queued, and not where it happened to run."""
        launcher, launched = self._launches
        if len(launched):
            values = values.copy()
            values[launched] = values[launcher]
        return values

    @cached_property
    def _launches(self) -> Column:
        ends = np.stack(self._structure.events.flows.of_kind(FlowKind.LAUNCH)) - self._rows.start
        return ends[:, ((ends >= 0) & (ends < len(self._spans))).all(0)]

    def shares(self, rows: Column) -> Shares:
        """The units that these spans serve, by their start. Its rows index `rows`."""
        threads, times = self._anchors
        return self._skeleton.units.at(threads[rows], times[rows])

    @cached_property
    def _anchors(self) -> tuple[Column, Column]:
        return self._as_launched(self._spans.thread), self._as_launched(self._spans.start_ns)

    @cached_property
    def unit(self) -> Column:
        """The first of them, which is a step if any is."""
        shares = self._skeleton.units.at(*self._anchors)
        return shares.unit[shares.ordinal == 0]

    @cached_property
    def phase(self) -> Column:
        """Any other operator is forward, unless it is set-up: outside the steps of a loop."""
        structure, rows, skeleton = self._structure, self._rows, self._skeleton
        phase = structure.evident_phase[rows].copy()
        is_open = structure.is_operator[rows] & (phase == Phase.NONE)
        if skeleton.loops:
            is_open &= self.unit != NONE
        phase[is_open] = Phase.DATA if skeleton.process.is_worker else Phase.FORWARD
        if skeleton.autograd_threads:
            phase[is_open & np.isin(self._spans.thread, skeleton.autograd_threads)] = Phase.BACKWARD
        is_call = structure.events.labels.are(Kind.RUNTIME)[self._spans.label]
        parent = self._spans.parent - rows.start
        inherits = (phase == Phase.NONE) & is_call & (parent >= 0) & (parent < len(phase))
        phase[inherits] = at(phase, parent[inherits])
        return self._as_launched(phase)
