"""When one rank stood idle in communication, and where the rest of its time went."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tapeline.analysis.device.idle import OUTSIDE_SPANS
from tapeline.analysis.device.work import device_of
from tapeline.events import NONE, Column, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait, has_trait, plain_name
from tapeline.model.account.entries import Entries, Reason, is_sample
from tapeline.model.account.tally import Tally
from tapeline.model.glossary import Place
from tapeline.model.job.calls import Calls, Log
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton, unrecorded
from tapeline.model.window import Need, Window

_GAPS_PER_CALL = 4
_COMMUNICATES = Trait.COMMUNICATION | Trait.COLLECTIVE_PART


class Spot(NamedTuple):
    """A line; or, without one, the name of an operator or a kernel."""

    file: str | None
    line: int | None
    name: str | None = None
    on_device: bool = False  # a device's time is never added to a thread's


def spot_of(place: Place, on_device: bool = False) -> Spot:
    return (
        Spot(place.line.file, place.line.line, None, on_device) if place.line else Spot(None, None)
    )


class _Partial(NamedTuple):
    idle: Intervals
    measured: Tally
    sampled: Tally
    device: Sums


class _Found(NamedTuple):
    idle: Intervals
    costs: Counter[Spot]
    functions: dict[Spot, str]


@dataclass(frozen=True)
class RankTime(Reduction[_Partial, _Found]):
    """A collective costs nothing while the thread that called it, or the device, computes."""

    times: Intervals = field(compare=False)
    calls: Calls = field(compare=False)  # whose work the host did
    known_idle: Intervals = field(compare=False)  # on a device, or in a send or receive
    most_gaps: int = field(compare=False)
    needs = Need.ACCOUNT

    @classmethod
    def of(cls, run: Run, process: int) -> "RankTime":
        skeleton, work = run.skeleton(process), device_of(run, process).work
        if skeleton.main_loop:
            times = skeleton.main_loop.steady
        else:  # it has no steps, or none of those that are selected
            times = NO_INTERVALS if skeleton.has_selection else _stretch(skeleton.log)
        calls = skeleton.log.calls.take(skeleton.log.calls.is_timed)
        work = work.take(~run.events.labels.have(_COMMUNICATES)[work.label])
        inside = Intervals.merged(calls.start_ns[calls.on_device], calls.end_ns[calls.on_device])
        inside = inside.union(skeleton.log.exchanges.take(skeleton.log.exchanges.on_device).times)
        computing = Intervals.merged(work.start_ns, work.end_ns)
        idle = Intervals.all_of([inside, *map(skeleton.log.blocked, _working_threads(skeleton))])
        most_gaps = _GAPS_PER_CALL * (len(skeleton.log.calls) + len(skeleton.log.exchanges))
        on_host = calls.take(~calls.on_device)
        return cls(times, on_host, idle.without(computing), most_gaps + len(times.start))

    def reduce(self, window: Window) -> _Partial:
        structure, spans, skeleton = window.structure, window.spans, window.skeleton
        communicates = structure.with_trait(_COMMUNICATES)
        communicates |= nesting.is_inside(communicates, spans.parent)
        times = self.times.between(window.start_ns, window.end_ns)
        idle = self._idle(window, communicates).both(times)
        # Where there is no line, the outermost operator gives the name.
        namer = np.where(structure.outermost == NONE, np.arange(len(spans)), structure.outermost)
        place_of, has_line = window.glossary.place_of_site, window.glossary.of_sites("own") != 0

        def tally(entries: Entries) -> Tally:
            entries = entries.take(~at(communicates, entries.span))
            name = np.where(
                has_line[entries.site], NONE, at(spans.label[namer], entries.span, NONE)
            )
            return Tally.of(entries, window.units, {"place": place_of[entries.site], "name": name})

        leads = _leads(skeleton)
        work = window.device_time.chosen
        work = work[~communicates[work] & (self.times.index_of(window.due_ns[work]) != NONE)]
        site = window.site[work]
        return _Partial(
            idle,
            tally(window.account_during(lambda _: times)),
            tally(
                window.account_during(
                    lambda one: times.without(idle) if one in leads else NO_INTERVALS
                )
            ),
            Sums(
                {
                    "place": place_of[site],
                    "name": np.where(has_line[site], NONE, spans.label[work]),
                },
                ns=spans.dur_ns[work],
            ),
        )

    def _idle(self, window: Window, communicates: Column) -> Intervals:
        structure, spans, calls = window.structure, window.spans, self.calls

        def during(is_chosen: Column) -> Intervals:
            rows = is_chosen & np.isin(spans.thread, np.unique(calls.thread))
            return Intervals.merged(spans.start_ns[rows], spans.end_ns(rows))

        # Not every operator: one of the program's own may itself be what waits.
        computes = structure.of_kind(Kind.GARBAGE_COLLECTION) | structure.with_trait(Trait.ATEN)
        busy = during(computes & ~communicates).without(
            during(communicates & structure.is_operator)
        )
        inside = Intervals.merged(calls.start_ns, calls.end_ns).between(
            window.start_ns, window.end_ns
        )
        return inside.without(busy).union(self.known_idle.between(window.start_ns, window.end_ns))

    def merge(self, earlier: _Partial, later: _Partial) -> _Partial:
        idle = earlier.idle.union(later.idle)
        # The first and the last may go on in other windows, and so are kept however short.
        ends = idle.take(slice(None, None, max(1, len(idle.start) - 1)))
        return _Partial(
            _longest(idle, self.most_gaps).union(ends),
            earlier.measured + later.measured,
            earlier.sampled + later.sampled,
            earlier.device + later.device,
        )

    def finish(self, partial: _Partial, skeleton: Skeleton) -> _Found:
        found = _Found(_longest(Intervals.merged(*partial.idle), self.most_gaps), Counter(), {})
        is_sampled = len(skeleton.landmarks.marks(Landmark.SAMPLED)) > 0
        counted = [Reason.OPERATOR, Reason.COMPILE, Reason.GARBAGE_COLLECTION]
        counted += [] if is_sampled else [Reason.TRACED, Reason.RANGE]
        rows = [(row, False) for row in partial.measured.measured().rows() if row.reason in counted]
        rows += [(row, False) for row in partial.sampled.filled().rows() if is_sample(row.reason)]
        for row, on_device in (*rows, *((row, True) for row in partial.device.rows())):
            if line := (place := skeleton.glossary.places[row.place]).line:
                found.functions[spot := spot_of(place, on_device)] = line.function
            else:
                name = "" if row.name == NONE else skeleton.events.labels[row.name].name
                is_outside = not name or has_trait(name, Trait.PROFILER_STEP)
                spot = Spot(
                    None, None, OUTSIDE_SPANS if is_outside else plain_name(name), on_device
                )
            found.costs[spot] += row.ns
        return found._replace(costs=+found.costs)


def _leads(skeleton: Skeleton) -> set[int]:
    return skeleton.leads or set(filter(skeleton.events.is_main, skeleton.lives))


def _working_threads(skeleton: Skeleton) -> set[int]:
    """One that only listens for messages holds nothing up."""
    return _leads(skeleton) | set(skeleton.autograd_threads) or set(skeleton.model_threads.tolist())


def _stretch(log: Log) -> Intervals:
    """Without steps: from the first collective on, since ranks never start at the same moment."""
    ends = np.append(log.calls.end_ns[log.calls.is_timed], log.exchanges.end_ns)
    edges = (
        (ends.min(), ends.max()) if len(ends) > 2 else (log.process.start_ns, log.process.end_ns)
    )
    whole = Intervals.of(*edges)
    recorded = whole.without(unrecorded(log.process))
    return recorded if len(recorded.start) else whole


def _longest(intervals: Intervals, count: int) -> Intervals:
    """The rest are the slivers of Python between operators."""
    rows = np.sort(np.argsort(intervals.start - intervals.end, kind="stable")[:count])
    return intervals.take(rows)
