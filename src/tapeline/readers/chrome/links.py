"""Links between spans: from correlation ids, and from flow events."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Columns, Events, Flags, Int32s, Int64s, SpanFlag, nesting
from tapeline.events.cursor import is_followed
from tapeline.events.kinds import DEVICE_WORK, FLOW_KINDS, FlowKind, Kind
from tapeline.readers.chrome.correlation import Correlator
from tapeline.readers.chrome.forest import Finder
from tapeline.readers.chrome.nester import Nested
from tapeline.readers.chrome.piles import Pile, Sorted
from tapeline.readers.chrome.records import Records, Rows, Template, numbered, numbering
from tapeline.readers.chrome.slices import combined
from tapeline.readers.chrome.stored import StoredFlows, StoredSpans
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import FLOW_KINDS_BY_CATEGORY
from tapeline.schema.health import HealthCode

_LAUNCH, _BACKWARD = FLOW_KINDS.index(FlowKind.LAUNCH), FLOW_KINDS.index(FlowKind.BACKWARD)
_REVERSED = ", reversed"


@dataclass
class _Bound(Columns):
    """Flow events, each with the span that it stands for."""

    sort: Int32s  # among the templates that are used
    time_ns: Int64s
    number: Int64s
    span: Int64s
    is_call: Flags
    is_work: Flags


class Linker:
    """Gathers one file's links between spans into flows."""

    def __init__(self, events: Events, records: Records, tracks: Tracks, by_id: bool) -> None:
        """`by_id` says that correlation ids pair some calls with their work."""
        self._events, self._records = events, records
        labels = events.labels
        self._is_work, self._is_call = labels.are(*DEVICE_WORK), labels.are(Kind.RUNTIME)
        self._is_node = np.array([label.is_autograd_node for label in labels])
        # Launch arrows only repeat the correlation ids, and half of them have no start.
        self._is_used = records.by_template(
            lambda t: t.ph in ("s", "t", "f") and not (by_id and self._kind(t) == _LAUNCH)
        )
        self._sort_of = np.cumsum(self._is_used) - 1
        used = [records.templates[index] for index in np.flatnonzero(self._is_used).tolist()]
        self._stage = np.array(["stf".index(t.ph) for t in used], np.int64)
        self._kinds = np.array([self._kind(t) for t in used], np.int64)
        self._thread = np.array([tracks.thread_of(t) for t in used], np.int64)
        self._binds_next = np.array([t.ph == "f" and t.bp != "e" for t in used], bool)
        self._reversed = np.array([self._is_reversed(t) for t in used], bool)
        self._category = numbered((t.cat for t in used), numbering())
        self._correlator, self._bound = Correlator(records.folder), Pile(_Bound, records.folder)
        self._waiting = _Bound.of()  # for the next span of their thread

    def add(self, rows: Rows, spans: Nested) -> None:
        """A slab's."""
        is_call, is_work = (
            one[spans.label] & spans.is_new for one in (self._is_call, self._is_work)
        )
        self._correlator.add(spans.correlation, spans.start_ns, is_call, is_work, spans.serial)
        rows, finder = rows.take(self._is_used[rows.template]), Finder(spans)
        sort = self._sort_of[rows.template]
        found = _Bound.of(len(rows), sort=sort, time_ns=rows.time_ns, number=rows.number, span=NONE)
        self._bind(
            found, np.arange(len(rows)), spans, finder.enclosing(self._thread[sort], rows.time_ns)
        )
        found = _Bound.drained([self._waiting, found])
        waits = self._binds_next[found.sort]
        some = np.flatnonzero(waits)
        following = finder.next_after(self._thread[found.sort[some]], found.time_ns[some])
        self._bind(found, some, spans, following)
        waits[some[following != NONE]] = False
        self._waiting = found.take(waits)
        self._bound.add(found.take(~waits))

    def _bind(self, found: _Bound, some: Column, spans: Nested, span: Column) -> None:
        some, span = some[span != NONE], span[span != NONE]
        sort = found.sort[some]
        ends_backward = (self._kinds == _BACKWARD) & ((self._stage > 0) != self._reversed)
        if (at_node := ends_backward[sort]).any():
            # With a coarse clock, a node's child may start at the same time and be found instead.
            node = nesting.nearest(self._is_node[spans.label], spans.parent)[span]
            at_node &= (node != NONE) & (spans.start_ns[node] == spans.start_ns[span])
            span = np.where(at_node, node, span)
        found.span[some] = spans.serial[span]
        found.is_call[some] = self._is_call[spans.label[span]]
        found.is_work[some] = self._is_work[spans.label[span]]

    def finish(
        self, spans: Sorted[StoredSpans]
    ) -> Iterator[tuple[StoredSpans, StoredFlows, StoredFlows]]:
        """Each slab's spans as they are to stay, and the flows that lead to them: those that a
        cursor follows, and the others.
        """
        found = Pile(StoredFlows, self._records.folder)
        for calls, work in self._correlator.pairs():
            found.add(StoredFlows.of(len(work), source=calls, target=work, kind=_LAUNCH))
        self._bound.add(self._waiting)
        for part in self._bound.grouped(lambda one: one.number):
            found.add(self._stated(part))
        by_slab = found.sorted(lambda one: spans.holding(one.target), len(spans.edges) - 1)
        process_of = np.array([thread.process for thread in self._events.threads], np.int32)
        for slab, flows in enumerate(by_slab):
            flows = flows.take(np.lexsort((flows.source, flows.target)))
            targets, rows = spans[slab], flows.target - spans.edges[slab]
            sources = self._from_operators(flows, spans.pile)
            is_own = process_of[sources.thread] == process_of[targets.thread[rows]]
            is_launch = flows.kind == _LAUNCH
            launch_ns = flows.queued_ns.clip(sources.start_ns, sources.end_ns(slice(None)))
            targets.due_ns[rows[is_launch & is_own]] = launch_ns[is_launch & is_own]
            if not self._records.is_own:
                is_orphan = self._is_work[targets.label]
                is_orphan[rows[is_launch]] = False
                self._records.losses.add(HealthCode.NO_LAUNCH, is_orphan.sum())
            # An arrow is surer than a sequence number, which each thread counts for itself.
            targets.flags[rows[flows.kind == _BACKWARD]] &= ~np.uint8(SpanFlag.HAS_LINK)
            is_own &= is_followed(flows.kind)
            yield targets, flows.take(is_own), flows.take(~is_own)
        by_slab.pile.clear()

    def _from_operators(self, flows: StoredFlows, spans: Pile[StoredSpans]) -> StoredSpans:
        """Moves the start of a launch from its call to the operator. Returns each one's source."""
        sources = spans.take(flows.source)
        # tapeline's own arrow starts at a call if there was one, and else at the launcher itself.
        at_call = (flows.kind == _LAUNCH) & (
            self._is_call[sources.label] | (not self._records.is_own)
        )
        if not at_call.any():
            return sources
        flows.queued_ns[at_call] = sources.start_ns[at_call]
        flows.source = np.where(
            at_call & (sources.operator != NONE), sources.operator, flows.source
        )
        return spans.take(flows.source)

    def _kind(self, template: Template) -> int:
        if not self._records.is_own:
            return FLOW_KINDS.index(FLOW_KINDS_BY_CATEGORY.get(template.cat, FlowKind.OTHER))
        kind = (
            (template.name or "").removesuffix(_REVERSED)
            if self._is_reversed(template)
            else template.cat
        )
        return FLOW_KINDS.index(FlowKind(kind) if kind in FLOW_KINDS else FlowKind.OTHER)

    def _is_reversed(self, template: Template) -> bool:
        """tapeline's export turns round a flow that would end before it starts."""
        return self._records.is_own and (template.name or "").endswith(_REVERSED)

    def _stated(self, found: _Bound) -> StoredFlows:
        """From all events of some flows."""
        if not len(found):
            return StoredFlows.of()
        stage, kind, span = self._stage[found.sort], self._kinds[found.sort], found.span
        key = combined(self._category[found.sort], found.number)
        first, second = _arrows(key, stage, found.time_ns)
        is_bound = (span[first] != NONE) & (span[second] != NONE)
        first, second = first[is_bound], second[is_bound]
        # torch puts an arrow's end on every runtime call, also those that launch nothing.
        is_lost = ~((kind == _LAUNCH) & (stage == 2) & found.is_call)
        is_lost[first] = is_lost[second] = False
        self._records.losses.add(HealthCode.UNMATCHED_FLOW, is_lost.sum())
        first, second = np.where(
            self._reversed[found.sort[first]], (second, first), (first, second)
        )
        kind = kind[first]
        # Such names as `async` are not torch's alone.
        kind[(kind == _LAUNCH) & ~found.is_work[second]] = FLOW_KINDS.index(FlowKind.OTHER)
        return StoredFlows.of(len(kind), source=span[first], target=span[second], kind=kind)


def _arrows(key: Column, stage: Column, time_ns: Column) -> tuple[Column, Column]:
    """Each flow event, and the next of its flow."""
    _, flow = np.unique(key, return_inverse=True)
    # Two clocks can put an end before its start. Only an id that is used again needs the times.
    leads = (stage == 0) & (np.bincount(flow, stage == 0)[flow] == 1)
    order = np.lexsort((stage, time_ns, ~leads, flow))
    first, second = order[:-1], order[1:]
    is_arrow = (flow[first] == flow[second]) & (stage[first] < 2) & (stage[second] > 0)
    return first[is_arrow], second[is_arrow]
