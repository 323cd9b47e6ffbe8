"""How much of the measured time is the recorder's own, and which rankings that distorts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime, display_name, paths_down_to
from tapeline.analysis.time.operators import OperatorTime
from tapeline.events import NONE, Column
from tapeline.events.nesting import at
from tapeline.events.traits import plain_name
from tapeline.model.private_tables import allocation_sites
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables
from tapeline.units import place

_EVENT_OF_KIND = {"op": "operator", "user": "span", "other": "span", "python": "call"}
_ROWS_AT_ONCE = 1 << 20  # which bounds the memory that a long trace needs


@dataclass(frozen=True)
class EventCost:
    event: str
    count: int
    each_ns: int


@dataclass(frozen=True)
class Distortion:
    """A row that would rank below another, were it not recorded."""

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
    ns: int
    overhead_ns: float

    @property
    def net_ns(self) -> float:
        return max(0, self.ns - self.overhead_ns)


def overhead_of(
    tables: Tables,
    scope: Scope,
    lines: Sequence[CodeTime],
    modules: Sequence[ModuleTime],
    operators: Sequence[OperatorTime],
    shown: int,
) -> Overhead | None:
    """The rankings are whole, and the first `shown` rows of each are checked."""
    if not tables.events.processes[scope.process].event_costs_ns:
        return None
    ledger = _Ledger(tables, scope)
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
        for ranking, rows in ({} if tables.structure.launches.any else rankings).items()
        if (found := _first_distortion(ranking, list(rows), shown, scope.step_ns))
    ]
    total_ns = sum(one.count * one.each_ns for one in events)
    return Overhead(min(total_ns, scope.step_ns), scope.step_ns, events, distortions)


def _first_distortion(ranking: str, rows: list[_Row], shown: int, of_ns: int) -> Distortion | None:
    """Rows that are small, or close to each other anyway, are not worth a warning."""
    for index, row in enumerate(rows[:shown]):
        rival = max(rows[index + 1 :], key=lambda other: other.net_ns, default=row)
        if row.ns >= 0.05 * of_ns and rival.net_ns > row.net_ns + 0.1 * row.ns:
            return Distortion(ranking, row.name, row.ns, row.ns - round(row.net_ns), rival.name)
    return None


class _Ledger:
    """Each event's cost, booked to the site and to the span whose time it lengthens."""

    def __init__(self, tables: Tables, scope: Scope) -> None:
        self._tables, self._scope, self._events = tables, scope, tables.events
        self.costs = self._events.processes[scope.process].event_costs_ns
        self.counts: Counter[str] = Counter()  # of those that hold the loop up
        self._by_site = np.zeros(len(self._events.frames))
        self._by_label = np.zeros(len(self._events.labels))
        self._by_line: Counter[tuple[str, int]] = Counter()
        self._book_spans()
        self._book_allocations()
        self._book_lines()

    def _book(self, event: str, spans: Column, sites: Column, payers: Column) -> None:
        all_spans = self._events.spans
        is_on_path = at(all_spans.thread, spans, self._scope.thread) == self._scope.thread
        is_on_path |= at(self._tables.steps.phase, spans) == Phase.BACKWARD
        self.counts[event] += int(is_on_path.sum())
        ns = self.costs[event] / self._scope.count
        self._by_site += ns * np.bincount(sites, minlength=len(self._by_site))
        labels = all_spans.label[payers[payers != NONE]]
        self._by_label += ns * np.bincount(labels, minlength=len(self._by_label))

    def _book_spans(self) -> None:
        structure, spans = self._tables.structure, self._events.spans
        whole = structure.rows_of_process.get(self._scope.process, slice(0, 0))
        events = np.array([_EVENT_OF_KIND.get(label.kind, "") for label in self._events.labels])
        for first in range(whole.start, whole.stop, _ROWS_AT_ONCE):
            part = np.arange(first, min(first + _ROWS_AT_ONCE, whole.stop))
            part = part[self._scope.times.index_of(spans.start_ns[part]) != NONE]
            for event in self.costs.keys() & _EVENT_OF_KIND.values():
                rows = part[(events == event)[spans.label[part]]]
                # A traced call knows its function, but not the line that made it.
                sites = structure.charged_stack[rows] * (event != "call")
                # The clock is read last at a span's start and first at its end: the parent pays.
                self._book(event, rows, sites, spans.parent[rows])

    def _book_allocations(self) -> None:
        if "allocation" not in self.costs:
            return
        allocations = self._events.allocations
        for first in range(0, len(allocations), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            is_chosen = allocations.process[part] == self._scope.process
            is_chosen &= self._scope.times.index_of(allocations.alloc_ns[part]) != NONE
            rows = np.flatnonzero(is_chosen) + first
            spans = allocations.span[rows]
            self._book("allocation", spans, allocation_sites(self._tables, rows), spans)

    def _book_lines(self) -> None:
        counts, loop = self._events.line_counts, self._scope.loop
        if "line" not in self.costs:
            return
        # Hits have no times, so they are spread over all steps.
        steps = len(loop.numbers) if loop else 1
        counts = counts.take(counts.process == self._scope.process)
        self.counts["line"] = int(counts.hits.sum()) * self._scope.count // steps
        for index, hits in zip(counts.frame.tolist(), counts.hits.tolist(), strict=True):
            frame = self._events.frames[index]
            self._by_line[frame.file, frame.line] += hits * self.costs["line"] // steps

    def of_lines(self, rows: Sequence[CodeTime]) -> Iterator[_Row]:
        booked, sites = self._by_line.copy(), self._tables.structure.sites
        for site in np.flatnonzero(self._by_site):
            frame = self._events.frames[sites[site].own]
            booked[frame.file, frame.line] += self._by_site[site]
        for row in rows:
            yield _Row(place(row.file, row.line), row.self_ns, booked[row.file, row.line])

    def of_modules(self, rows: Sequence[ModuleTime]) -> Iterator[_Row]:
        booked: Counter[tuple[str, str]] = Counter()
        for site in np.flatnonzero(self._by_site):
            module = self._events.modules[self._tables.structure.sites[site].module]
            for path in paths_down_to(module.path):
                booked[module.model, path] += self._by_site[site]
        for row in rows:
            name = display_name(row.model, row.module)
            yield _Row(name, row.total_ns, booked[row.model, row.module])

    def of_operators(self, rows: Sequence[OperatorTime]) -> Iterator[_Row]:
        booked: Counter[str] = Counter()
        for label in np.flatnonzero(self._by_label):
            booked[self._events.labels[label].name] += self._by_label[label]
        for row in rows:
            ns = (row.self_per_step_ns or 0) if self._scope.loop else row.self_ns
            yield _Row(plain_name(row.name), ns, booked[row.name])
