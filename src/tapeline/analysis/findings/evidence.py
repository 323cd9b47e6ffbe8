"""What the rules look at, and what they give."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline, work_of
from tapeline.analysis.device.stalls import Stalls, idle_after, stalls_of
from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.scope import Scope
from tapeline.analysis.time.lines import CodeTime, time_by_line
from tapeline.analysis.time.modules import paths_down_to
from tapeline.events import NONE, Column
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables

Place = tuple[str | None, int | None]
Layer = tuple[str | None, str | None]  # model, path


@dataclass(frozen=True)
class Finding:
    code: FindingCode
    file: str | None
    line: int | None
    cost_ns: int | None  # per step
    cost_bytes: int | None
    message: str
    model: str | None = None  # with the module, the layer that it is about
    module: str | None = None


# A finding, and its cost as a share of the step or of the peak, for ranking.
Ranked = tuple[float, Finding]


class Evidence:
    """What is known about one process's steps, worked out once for all the rules."""

    def __init__(self, tables: Tables, scope: Scope) -> None:
        self.tables, self.scope = tables, scope
        self.each_step = "per step" if scope.loop else "in all"

    @cached_property
    def lines(self) -> list[CodeTime]:
        return time_by_line(self.tables, self.scope)

    @cached_property
    def device(self) -> DeviceTimeline | None:
        """All the process's devices as one, if its steps give them work."""
        work = work_of(self.tables, self.scope.process)
        timeline = DeviceTimeline(self.tables, self.scope, work) if len(work) else None
        return timeline if timeline and (timeline.steps or not self.scope.loop) else None

    @cached_property
    def step_ns(self) -> int:
        """Until its device work is done too."""
        device = self.device
        return max(1, device.windows.ns // device.count) if device else self.scope.step_ns

    @cached_property
    def _all_stalls(self) -> Stalls:
        assert self.device
        return stalls_of(self.tables, self.scope, self.device)

    @cached_property
    def stalls(self) -> Stalls:
        """Those in the steps; or, with no steps, those that some launch follows."""
        assert self.device
        stalls = self._all_stalls
        if self.scope.loop:
            return stalls.take(self.scope.times.index_of(stalls.start) != NONE)
        return stalls.take(stalls.start <= self.device.launch_ns.max())

    @cached_property
    def stalled_idle_ns(self) -> int:
        """Over all steps. The first one's idleness may follow from a wait during warm-up."""
        assert self.device
        waited = int((self.stalls.end - self.stalls.start).sum())
        return min(idle_after(self._all_stalls, self.device), waited)

    def exposed(self, host_ns: float) -> float:
        """What removing this much host time would save a step. A busy device hides the rest."""
        if not (device := self.device):
            return host_ns
        # Without steps, the host also runs before the device's first work and after its last.
        outside = 0 if device.steps else max(0, self.scope.step_ns - self.step_ns)
        return min(host_ns, device.starved.ns / device.count + outside)

    @cached_property
    def data_by_step(self) -> Column:
        waits = self.tables.steps.ranges(self.scope.process, Phase.DATA, self.scope.thread)
        return waits.within(self.scope.times)

    @property
    def data_ns(self) -> int:
        return int(self.data_by_step.sum()) // self.scope.count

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
        return max(1, max(self.step_ns, self.scope.step_ns) - self._worker_wait_ns)

    @property
    def _worker_wait_ns(self) -> int:
        wait = round(self.exposed(self.data_ns)) if self.workers else 0
        return wait if not self.device or wait >= 0.1 * self.step_ns else 0

    def costliest(self, query: str, **parameters: object) -> tuple[Place, int]:
        """The line with the most of `ns`, from a query that gives `site` and `ns`."""
        rows = self.tables.rows(
            f"""select file, line, sum(ns) as total from ({query}) join _sites using (site)
            where file is not null group by all order by total desc, file, line limit 1""",
            **parameters,
        )
        return ((rows[0][0], rows[0][1]), rows[0][2]) if rows else ((None, None), 0)

    def places(self, sites: Counter[int]) -> list[Place]:
        """The user's lines at these sites, with the most time first."""
        found: Counter[Place] = Counter()
        for site, ns in sites.items():
            found[self._place(site)] += ns
        return [place for place, _ in found.most_common() if place[0] is not None]

    def is_at(self, place: Place, sites: Column) -> Column:
        return np.isin(sites, [s for s in np.unique(sites).tolist() if self._place(s) == place])

    def _place(self, site: int) -> Place:
        own = self.tables.structure.sites[site].own
        frame = self.tables.events.frames[own]
        return (frame.file, frame.line) if own else (None, None)

    def layer(self, sites: Counter[int]) -> Layer:
        """The innermost module that has over half of the time at these sites."""
        found: Counter[tuple[str, str]] = Counter()
        for site, ns in sites.items():
            if index := self.tables.structure.sites[site].module:
                model, path, _ = self.tables.events.modules[index]
                found.update({(model, above): ns for above in paths_down_to(path)})
        most = [layer for layer, ns in found.items() if 2 * ns > sites.total()]
        return max(most, key=lambda layer: len(layer[1])) if most else (None, None)

    def compute_finding(
        self,
        code: FindingCode,
        place: Place,
        cost_ns: float,
        message: str,
        layer: Layer = (None, None),
    ) -> Ranked:
        """For time that the loop itself spends. Saving it only lengthens a wait for workers."""
        share = cost_ns / max(self.step_ns, self.scope.step_ns)
        if self._worker_wait_ns:
            message += " The wait for data hides this: it saves nothing until that is fixed."
            share, cost_ns = share / 100, 0
        return share, Finding(code, *place, round(cost_ns), None, message, *layer)
