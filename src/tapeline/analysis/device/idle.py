"""When a device had nothing to do, and what the host was doing then."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.analysis.scope import Scope, unrecorded
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.tables import Tables

_OUTSIDE_SPANS = "code outside operators"
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Gaps:
    """Idle stretches, in order. Each is split where the work that ends it was launched."""

    start: Column
    launched: Column
    end: Column
    thread: Column  # that launched it; NONE where the trace lacks the launch

    def take(self, chosen: Column) -> "Gaps":
        return Gaps(*(column[chosen] for column in vars(self).values()))

    @property
    def ns(self) -> int:
        return int((self.end - self.start).sum())


class DeviceTimeline:
    """Some of a process's device work, over its steps past warm-up or else from first to last.

    `chosen` indexes `Launches.work`, and is not empty.
    """

    def __init__(self, tables: Tables, scope: Scope, chosen: Column) -> None:
        self._tables, self._scope = tables, scope
        self._launches, spans = tables.structure.launches, tables.events.spans
        self.chosen = chosen[np.argsort(spans.start_ns[self._launches.work[chosen]], kind="stable")]
        self.rows = self._launches.work[self.chosen]
        self.start, self.end = spans.start_ns[self.rows], spans.end_ns(self.rows)
        self.launch_ns = self._launches.launch_ns[self.chosen]
        self.busy = Intervals.merged(self.start, self.end)

        self.steps: Intervals | None = None  # all of them, warm-up included
        self.windows = Intervals(self.busy.start[:1], self.busy.end[-1:])
        self.windows = self.windows.without(unrecorded(tables.events.processes[scope.process]))
        self.is_counted = np.ones(len(chosen), bool)
        if loop := scope.loop:
            step = tables.steps.of_spans[self.rows]
            is_steady, dur_ns = at(~loop.is_warm_up, step), self.end - self.start
            # A lone call of a small model, beside a large graph's replay, is not the program.
            is_aside = len(loop.is_warm_up) == 1 and dur_ns[is_steady].sum() < dur_ns.sum() / 2
            if is_steady.any() and not is_aside:
                # The host may run ahead. To the device, a step is over when its work is done.
                self.steps = Intervals(*(np.maximum(t, self.done_by(t)) for t in loop.steps))
                self.windows = Intervals(*(t[~loop.is_warm_up] for t in self.steps))
                self.is_counted = is_steady

    @property
    def count(self) -> int:
        return len(self.windows.start) if self.steps else 1

    def done_by(self, times: Column) -> Column:
        """When all the work that was launched before each time had ended."""
        known = np.flatnonzero(self.launch_ns != NONE)
        known = known[np.argsort(self.launch_ns[known], kind="stable")]
        last = np.searchsorted(self.launch_ns[known], times) - 1
        return at(np.maximum.accumulate(self.end[known]), last, NONE)

    def covered(self, is_chosen: Column) -> Intervals:
        """When any of this work ran, within the windows."""
        return Intervals.merged(self.start[is_chosen], self.end[is_chosen]).both(self.windows)

    @cached_property
    def gaps(self) -> Gaps:
        spans, launches = self._tables.events.spans, self._launches
        start, end = self.windows.without(self.busy)
        following = np.searchsorted(self.start, end)
        is_last = following == len(self.start)
        work = self.chosen.take(following, mode="clip")
        # A kernel is not queued until its call returns. A copy's call may return only after it.
        is_kernel = self._tables.events.labels.are(Kind.KERNEL)
        call = np.where(is_kernel[spans.label[launches.work[work]]], launches.call[work], NONE)
        launched = np.where(call == NONE, launches.launch_ns[work], spans.end_ns(call))
        thread = at(spans.thread, launches.launcher[work], NONE)
        # After the last work, the loop simply launched no more.
        launched[is_last], thread[is_last] = _NEVER, self._scope.thread
        return Gaps(start, launched.clip(start, end), end, thread)

    @cached_property
    def starved(self) -> Gaps:
        """The gaps that began with nothing launched: a quicker host would have filled them."""
        return self.gaps.take((self.gaps.launched > self.gaps.start) & (self.gaps.thread != NONE))


def work_of(tables: Tables, process: int) -> Column:
    """Indices into `Launches.work`."""
    structure = tables.structure
    thread = structure.spans.thread[structure.launches.work]
    return np.flatnonzero(structure.process_of_thread[thread] == process)


def host_activities(tables: Tables, scope: Scope, gaps: Gaps) -> Counter[str]:
    """The time before the launches, by outermost operator, or else by innermost range."""
    structure, spans, labels = tables.structure, tables.events.spans, tables.events.labels
    is_call = labels.are(Kind.RUNTIME)
    is_range = labels.are(Kind.USER) & ~labels.have(Trait.PROFILER_STEP)
    found: Counter[str] = Counter()
    for rows, parent, waits in _hosts(tables, scope, gaps):
        label = spans.label[rows]
        is_work = structure.is_outermost[rows] | is_call[label]
        is_named = (is_work | is_range[label]) & ~nesting.is_inside(is_work, parent)
        own = _own_time(tables, rows, parent, is_named, waits)
        for index, ns in totals_by(label, own).items():
            found[labels[index].name] += ns
        found[_OUTSIDE_SPANS] += waits.ns - int(own.sum())
    return +found


def host_sites(tables: Tables, scope: Scope, gaps: Gaps) -> Counter[int]:
    """The same time by site: measured in operators, and sampled or traced between them."""
    structure, samples = tables.structure, tables.events.samples
    found: Counter[int] = Counter()
    for rows, parent, waits in _hosts(tables, scope, gaps):
        is_known = np.ones(len(parent), bool)
        mine = samples.take(samples.thread == structure.spans.thread[rows.start])
        if len(mine):
            is_known, times = structure.is_outermost[rows], structure.spans.take(rows)
            work = Intervals.merged(times.start_ns[is_known], times.end_ns(is_known))
            between = waits.without(work).index_of(mine.time_ns) != NONE
            found.update(totals_by(mine.stack[between], mine.weight_ns[between]))
        own = _own_time(tables, rows, parent, is_known, waits)
        found.update(totals_by(structure.charged_stack[rows], own))
    return found


def totals_by(keys: Column, values: Column) -> Counter[int]:
    """Those that are not zero."""
    counts = values != 0
    distinct, inverse = np.unique(keys[counts], return_inverse=True)
    sums = np.zeros(len(distinct), np.int64)
    np.add.at(sums, inverse, values[counts])
    return Counter(dict(zip(distinct.tolist(), sums.tolist(), strict=True)))


def _hosts(tables: Tables, scope: Scope, gaps: Gaps) -> Iterator[tuple[slice, Column, Intervals]]:
    """Each thread that the device waited for: its rows, their parents among them, and when.

    A helper such as autograd's thread answers only while it is in a span, and else the loop does.
    """
    spans = tables.events.spans
    rows_of = tables.structure.rows_of_thread
    waits = {}
    for thread in set(np.unique(gaps.thread).tolist()) - {scope.thread}:
        if rows := rows_of.get(thread):
            mine = gaps.take(gaps.thread == thread)
            in_span = Intervals.merged(spans.start_ns[rows], spans.end_ns(rows))
            waits[thread] = Intervals(mine.start, mine.launched).both(in_span)
    helped = Intervals.merged(*map(np.concatenate, zip(NO_INTERVALS, *waits.values(), strict=True)))
    left = Intervals(gaps.start, gaps.launched).without(helped)
    for thread, times in (waits | {scope.thread: left}).items():
        if rows := rows_of.get(thread):
            parent = spans.parent[rows]
            is_here = (parent >= rows.start) & (parent < rows.stop)
            yield rows, np.where(is_here, parent - rows.start, NONE), times


def _own_time(
    tables: Tables, rows: slice, parent: Column, is_chosen: Column, waits: Intervals
) -> Column:
    """Each chosen span's time during the waits, less that of chosen spans inside it."""
    spans, chosen = tables.events.spans.take(rows), np.flatnonzero(is_chosen)
    during = waits.within(Intervals(spans.start_ns[chosen], spans.end_ns(chosen)))
    own = np.zeros(len(parent), np.int64)
    own[chosen] = during
    above = at(nesting.nearest(is_chosen, parent), parent[chosen], NONE)
    np.subtract.at(own, above[above != NONE], during[above != NONE])
    return own.clip(0)
