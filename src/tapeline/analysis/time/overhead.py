"""How much of the measured time is the recorder's own, and which rankings that would change."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime, display_name, paths_down_to
from tapeline.analysis.time.operators import OperatorTime
from tapeline.events import NONE
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import plain_name
from tapeline.model.account.recording import EVENTS, event_of
from tapeline.model.glossary import Place
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.window import Need, Window
from tapeline.units import place


@dataclass(frozen=True)
class EventCost:
    event: str
    count: int
    each_ns: int


@dataclass(frozen=True)
class Distortion:
    """A row that is ahead of another as measured, and so in the tables, but ranks below it."""

    ranking: str
    name: str
    ns: int
    overhead_ns: int
    ranks_below: str


@dataclass(frozen=True)
class Overhead:
    """An estimate: for the average step, or else for the whole run."""

    ns: int
    of_ns: int
    events: list[EventCost]
    distortions: list[Distortion]


@dataclass(frozen=True)
class _Row:
    name: str
    net_ns: int
    overhead_ns: float

    @property
    def ns(self) -> int:
        return round(self.net_ns + self.overhead_ns)


def overhead_of(
    run: Run,
    scope: Scope,
    lines: Sequence[CodeTime],
    modules: Sequence[ModuleTime],
    operators: Sequence[OperatorTime],
    shown: int,
    taken_ns: int | None,
) -> Overhead | None:
    """The rankings are whole, and the first `shown` rows of each are checked.

    `taken_ns` is what the stated step is without, if there is one.
    """
    if not run.events.processes[scope.process].event_costs_ns:
        return None
    ledger = _Ledger(run, scope)
    events = [
        EventCost(event, round(count / scope.count), ledger.costs[event])
        for event, count in ledger.counts.items()
        if round(count / scope.count)
    ]
    if not events:
        return None
    events.sort(key=lambda one: -one.count * one.each_ns)
    rankings = {
        "lines": ledger.of_lines(lines),
        "layers": ledger.of_modules(modules),
        "operators": ledger.of_operators(operators),
    }
    # With device work the rankings go by its time, which recording leaves alone.
    distortions = [
        found
        for ranking, rows in ({} if any(row.device_ns for row in operators) else rankings).items()
        if (found := _first_distortion(ranking, list(rows), shown, scope.step_ns))
    ]
    total_ns = sum(one.count * one.each_ns for one in events) if taken_ns is None else taken_ns
    return Overhead(min(total_ns, scope.step_ns), scope.step_ns, events, distortions)


def _first_distortion(ranking: str, rows: list[_Row], shown: int, of_ns: int) -> Distortion | None:
    """Rows that are small, or close to each other anyway, are not worth a warning."""
    rows.sort(key=lambda row: -row.ns)
    for index, row in enumerate(rows[:shown]):
        rival = max(rows[index + 1 :], key=lambda other: other.net_ns, default=row)
        if row.ns >= 0.05 * of_ns and rival.net_ns > row.net_ns + 0.1 * row.ns:
            return Distortion(ranking, row.name, row.ns, row.ns - round(row.net_ns), rival.name)
    return None


class _Events(NamedTuple):
    event: str
    place: Place
    payer: str | None  # the span whose time they lengthen
    holds_up: bool  # the loop
    number: int


@dataclass(frozen=True)
class RecordedEvents(Reduction[Sums, list[_Events]]):
    """How many events of each kind the recorder took in a scope, and where."""

    scope: Scope
    needs = Need.ALLOCATIONS

    def reduce(self, window: Window) -> Sums:
        spans, scope = window.spans, self.scope
        event = window.labels.each(event_of, "i1")[spans.label]
        rows = np.flatnonzero(window.is_own & (event != NONE))
        rows = rows[scope.times.index_of(spans.start_ns[rows]) != NONE]
        allocations, sites = window.allocations
        made = np.flatnonzero(scope.times.index_of(allocations.alloc_ns) != NONE)
        # A traced call knows its function, but not the line that made it.
        site = np.append(window.site[rows] * (event[rows] != EVENTS.index("call")), sites[made])
        within = np.append(rows, allocations.span[made])
        # The clock is read last at a span's start and first at its end: the parent pays.
        payer = np.append(spans.parent[rows], allocations.span[made])
        is_leads = at(spans.thread, within, scope.thread) == scope.thread
        keys = {
            "event": np.append(event[rows], np.full(len(made), EVENTS.index("allocation"))),
            "holds_up": is_leads | (at(window.phase, within) == Phase.BACKWARD),
            "place": window.glossary.place_of_site[site],
            "payer": at(window.labels.head[spans.label], payer, NONE),
        }
        return Sums(keys, number=np.ones(len(site), np.int64))

    def finish(self, partial: Sums, skeleton: Skeleton) -> list[_Events]:
        places, labels = skeleton.glossary.places, skeleton.events.labels
        return [
            _Events(
                EVENTS[row.event],
                places[row.place],
                None if row.payer == NONE else labels[row.payer].name,
                row.holds_up,
                row.number,
            )
            for row in partial.rows()
        ]


class _Ledger:
    """Each event's cost, booked to the place and to the span whose time it lengthens."""

    def __init__(self, run: Run, scope: Scope) -> None:
        self._scope, self.costs = scope, run.events.processes[scope.process].event_costs_ns
        self.counts: Counter[str] = Counter()  # of those that hold the loop up
        self._by_place: defaultdict[Place, float] = defaultdict(float)
        self._by_name: defaultdict[str | None, float] = defaultdict(float)
        self._by_line: defaultdict[tuple[str, int], float] = defaultdict(float)
        for row in run.result(RecordedEvents(scope), scope.process):
            if row.event in self.costs:
                self.counts[row.event] += row.number * row.holds_up
                ns = row.number * self.costs[row.event] / scope.count
                self._by_place[row.place] += ns
                self._by_name[row.payer] += ns
        if "line" in self.costs:
            # Hits have no times, so they are spread over all steps.
            steps, counts = (
                len(scope.loop.numbers) if scope.loop else scope.count,
                run.events.line_counts,
            )
            hits = int(counts.hits[counts.process == scope.process].sum())
            self.counts["line"] = hits * scope.count // steps
            for line, hits, _ in run.result(CostsByPlace(), scope.process).hits:
                self._by_line[line.file, line.line] += hits * self.costs["line"] // steps

    def of_lines(self, rows: Sequence[CodeTime]) -> Iterator[_Row]:
        booked = self._by_line.copy()
        for where, ns in self._by_place.items():
            if where.line:
                booked[where.line.file, where.line.line] += ns
        for row in rows:
            yield _Row(place(row.file, row.line), row.self_ns, booked[row.file, row.line])

    def of_modules(self, rows: Sequence[ModuleTime]) -> Iterator[_Row]:
        booked: defaultdict[tuple[str, str], float] = defaultdict(float)
        for where, ns in self._by_place.items():
            if layer := where.layer:
                for path in paths_down_to(layer.path):
                    booked[layer.model, path] += ns
        for row in rows:
            name = display_name(row.model, row.module)
            yield _Row(name, row.total_ns, booked[row.model, row.module])

    def of_operators(self, rows: Sequence[OperatorTime]) -> Iterator[_Row]:
        for row in rows:
            ns = (row.self_per_step_ns or 0) if self._scope.series else row.self_ns
            yield _Row(plain_name(row.name), ns, self._by_name[row.name])
