"""The account by stack and by nesting of spans: what trees of calls are views of."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapeline.analysis.time.causes import cause_name, causes_of
from tapeline.events import NONE, Column, Label, Pool, nesting
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import PROFILER_STEP_NAME, Trait, plain_name
from tapeline.model.account.entries import Reason, explains, is_work
from tapeline.model.account.tally import Tally
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.window import Need, Window

_Path = tuple[int, tuple[str, str]]  # its parent, and the kind and name of its last span


class PathCost(NamedTuple):
    thread: int
    site: int
    path: list[tuple[str, str]]  # the kind and name of each span, outermost first
    phase: str | None
    loop: int  # whose steps past warm-up it is in, or NONE
    ns: int
    elapsed_ns: int
    # For time between operators, which has no path.
    state: Reason | None = None
    reason: str | None = None
    library: str | None = None

    @property
    def waits(self) -> bool:
        """Also for a core, which the rankings of lines count as running."""
        return self.state in (Reason.WAITING, Reason.IDLE) or self.reason == "starved"


class PathCosts(NamedTuple):
    """Of one process."""

    host: list[PathCost]
    device: list[PathCost]  # under what launched them


@dataclass(frozen=True)
class CostsByPath(Reduction[tuple[Tally, Sums], PathCosts]):
    has_python: bool
    paths: Pool[_Path] = field(default_factory=lambda: Pool((0, ("", ""))), compare=False)
    needs = Need.ACCOUNT

    @classmethod
    def of(cls, run: Run) -> "CostsByPath":
        """With no stacks or samples, the ranges around the operators are the only outline."""
        return cls(len(run.events.frames) > 1 or len(run.events.samples) > 0)

    def reduce(self, window: Window) -> tuple[Tally, Sums]:
        structure, spans, entries = window.structure, window.spans, window.account
        rows, launches = np.arange(len(spans)), structure.launches
        is_drawn = structure.is_on_host & ~structure.is_compiling
        is_drawn &= (
            structure.work == rows
            if self.has_python
            else ~structure.with_trait(Trait.WHOLE_PROFILE)
        )
        drawn = nesting.nearest(is_drawn, spans.parent)
        above, owner = spans.parent.copy(), spans.thread.copy()
        above[launches.work] = launches.launcher
        owner[launches.work] = np.where(
            launches.launcher == NONE, owner[launches.work], at(owner, launches.launcher)
        )
        is_drawn[launches.work] = True
        path = self._paths(window, is_drawn, at(drawn, above, NONE))

        span, work = at(drawn, entries.span, NONE), window.device_time
        keys = {"site": entries.site, "path": at(path, span), "phase": at(window.phase, span)}
        columns = {"thread": owner, "site": window.site, "path": path, "phase": window.phase}
        keys["place"] = window.glossary.place_of_site[entries.site]
        return Tally.of(entries, window.units, keys | causes_of(window)), Sums(
            {name: column[work.row] for name, column in columns.items()} | {"loop": work.loop},
            ns=work.of(spans.dur_ns),
        )

    def _paths(self, window: Window, is_drawn: Column, parent: Column) -> Column:
        """Each span's nesting of names, or 0."""
        path, rows = np.zeros(len(parent), np.int32), np.flatnonzero(is_drawn)
        for level in nesting.rows_by(nesting.depths(parent)[rows]).values():
            key = (
                at(path, parent[rows[level]]).astype(np.int64) << 32
                | window.spans.label[rows[level]]
            )
            distinct, inverse = np.unique(key, return_inverse=True)
            names = (
                (one >> 32, _name(window.labels[one & 0xFFFFFFFF])) for one in distinct.tolist()
            )
            path[rows[level]] = np.array(list(map(self.paths.add, names)))[inverse]
        return path

    def finish(self, partial: tuple[Tally, Sums], skeleton: Skeleton) -> PathCosts:
        (tally, work), host = partial, []
        for row in tally.filled().rows():
            if row.path and (is_work(row.reason) or not self.has_python):
                host.append(self._cost(row, row.elapsed_ns))
            elif explains(row.reason):
                times = row.loop, row.ns, row.elapsed_ns
                library = skeleton.events.labels[row.library].name if row.library else None
                why = cause_name(row.reason, row.cause), library
                host.append(
                    PathCost(row.thread, row.site, [], None, *times, Reason(row.reason), *why)
                )
        return PathCosts(host, [self._cost(row, row.ns) for row in work.rows()])

    def _cost(self, row: Any, elapsed_ns: int) -> PathCost:
        names, index = [], row.path
        while index:
            index, name = self.paths[index]
            names.append(name)
        phase = Phase(row.phase).name.lower() if row.phase else None
        return PathCost(row.thread, row.site, names[::-1], phase, row.loop, row.ns, elapsed_ns)


def with_traced_waits(run: Run, costs: Iterable[PathCost]) -> Iterator[PathCost]:
    """An imported call does not say whether it ran, but one that awaits a thread did not."""
    for cost in costs:
        if cost.state == Reason.TRACED and run.glossary.sites[cost.site].awaits_thread:
            state = Reason.WAITING if run.events.is_main(cost.thread) else Reason.IDLE
            cost = cost._replace(state=state, reason=None)
        yield cost


def _name(label: Label) -> tuple[str, str]:
    is_step = label.traits & Trait.PROFILER_STEP
    return label.kind, PROFILER_STEP_NAME if is_step else plain_name(label.name)
