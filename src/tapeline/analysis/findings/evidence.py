"""What the rules look at, and what they give."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline, Gaps, HostBeforeLaunches, HostTime
from tapeline.analysis.device.stalls import idle_after, stalls_of
from tapeline.analysis.device.work import Stalls, device_of
from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.scope import Scope
from tapeline.analysis.time.cores import CoreUse, core_use
from tapeline.analysis.time.costs import Costs, TimeCost, costs_of
from tapeline.analysis.time.kinds import kind_time
from tapeline.analysis.time.modules import paths_down_to
from tapeline.analysis.time.step_parts import parts_in
from tapeline.events import NONE, Column
from tapeline.events.sums import totals_by
from tapeline.model.batches import Handovers, batch_links
from tapeline.model.calls import ModelCalls
from tapeline.model.glossary import Place
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Run
from tapeline.model.units import MAIN_LOOP
from tapeline.schema.layout import SampleReason
from tapeline.units import unit_noun

STARVED = 0.15  # of a step; from here on, the wait for a core is the first thing to say
_LEAST_NS = 5_000_000  # over all steps

Location = tuple[str | None, int | None]  # file, line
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
    process: int | None = None
    rank: int | None = None


# A finding, and its cost as a share of the step or of the peak, for ranking.
Ranked = tuple[float, Finding]


def location_of(place: Place) -> Location:
    return (place.line.file, place.line.line) if place.line else (None, None)


def costliest(times: Iterable[tuple[Place, float]]) -> list[Location]:
    """The user's lines at these places, with the most time first."""
    found: defaultdict[Location, float] = defaultdict(float)
    for place, ns in times:
        if place.line:
            found[location_of(place)] += ns
    return sorted(found, key=lambda location: (-found[location], location))


def worst(times: Iterable[tuple[Place, float]]) -> Location:
    return next(iter(costliest(times)), (None, None))


def worst_of(costs: Costs, is_chosen: Callable[[TimeCost], bool]) -> Location:
    return worst((row.place, row.ns) for row in costs.time if is_chosen(row))


def layer_of(times: Counter[Place]) -> Layer:
    """The innermost module that has over half of the time at these places."""
    found: Counter[tuple[str, str]] = Counter()
    for place, ns in times.items():
        if layer := place.layer:
            found.update({(layer.model, above): ns for above in paths_down_to(layer.path)})
    most = [layer for layer, ns in found.items() if 2 * ns > times.total()]
    return max(most, key=lambda layer: len(layer[1])) if most else (None, None)


Batches = tuple[Handovers, Handovers]  # workers' fetches, and row for row the waits for them


def batches_of(run: Run) -> Batches:
    every = Handovers.joined(
        [
            skeleton.landmarks.handovers
            for skeleton in map(run.skeleton, range(len(run.events.processes)))
        ]
    )
    return batch_links(run.events, every)


class Evidence:
    """What is known about one loop's steps, worked out once for all the rules."""

    def __init__(self, run: Run, scope: Scope, batches: Batches, weight: float = 1) -> None:
        """`weight` is the scope's share of all that its thread does in a loop."""
        self.weight, self.claimed_idle_ns = weight, 0.0  # of a device, per step
        self.run, self.events, self.scope, self._all_batches = run, run.events, scope, batches
        self.skeleton = run.skeleton(scope.process)
        self.each_step = f"per {unit_noun(scope.series.kind)}" if scope.series else "in all"
        self.each_step += " between the models' steps" * bool(scope.stage)

    @cached_property
    def costs(self) -> Costs:
        return costs_of(self.run, self.scope)

    @cached_property
    def left(self) -> list[TimeCost]:
        """The time that no finding has claimed yet. A wait for a core is no line's fault."""
        return [
            row if row.is_sample else row._replace(ns=round(row.ns * self.had_core))
            for row in self.costs.time
            if row.cause != SampleReason.STARVED
            and not row.place.in_import
            and (self.scope.series or row.thread == self.scope.thread)
        ]

    def each(self, rows: Iterable[TimeCost]) -> float:
        """Their time per step."""
        return sum(row.ns for row in rows) / self.scope.count

    def claim(self, rows: Iterable[TimeCost]) -> None:
        taken = set(map(id, rows))
        self.left[:] = [row for row in self.left if id(row) not in taken]

    @cached_property
    def cores(self) -> CoreUse | None:
        return None if self.scope.stage else core_use(self.run, self.scope)

    @property
    def is_starved(self) -> bool:
        return self._starved_ns >= STARVED * self.scope.step_ns

    @property
    def had_core(self) -> float:
        """The share of the step."""
        return 1 - self._starved_ns / self.scope.step_ns

    @property
    def _starved_ns(self) -> int:
        return self.cores.starved_ns if self.cores else 0

    @property
    def is_distorted(self) -> bool:
        """With too few cores an operator's threads wait for one another, and brief ones most."""
        pool = self.skeleton.process.torch_threads
        return self.is_starved and not (pool and pool.threads == 1)

    def matters(self, ns: float, least_share: float, steps: int = 0) -> bool:
        """Whether saving this much of each step is worth a finding. By default, of the scope's."""
        share = ns / self.busy_ns * (1 if self.scope.index == MAIN_LOOP else self.weight)
        least_share *= 1.5 if self.is_distorted else 1.25 if self.is_starved else 1
        return share >= least_share and ns * (steps or self.scope.count) >= _LEAST_NS

    @cached_property
    def calls(self) -> ModelCalls:
        calls = self.skeleton.calls
        is_in = self.scope.times.index_of(calls.start_ns) != NONE
        return calls.take(is_in & (calls.thread == self.scope.thread))

    @cached_property
    def device(self) -> DeviceTimeline | None:
        """All the process's devices as one, if its steps give them work."""
        work = device_of(self.run, self.scope.process).work
        timeline = DeviceTimeline(work, self.scope, self.skeleton.process) if len(work) else None
        return timeline if timeline and (timeline.has_steps or not self.scope.series) else None

    def host_before(self, gaps: Gaps) -> HostTime:
        return self.run.result(HostBeforeLaunches(gaps, self.scope.thread), self.scope.process)

    def by_place(self, sites: Column, ns: Column) -> Counter[Place]:
        glossary = self.run.glossary
        totals = totals_by(glossary.place_of_site[sites], ns)
        return Counter({glossary.places[index]: total for index, total in totals.items()})

    @cached_property
    def step_ns(self) -> int:
        """Until its device work is done too."""
        device = self.device
        return max(1, device.times.ns // device.count) if device else self.host_step_ns

    @cached_property
    def host_step_ns(self) -> int:
        """Without what recording cost."""
        if not self.scope.series:
            return self.scope.step_ns
        return max(1, kind_time(self.run, self.scope, None).mean_ns)

    @cached_property
    def _all_stalls(self) -> Stalls:
        return stalls_of(self.events, device_of(self.run, self.scope.process), self.scope)

    @cached_property
    def stalls(self) -> Stalls:
        """Those in the steps; or, with no steps, those that some launch follows."""
        assert self.device
        stalls = self._all_stalls
        if self.scope.series:
            return stalls.take(self.scope.times.index_of(stalls.start_ns) != NONE)
        return stalls.take(stalls.start_ns <= self.device.work.launch_ns.max())

    @cached_property
    def stalled_idle_ns(self) -> int:
        """Over all steps. The first one's idleness may follow from a wait during warm-up."""
        assert self.device
        waited = int((self.stalls.end_ns - self.stalls.start_ns).sum())
        return min(idle_after(self._all_stalls, self.device), waited)

    def exposed(self, host_ns: float) -> float:
        """What removing this much host time would save a step. A busy device hides the rest."""
        if not (device := self.device):
            return host_ns
        # Without steps, the host also runs before the device's first work and after its last.
        outside = 0 if device.has_steps else max(0, self.scope.step_ns - self.step_ns)
        return min(
            host_ns, max(0, device.starved.ns / device.count + outside - self.claimed_idle_ns)
        )

    @cached_property
    def data_by_step(self) -> Column:
        if self.scope.series:
            return parts_in(self.run, self.scope)["data"]
        fetches = self.skeleton.landmarks.times(Landmark.FETCH, self.scope.thread)
        return self.scope.by_unit(fetches.within(self.scope.times))

    @property
    def data_ns(self) -> int:
        return int(self.data_by_step.sum()) // self.scope.count

    @cached_property
    def _batches(self) -> Batches:
        made, awaited = self._all_batches
        is_ours = self.run.glossary.process_of_thread[awaited.thread] == self.scope.process
        is_ours &= self.scope.times.index_of(awaited.start_ns) != NONE
        return made.take(is_ours), awaited.take(is_ours)

    @property
    def data_comes_from_workers(self) -> bool:
        awaited = self._batches[1]
        return bool((awaited.end_ns - awaited.start_ns).sum() > self.data_by_step.sum() / 2)

    @cached_property
    def workers(self) -> list[int]:
        """The processes whose batches were not ready when the loop asked for them."""
        made, awaited = self._batches
        # Until its first fetch a worker is starting, which no line of the dataset makes slower.
        since_ns, first = awaited.start_ns.copy(), np.unique(made.thread, return_index=True)[1]
        is_first = made.start_ns[first] <= self._first_fetches(made.thread[first])
        since_ns[first[is_first]] = np.maximum(since_ns, made.start_ns)[first[is_first]]
        late_ns = (made.end_ns - since_ns).clip(0)
        by_step = np.bincount(self.scope.extents.index_of(awaited.start_ns), late_ns)
        is_usual = np.count_nonzero(by_step) >= self.scope.count / 8
        if not is_usual or late_ns.sum() < self.scope.step_ns / 10 * self.scope.count:
            return []
        return sorted(set(self.run.glossary.process_of_thread[made.thread[late_ns > 0]].tolist()))

    def _first_fetches(self, threads: Column) -> Column:
        made = self._all_batches[0]
        return np.array([made.start_ns[made.thread == one].min() for one in threads], np.int64)

    @property
    def busy_ns(self) -> int:
        """The step, less the time in which it only waits for workers or for a core."""
        lost_ns = self._worker_wait_ns + (0 if self.device else self._starved_ns)
        return max(1, self.step_ns // 20, max(self.step_ns, self.host_step_ns) - lost_ns)

    @cached_property
    def _worker_wait_ns(self) -> int:
        wait = round(self.exposed(self.data_ns)) if self.workers else 0
        return wait if not self.device or wait >= 0.1 * self.step_ns else 0

    def host_finding(
        self,
        code: FindingCode,
        location: Location,
        rows: Iterable[TimeCost],
        cost_ns: float,
        message: str,
    ) -> Ranked:
        """Claims the rows, and the idle time of a device that they cause."""
        self.claim(rows)
        self.claimed_idle_ns += cost_ns
        return self.compute_finding(code, location, cost_ns, message)

    def compute_finding(
        self,
        code: FindingCode,
        location: Location,
        cost_ns: float,
        message: str,
        layer: Layer = (None, None),
    ) -> Ranked:
        """For time that the loop itself spends. Saving it only lengthens a wait for workers."""
        cost_ns = min(cost_ns, self.busy_ns)
        share = min(cost_ns / max(self.step_ns, self.host_step_ns), 0.99)
        if self._worker_wait_ns:
            message += " The wait for data hides this: it saves nothing until that is fixed."
            share, cost_ns = share / 100, 0
        return share, Finding(code, *location, round(cost_ns), None, message, *layer)
