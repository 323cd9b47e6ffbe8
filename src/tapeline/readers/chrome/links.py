"""Links between spans: from correlation ids, and from flow events."""

import numpy as np

from tapeline.events import NONE, Column, Events, Flows, SpanFlag, Spans, nesting
from tapeline.events.kinds import DEVICE_WORK, FLOW_KINDS, FlowKind, Kind
from tapeline.events.nesting import at
from tapeline.readers.chrome.forest import Finder
from tapeline.readers.chrome.records import Records, Template, numbered, numbering
from tapeline.readers.chrome.slices import combined
from tapeline.readers.chrome.tracks import Tracks
from tapeline.readers.chrome.vocabulary import FLOW_KINDS_BY_CATEGORY
from tapeline.schema.health import HealthCode

_LAUNCH, _BACKWARD = FLOW_KINDS.index(FlowKind.LAUNCH), FLOW_KINDS.index(FlowKind.BACKWARD)
_REVERSED = ", reversed"


def correlated(number: Column, is_call: Column, is_work: Column) -> tuple[Column, Column]:
    """Rows of runtime calls, and of the device work that has the same correlation id."""
    calls, work = np.flatnonzero(is_call & (number > 0)), np.flatnonzero(is_work & (number > 0))
    if not len(calls):
        return calls, calls
    calls = calls[np.argsort(number[calls], kind="stable")]
    call = calls.take(np.searchsorted(number[calls], number[work]), mode="clip")
    is_found = number[call] == number[work]
    return call[is_found], work[is_found]


class Linker:
    """Gathers one file's links between spans into flows."""

    def __init__(self, events: Events, records: Records, tracks: Tracks, spans: Spans) -> None:
        self._records, self._tracks, self._spans = records, tracks, spans
        labels = events.labels
        self._is_work = labels.are(*DEVICE_WORK)[spans.label]
        self._is_op = labels.are(Kind.OPERATOR)[spans.label]
        self._is_call = labels.are(Kind.RUNTIME)[spans.label]
        self._is_node = np.array([label.is_autograd_node for label in labels])[spans.label]

    def flows(self, calls: Column, work: Column) -> Flows:
        """`calls` and `work` are the rows that correlation ids have paired already."""
        spans, records = self._spans, self._records
        # Launch arrows only repeat the correlation ids, and half of them have no start.
        stated = self._stated(with_launches=not len(work))
        flows = Flows.drained(
            [Flows.of(len(work), source=calls, target=work, kind=_LAUNCH), stated]
        )
        is_launch = flows.kind == _LAUNCH
        # tapeline's own arrow starts at a call if there was one, and else at the launcher itself.
        at_call = is_launch & (self._is_call[flows.source] | (not records.is_own))
        if at_call.any():
            flows.queued_ns[at_call] = spans.start_ns[flows.source[at_call]]
            operator = nesting.nearest(self._is_op, spans.parent)[flows.source]
            flows.source = np.where(at_call & (operator != NONE), operator, flows.source)
        if not records.is_own:
            is_orphan = self._is_work.copy()
            is_orphan[flows.target[is_launch]] = False
            records.losses.add(HealthCode.NO_LAUNCH, is_orphan.sum())
        # An arrow is surer than a sequence number, which each thread counts for itself.
        spans.flags[flows.target[flows.kind == _BACKWARD]] &= ~np.uint8(SpanFlag.HAS_LINK)
        return flows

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

    def _stated(self, with_launches: bool) -> Flows:
        records = self._records
        is_used = records.by_template(
            lambda t: t.ph in ("s", "t", "f") and (with_launches or self._kind(t) != _LAUNCH)
        )
        rows = records.rows.take(is_used[records.rows.template])
        if not len(rows):
            return Flows.of()
        used = [records.templates[index] for index in np.flatnonzero(is_used).tolist()]
        template = (np.cumsum(is_used) - 1)[rows.template]

        def column(values: list[int]) -> Column:
            return np.array(values)[template]

        stage = column(["stf".index(t.ph) for t in used])
        kind = column([self._kind(t) for t in used])
        thread = column([self._tracks.thread_of(t) for t in used])
        finder = Finder(self._spans)
        span = finder.enclosing(thread, rows.time_ns)
        binds_next = np.flatnonzero(column([t.ph == "f" and t.bp != "e" for t in used]))
        following = finder.next_after(thread[binds_next], rows.time_ns[binds_next])
        span[binds_next] = np.where(following == NONE, span[binds_next], following)
        is_reversed = column([self._is_reversed(t) for t in used])
        ends_backward = (kind == _BACKWARD) & ((stage > 0) != is_reversed)
        span[ends_backward] = self._starting_with(span[ends_backward], self._is_node)

        key = combined(numbered((t.cat for t in used), numbering())[template], rows.number)
        first, second = _arrows(key, stage, rows.time_ns)
        is_bound = (span[first] != NONE) & (span[second] != NONE)
        first, second = first[is_bound], second[is_bound]
        # torch puts an arrow's end on every runtime call, also those that launch nothing.
        is_lost = ~((kind == _LAUNCH) & (stage == 2) & at(self._is_call, span))
        is_lost[first] = is_lost[second] = False
        records.losses.add(HealthCode.UNMATCHED_FLOW, is_lost.sum())
        first, second = np.where(is_reversed[first], (second, first), (first, second))
        source, target, kind = span[first], span[second], kind[first]
        # Such names as `async` are not torch's alone.
        kind[(kind == _LAUNCH) & ~self._is_work[target]] = FLOW_KINDS.index(FlowKind.OTHER)
        order = np.lexsort((source, target))
        return Flows.of(len(order), source=source[order], target=target[order], kind=kind[order])

    def _starting_with(self, rows: Column, is_wanted: Column) -> Column:
        """With a coarse clock, a span's child may start at the same time and be found instead."""
        if not len(rows):
            return rows
        wanted = at(nesting.nearest(is_wanted, self._spans.parent), rows, NONE)
        start_ns = self._spans.start_ns
        return np.where(
            (wanted != NONE) & (at(start_ns, wanted) == at(start_ns, rows)), wanted, rows
        )


def _arrows(key: Column, stage: Column, time_ns: Column) -> tuple[Column, Column]:
    """Each flow event, and the next of its flow."""
    _, flow = np.unique(key, return_inverse=True)
    # Two clocks can put an end before its start. Only an id that is used again needs the times.
    leads = (stage == 0) & (np.bincount(flow, stage == 0)[flow] == 1)
    order = np.lexsort((stage, time_ns, ~leads, flow))
    first, second = order[:-1], order[1:]
    is_arrow = (flow[first] == flow[second]) & (stage[first] < 2) & (stage[second] > 0)
    return first[is_arrow], second[is_arrow]
