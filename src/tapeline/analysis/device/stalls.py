"""Where the host stopped to wait for a device, and how much idleness followed from that."""

from dataclasses import dataclass

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.tables import Tables

_LEAST_BACKLOG_NS = 100_000
_CLOCK_SLACK_NS = 50_000


@dataclass(frozen=True)
class Stalls:
    """In order of time. `owner` is the outermost operator around each, or else the call itself."""

    owner: Column
    start: Column
    end: Column
    is_pageable: Column  # its operator copies from pageable memory to the device

    def take(self, chosen: Column) -> "Stalls":
        return Stalls(*(column[chosen] for column in vars(self).values()))


def stalls_of(tables: Tables, scope: Scope, timeline: DeviceTimeline) -> Stalls:
    """On the threads that launch kernels: another thread's wait holds nothing up."""
    structure, spans, launches = tables.structure, tables.events.spans, tables.structure.launches
    labels, label = tables.events.labels, spans.label[timeline.rows]
    launcher = launches.launcher[timeline.chosen]
    is_kernel = labels.are(Kind.KERNEL)[label]
    feeders = np.append(spans.thread[launcher[is_kernel & (launcher != NONE)]], scope.thread)
    is_feeder = np.isin(spans.thread, np.unique(feeders))
    outermost = nesting.nearest(structure.is_outermost, spans.parent)

    def owners(rows: Column) -> Column:
        return np.where(outermost[rows] == NONE, rows, outermost[rows])

    def operators_of(is_chosen: Column) -> Column:
        return owners(launcher[is_chosen[label] & (launcher != NONE)])

    calls = launches.calls[is_feeder[launches.calls]]
    if len(calls):
        blocks, copies = labels.have(Trait.BLOCKING_CALL), labels.have(Trait.COPY_CALL)
        # With pageable memory, even the asynchronous call waits.
        is_staged = np.isin(owners(calls), operators_of(labels.have(Trait.PAGEABLE_COPY)))
        rows = calls[blocks[spans.label[calls]] | (copies[spans.label[calls]] & is_staged)]
        # A runtime call may hold the driver's call of the same purpose.
        rows = rows[~np.isin(spans.parent[rows], rows)]
    else:
        may_wait = structure.with_trait(Trait.MAY_WAIT_FOR_DEVICE)
        rows = _outwaiting(tables, scope, timeline, np.unique(owners(np.flatnonzero(may_wait))))
        rows = rows[is_feeder[rows]]
    rows = rows[np.argsort(spans.start_ns[rows], kind="stable")]
    uploads = operators_of(labels.have(Trait.PAGEABLE_COPY) & labels.have(Trait.UPLOAD))
    return Stalls(
        owners(rows), spans.start_ns[rows], spans.end_ns(rows), np.isin(owners(rows), uploads)
    )


def _outwaiting(tables: Tables, scope: Scope, timeline: DeviceTimeline, rows: Column) -> Column:
    """With no runtime calls to go by: those that began behind a queue, and ended as it emptied."""
    spans = tables.events.spans
    stream = spans.thread[timeline.rows]
    main = DeviceTimeline(tables, scope, timeline.chosen[stream == np.bincount(stream).argmax()])
    start, end = spans.start_ns[rows], spans.end_ns(rows)
    emptied = main.done_by(start)
    has_waited = (emptied - start >= _LEAST_BACKLOG_NS) & (emptied <= end + _CLOCK_SLACK_NS)
    # Work on the host outlasts a queue too, but does not end with it.
    is_prompt = end - main.done_by(end) <= np.maximum(4 * _CLOCK_SLACK_NS, (end - start) // 4)
    return np.compress(has_waited & is_prompt, rows)


def idle_after(stalls: Stalls, timeline: DeviceTimeline) -> int:
    """The idle time that the host would have filled, had it run ahead instead of waiting.

    Each wait would have been a lead of that length, which only later gaps can use up.
    """
    gaps, waits = timeline.starved, Intervals.merged(stalls.start, stalls.end)
    lead = at(np.cumsum(waits.end - waits.start), np.searchsorted(waits.start, gaps.end) - 1)
    unfilled = (np.cumsum(gaps.end - gaps.start) - lead).max(initial=0)
    return gaps.ns - int(unfilled)
