"""Which unit of work and which phase each span belongs to."""

from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.kinds import DEVICE_WORK, FlowKind, Kind
from tapeline.events.nesting import EVER, at
from tapeline.model.closures import in_closure
from tapeline.model.landmarks import Crowd
from tapeline.model.purposes import Purpose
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
        times = self._as_launched(self._spans.start_ns)
        if self._structure.launches.any:
            times = np.where(self.is_backlog, -EVER, times)
        return self._as_launched(self._spans.thread), times

    @cached_property
    def is_backlog(self) -> Column:
        """Device work from before the first whose launch was recorded. It is of no unit."""
        launched = self._skeleton.landmarks.extents(Crowd.LAUNCHED)
        if not len(launched):
            return np.zeros(len(self._spans), bool)
        first_ns = np.full(len(self._structure.events.threads), EVER)
        np.minimum.at(first_ns, launched.thread, launched.first_ns)
        first_ns[first_ns == EVER] = launched.first_ns.min()
        is_work = self._structure.events.labels.are(*DEVICE_WORK)[self._spans.label]
        return np.logical_and(is_work, self._spans.start_ns < first_ns[self._spans.thread])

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
        clips = structure.by_site("clips_gradients", self._spans.stack)
        phase[in_closure(structure, skeleton, rows) & (phase == Phase.OPTIMIZER) & ~clips] = (
            Phase.NONE
        )
        is_open = structure.is_operator[rows] & (phase == Phase.NONE)
        if len(updates := skeleton.updates):
            is_update = updates.intervals.index_of(self._spans.start_ns) != NONE
            phase[is_open & is_update & (self._spans.thread == updates.thread[0])] = Phase.OPTIMIZER
            is_open &= phase == Phase.NONE
        if is_open.any():
            fetches = structure.glossary.purposes.are(Purpose.FETCHES_DATA)[self._spans.stack]
            phase[is_open & fetches] = Phase.DATA
            is_open &= ~fetches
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
