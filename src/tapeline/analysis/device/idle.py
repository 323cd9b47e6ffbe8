"""When a device had nothing to do, and what the host was doing then."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.analysis.device.pace import Pace
from tapeline.analysis.device.work import Work
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, Process, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, NO_INTERVALS, Intervals, at
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Reason
from tapeline.model.account.tally import Tally
from tapeline.model.glossary import Place
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton, unrecorded
from tapeline.model.window import Need, Window

OUTSIDE_SPANS = "code outside operators"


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
    """Some of a process's device work, over a loop's steady steps or else from first to last."""

    def __init__(self, work: Work, scope: Scope, process: Process) -> None:
        """`work` is not empty."""
        self.work, self._scope, pace = work, scope, Pace(work, process)
        self.busy, self.done_by = pace.busy, pace.done_by
        self.steps: Column | None = None  # the length of each
        self.times = Intervals(self.busy.start[:1], self.busy.end[-1:]).without(unrecorded(process))
        self.is_counted = np.ones(len(work), bool)
        if scope.series:
            is_steady, dur_ns = work.loop == scope.index, work.dur_ns
            # A lone call of a small model, beside a large graph's replay, is not the program.
            is_lone = bool(scope.loop and len(scope.loop.numbers) == 1)
            is_small = dur_ns[is_steady].sum() < dur_ns[~work.is_backlog].sum() / 2
            if is_steady.any() and not (is_lone and is_small):
                self.steps, self.times = pace.lengths(scope), pace.follows(scope.times)
                self.is_counted = is_steady

    @property
    def has_steps(self) -> bool:
        return self.steps is not None

    @property
    def count(self) -> int:
        return 1 if self.steps is None else max(1, len(self.steps))

    def covered(self, is_chosen: Column) -> Intervals:
        """When any of this work ran, within its times."""
        return Intervals.merged(self.work.start_ns[is_chosen], self.work.end_ns[is_chosen]).both(
            self.times
        )

    @cached_property
    def gaps(self) -> Gaps:
        start, end = self.times.without(self.busy)
        following = np.searchsorted(self.work.start_ns, end)
        is_last = following == len(self.work)
        launched = self.work.queued_ns.take(following, mode="clip")
        thread = self.work.launching_thread.take(following, mode="clip")
        # After the last work, the loop simply launched no more.
        launched[is_last], thread[is_last] = EVER, self._scope.thread
        return Gaps(start, launched.clip(start, end), end, thread)

    @cached_property
    def starved(self) -> Gaps:
        """The gaps that began with nothing launched: a quicker host would have filled them."""
        return self.gaps.take((self.gaps.launched > self.gaps.start) & (self.gaps.thread != NONE))


class HostTime(NamedTuple):
    """The same time twice."""

    by_name: Counter[str]  # of the outermost operator, or else of the innermost range
    by_place: Counter[Place]


@dataclass(frozen=True, eq=False)
class HostBeforeLaunches(Reduction[tuple[Sums, Tally], HostTime]):
    """The account of the threads that a device waited for, while it did.

    A helper such as autograd's thread answers only while it is in a span, and else the loop does.
    """

    gaps: Gaps
    lead: int
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> tuple[Sums, Tally]:
        structure, spans, labels = window.structure, window.spans, window.labels
        gaps = self.gaps.take(
            (self.gaps.launched > window.start_ns) & (self.gaps.start < window.end_ns)
        )
        waits = {}
        for thread, rows in nesting.rows_by(gaps.thread).items():
            in_span = Intervals.merged(
                spans.start_ns[mine := spans.thread == thread], spans.end_ns(mine)
            )
            if thread != self.lead:
                waits[thread] = Intervals(gaps.start[rows], gaps.launched[rows]).both(in_span)
        helped = Intervals.all_of(waits.values())
        waits[self.lead] = Intervals(gaps.start, gaps.launched).without(helped)
        entries = window.account_during(lambda thread: waits.get(thread, NO_INTERVALS))

        is_work = structure.is_outermost | structure.of_kind(Kind.RUNTIME)
        is_range = (labels.are(Kind.USER) & ~labels.have(Trait.PROFILER_STEP))[spans.label]
        is_named = (is_work | is_range) & ~nesting.is_inside(is_work, spans.parent)
        name = at(spans.label, nesting.nearest(is_named, spans.parent), NONE)
        place = window.glossary.place_of_site[entries.site]
        return (
            Sums({"label": at(name, entries.span, NONE)}, ns=entries.ns),
            Tally.of(entries, window.units, {"place": place}),
        )

    def finish(self, partial: tuple[Sums, Tally], skeleton: Skeleton) -> HostTime:
        (names, places), found = partial, HostTime(Counter(), Counter())
        for label, ns in names.rows():
            if label != NONE:
                found.by_name[skeleton.events.labels[label].name] += ns
        waited_ns = int((self.gaps.launched - self.gaps.start).sum())
        found.by_name[OUTSIDE_SPANS] += waited_ns - found.by_name.total()
        sampled = set(skeleton.landmarks.marks(Landmark.SAMPLED).thread.tolist())
        for row in places.filled().rows():
            if row.reason != (Reason.RANGE if row.thread in sampled else Reason.UNSEEN):
                found.by_place[skeleton.glossary.places[row.place]] += row.ns
        return HostTime(+found.by_name, +found.by_place)
