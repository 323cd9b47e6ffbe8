"""The flows between spans, stated or derived, found as the windows go by."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tapeline.events import NONE, Column, Columns, Flags, Flows, Int32s, Int64s, SpanFlag, nesting
from tapeline.events.kinds import FLOW_KINDS, FlowKind
from tapeline.model.batches import Handovers, batch_links, handovers_in
from tapeline.model.makers import Makers
from tapeline.model.selected import Selected, Shown

_LAUNCH, _BACKWARD, _BATCH = map(
    FLOW_KINDS.index, (FlowKind.LAUNCH, FlowKind.BACKWARD, FlowKind.BATCH)
)


@dataclass
class Ends(Columns):
    """What a flow needs of a span, which may be long gone."""

    id: Int64s
    thread: Int32s
    start_ns: Int64s
    overlaps: Flags
    is_chosen: Flags


class Links(NamedTuple):
    """Those of which both ends are chosen."""

    kind: Column  # indexes FLOW_KINDS
    source: Ends
    target: Ends

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(0, np.uint8), Ends.of(), Ends.of())

    @classmethod
    def between(cls, kind: Column | int, source: Ends, target: Ends) -> Self:
        found = cls(np.broadcast_to(kind, len(source)).astype(np.uint8), source, target)
        return found.take(source.is_chosen & target.is_chosen)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """Each kind's together."""
        kinds, sources, targets = zip(cls.none(), *parts, strict=True)
        found = cls(np.concatenate(kinds), Ends.joined(sources), Ends.joined(targets))
        return found.take(np.argsort(found.kind, kind="stable"))

    def take(self, rows: Column | slice) -> Self:
        return type(self)(self.kind[rows], self.source.take(rows), self.target.take(rows))


@dataclass
class _Makers(Makers, Ends):
    """Forward operators whose nodes may still come."""


class Linker:
    """For one pass. With `from_calls`, a launch starts at its runtime call, where there is one."""

    def __init__(self, selected: Selected, from_calls: bool = False) -> None:
        self._selected, self._from_calls = selected, from_calls
        self._process, self._makers = NONE, _Makers.of()
        # Flows that may lead to another process are joined at the end, from the ends that were met.
        self._others, self._other_ends = Flows.of(), [Ends.of()]
        self._handovers: dict[tuple[int, ...], int] = {}
        self._handover_ends = [Ends.of()]

    def links_in(self, shown: Shown, is_chosen: Column) -> Links:
        """Those that lead to a span that is new in it, from a span of the same process."""
        spans = shown.spans
        ends = Ends(shown.id, spans.thread, spans.start_ns, spans.has(SpanFlag.OVERLAPS), is_chosen)
        self._note_far_ends(shown, ends)
        flows, launches = shown.structure.events.flows, shown.structure.launches
        flows = flows.take(shown.is_new[flows.target])
        if self._from_calls and launches.any:
            call = np.full(len(spans), NONE, np.int32)
            call[launches.work] = launches.call
            has_call = nesting.at(is_chosen, call[flows.target]) & (flows.kind == _LAUNCH)
            flows.source = np.where(has_call, call[flows.target], flows.source)
        stated = Links.between(flows.kind, ends.take(flows.source), ends.take(flows.target))
        return Links.joined([stated, self._backward(shown, ends)])

    def _backward(self, shown: Shown, ends: Ends) -> Links:
        structure, spans = shown.structure, shown.spans
        if shown.process != self._process:
            self._process, self._makers = shown.process, _Makers.of()
        rows = np.flatnonzero(structure._is_maker & shown.is_new)
        new = Makers.among(spans.link[rows], spans.start_ns[rows], rows)
        self._makers = self._makers.followed_by(_Makers(**vars(new) | vars(ends.take(new.value))))
        nodes = np.flatnonzero(structure.is_numbered_node & shown.is_new)
        maker = self._makers.of_nodes(spans.link[nodes], spans.start_ns[nodes])
        made = self._makers.take(maker[maker != NONE])
        sources = Ends(**{name: getattr(made, name) for name in vars(ends)})
        return Links.between(_BACKWARD, sources, ends.take(nodes[maker != NONE]))

    def _note_far_ends(self, shown: Shown, ends: Ends) -> None:
        self._others = others = shown.window.numbered().other_flows
        if len(others):
            is_end = np.isin(ends.id, np.append(others.source, others.target))
            self._other_ends.append(ends.take(is_end & shown.is_new))
        found = handovers_in(shown.structure, shown.is_new)
        found = found.take(ends.is_chosen[found.span])
        first = sum(map(len, self._handover_ends))
        self._handovers.update((key, row) for row, key in enumerate(_keys(found), first))
        self._handover_ends.append(ends.take(found.span))

    def remaining(self) -> Links:
        """Once every window has gone by."""
        return Links.joined([self._stated_others(), self._batches()])

    def _stated_others(self) -> Links:
        ends, flows = Ends.joined(self._other_ends), self._others
        ends = ends.take(np.argsort(ends.id))
        source, target = (nesting.find_rows(ends.id, ids) for ids in (flows.source, flows.target))
        is_met = (source != NONE) & (target != NONE) & (flows.kind != _BATCH)
        kind, source, target = (one[is_met] for one in (flows.kind, source, target))
        return Links.between(kind, ends.take(source), ends.take(target))

    def _batches(self) -> Links:
        if not self._handovers:
            return Links.none()
        # From the skeletons, or a fetch that is not chosen would give way to an earlier epoch's.
        run, ends = self._selected.run, Ends.joined(self._handover_ends)
        every = Handovers.joined([one.landmarks.handovers for one in run.skeletons])
        made, awaited = (
            np.array([self._handovers.get(key, NONE) for key in _keys(side)], np.int64)
            for side in batch_links(run.events, every)
        )
        rows = np.flatnonzero((made != NONE) & (awaited != NONE))
        rows = rows[np.argsort(ends.id[awaited[rows]], kind="stable")]
        return Links.between(_BATCH, ends.take(made[rows]), ends.take(awaited[rows]))


def _keys(handovers: Handovers) -> list[tuple[int, ...]]:
    columns = handovers.thread, handovers.label, handovers.at_ns
    return list(zip(*(column.tolist() for column in columns), strict=True))
