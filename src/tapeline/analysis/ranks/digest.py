"""Reduces one rank to the little that comparing it with the others takes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tapeline.analysis.device.idle import OUTSIDE_SPANS
from tapeline.analysis.device.work import device_of
from tapeline.analysis.scope import loop_scopes
from tapeline.analysis.time.lines import source_line
from tapeline.analysis.time.step_parts import PartsOfUnits, mean_parts
from tapeline.events import NONE, Column, Health, Pool, Process, nesting
from tapeline.events.identity import moved
from tapeline.events.kinds import Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait, has_trait, plain_name
from tapeline.model.account.entries import Entries, Reason, is_sample
from tapeline.model.account.tally import Tally
from tapeline.model.glossary import Place
from tapeline.model.job.calls import Calls, Log
from tapeline.model.job.loading import ranks_in
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton, unrecorded
from tapeline.model.window import Need, Window

_MOST_PLACES = 300
_GAPS_PER_CALL = 4
_COMMUNICATES = Trait.COMMUNICATION | Trait.COLLECTIVE_PART


class Spot(NamedTuple):
    """A line; or, without one, the name of an operator or a kernel."""

    file: str | None
    line: int | None
    name: str | None = None
    on_device: bool = False  # a device's time is never added to a thread's


@dataclass
class RankDigest:
    """What is kept of one rank: its collectives, its steps, and its costliest places."""

    log: Log
    call_places: list[Spot]
    call_place: Column  # of each call
    has_steps: bool
    window: Intervals  # its steps past warm-up, or else one stretch
    parts_ns: dict[str, int]  # in the mean step
    idle: Intervals  # when, within the window, it was in a collective and did nothing else
    costs: dict[Spot, int]  # the rest of its time in the window
    lines: dict[Spot, tuple[str, str | None]]  # function and source
    health: list[Health]

    @property
    def process(self) -> Process:
        return self.log.process

    @property
    def window_ns(self) -> int:
        return max(1, self.window.ns)

    def move(self, ns: int) -> None:
        """Each file was read from a time 0 of its own."""
        calls = self.log.calls
        calls = calls.read_only(start_ns=calls.start_ns + ns, end_ns=calls.end_ns + ns)
        self.log = replace(self.log, process=moved(self.process, ns), calls=calls)
        self.window, self.idle = (Intervals(a + ns, b + ns) for a, b in (self.window, self.idle))


def digests_of(run: Run) -> list[RankDigest]:
    return [_digest(run, process.process) for process in ranks_in(run.events)]


def rank_reductions(run: Run, process: int) -> list[Reduction[Any, Any]]:
    """What a digest of this process takes."""
    if run.events.processes[process].rank is None:
        return []
    return [PartsOfUnits(), _RankTime.of(run, process)]


def _digest(run: Run, process: int) -> RankDigest:
    run.gather(process, *rank_reductions(run, process))
    skeleton, reduction = run.skeleton(process), _RankTime.of(run, process)
    idle, costs, functions = run.result(reduction, process)
    kept = dict(sorted(costs.items(), key=lambda item: (-item[1], str(item[0])))[:_MOST_PLACES])
    spots: Pool[Spot] = Pool()
    sites, site = np.unique(skeleton.log.calls.site, return_inverse=True)
    call_spot = [spots.add(_spot(run.glossary.place(one))) for one in sites.tolist()]
    scope = next(iter(loop_scopes(skeleton)), None)
    return RankDigest(
        skeleton.log,
        list(spots),
        np.array(call_spot, np.int32)[site],
        has_steps=scope is not None,
        window=reduction.times,
        parts_ns=mean_parts(run, scope) if scope else {},
        idle=idle,
        costs=kept,
        lines={
            spot: (functions[spot], _source(run.events.sources, spot)) for spot in kept if spot.file
        },
        health=[row for row in run.events.health if row.process == process],
    )


def _spot(place: Place, on_device: bool = False) -> Spot:
    return (
        Spot(place.line.file, place.line.line, None, on_device) if place.line else Spot(None, None)
    )


def _source(sources: Mapping[str, str], spot: Spot) -> str | None:
    return (source_line(sources, spot.file or "", spot.line or 0) or "").strip()[:200] or None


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
class _RankTime(Reduction[_Partial, _Found]):
    """When a rank stood idle in a collective, and the account of the rest of its time.

    A collective costs nothing while the thread that called it, or the device, computes.
    """

    times: Intervals = field(compare=False)
    calls: Calls = field(compare=False)  # whose work the host did
    device_idle: Intervals = field(compare=False)
    most_gaps: int = field(compare=False)
    needs = Need.ACCOUNT

    @classmethod
    def of(cls, run: Run, process: int) -> "_RankTime":
        skeleton, work = run.skeleton(process), device_of(run, process).work
        times = skeleton.main_loop.steady if skeleton.main_loop else _stretch(skeleton.log)
        calls = skeleton.log.calls.take(skeleton.log.calls.is_timed)
        work = work.take(~run.events.labels.have(_COMMUNICATES)[work.label])
        inside = Intervals.merged(calls.start_ns[calls.on_device], calls.end_ns[calls.on_device])
        idle = inside.without(Intervals.merged(work.start_ns, work.end_ns))
        most_gaps = _GAPS_PER_CALL * len(skeleton.log.calls) + len(times.start)
        return cls(times, calls.take(~calls.on_device), idle, most_gaps)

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

        leads = skeleton.leads or set(filter(skeleton.events.is_main, skeleton.lives))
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
        return inside.without(busy).union(self.device_idle.between(window.start_ns, window.end_ns))

    def merge(self, earlier: _Partial, later: _Partial) -> _Partial:
        # The last may go on in the later window, and so is kept however short.
        idle = _longest(earlier.idle, self.most_gaps).union(earlier.idle.take(slice(-1, None)))
        return _Partial(
            idle.union(later.idle),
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
                found.functions[spot := _spot(place, on_device)] = line.function
            else:
                name = "" if row.name == NONE else skeleton.events.labels[row.name].name
                is_outside = not name or has_trait(name, Trait.PROFILER_STEP)
                spot = Spot(
                    None, None, OUTSIDE_SPANS if is_outside else plain_name(name), on_device
                )
            found.costs[spot] += row.ns
        return found._replace(costs=+found.costs)


def _stretch(log: Log) -> Intervals:
    """Without steps: from the first collective on, since ranks never start at the same moment."""
    ends = log.calls.end_ns[log.calls.is_timed]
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
