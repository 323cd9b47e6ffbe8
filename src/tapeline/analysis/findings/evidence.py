"""What the rules look at, and what they give."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.analysis.lines import CodeTime, time_by_line
from tapeline.analysis.scope import Scope
from tapeline.trace.events import NONE, Column
from tapeline.trace.structure import Phase
from tapeline.trace.tables import Tables

Place = tuple[str | None, int | None]


@dataclass(frozen=True)
class Finding:
    code: str
    file: str | None
    line: int | None
    cost_ns: int | None  # per step
    cost_bytes: int | None
    message: str


# A finding, and its cost as a share of the step or of the peak, for ranking.
Ranked = tuple[float, Finding]


class Evidence:
    def __init__(self, tables: Tables, scope: Scope) -> None:
        self.tables, self.scope = tables, scope
        self.each_step = "per step" if scope.loop else "in all"

    @cached_property
    def lines(self) -> list[CodeTime]:
        return time_by_line(self.tables, self.scope)

    @cached_property
    def data_by_step(self) -> Column:
        waits = self.tables.steps.ranges(self.scope.process, Phase.DATA, self.scope.thread)
        return waits.within(self.scope.times)

    @property
    def data_ns(self) -> int:
        return int(self.data_by_step.mean())

    @cached_property
    def _batches(self) -> tuple[Column, Column]:
        spans, process_of = self.tables.events.spans, self.tables.structure.process_of_thread
        made, awaited = self.tables.batch_links
        is_ours = process_of[spans.thread[awaited]] == self.scope.process
        is_ours &= self.scope.times.index_of(spans.start_ns[awaited]) != NONE
        return made[is_ours], awaited[is_ours]

    @property
    def data_comes_from_workers(self) -> bool:
        receiving = self.tables.events.spans.dur_ns[self._batches[1]].sum()
        return bool(receiving > self.data_by_step.sum() / 2)

    @cached_property
    def workers(self) -> list[int]:
        """The processes whose batches were not ready when the loop asked for them."""
        spans, process_of = self.tables.events.spans, self.tables.structure.process_of_thread
        made, awaited = self._batches
        late_ns = (spans.end_ns(made) - spans.start_ns[awaited]).clip(0)
        by_step = np.bincount(self.scope.times.index_of(spans.start_ns[awaited]), late_ns)
        is_usual = np.count_nonzero(by_step) >= self.scope.count / 8
        if not is_usual or late_ns.sum() < self.scope.step_ns / 10 * self.scope.count:
            return []
        return [int(process) for process in np.unique(process_of[spans.thread[made[late_ns > 0]]])]

    @property
    def busy_ns(self) -> int:
        """The step, less any time in which it only waits for workers."""
        return max(1, self.scope.step_ns - self.data_ns * bool(self.workers))

    def costliest(self, query: str, **parameters: object) -> tuple[Place, int]:
        """The line with the most of `ns`, from a query that gives `site` and `ns`."""
        rows = self.tables.rows(
            f"""select file, line, sum(ns) as total from ({query}) join _sites using (site)
            where file is not null group by all order by total desc, file, line limit 1""",
            **parameters,
        )
        return ((rows[0][0], rows[0][1]), rows[0][2]) if rows else ((None, None), 0)

    def compute_finding(self, code: str, place: Place, cost_ns: float, message: str) -> Ranked:
        """For time that the loop itself spends. Saving it only lengthens a wait for workers."""
        share = cost_ns / self.scope.step_ns
        if self.workers:
            message += " The wait for data hides this: it saves nothing until that is fixed."
            share, cost_ns = share / 100, 0
        return share, Finding(code, *place, round(cost_ns), None, message)
