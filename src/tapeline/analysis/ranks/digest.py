"""Reduces one rank to the little that comparing it with the others takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tapeline.analysis.ranks.rank_time import RankTime, Spot, spot_of
from tapeline.analysis.time.lines import source_line
from tapeline.analysis.time.step_parts import PartsOfUnits, asides_in_steps, parts_of
from tapeline.events import Column, Health, Pool, Process
from tapeline.events.identity import moved
from tapeline.events.nesting import Intervals
from tapeline.model.account.entries import PARTS
from tapeline.model.job.calls import Calls, Exchanges, Log
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Reduction, Run
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Stage

_MOST_PLACES = 300


@dataclass
class RankDigest:
    """What is kept of one rank: its collectives, its steps, and its costliest places."""

    log: Log
    call_places: list[Spot]
    call_place: Column  # of each call
    exchange_place: Column
    step_numbers: Column  # all that it has
    window: Intervals  # its counted steps, or else one stretch; nothing if none is selected
    parts_ns: dict[str, int]  # in the mean step
    idle: Intervals  # when, within the window, it communicated and did nothing else
    costs: dict[Spot, int]  # the rest of its time in the window
    lines: dict[Spot, tuple[str, str | None]]  # function and source
    health: list[Health]

    @property
    def process(self) -> Process:
        return self.log.process

    @property
    def has_steps(self) -> bool:
        return bool(len(self.step_numbers))

    @property
    def window_ns(self) -> int:
        return max(1, self.window.ns)

    def move(self, ns: int) -> None:
        """Each file was read from a time 0 of its own."""
        calls, exchanges = self.log.calls, self.log.exchanges.moved(ns)
        calls = calls.read_only(start_ns=calls.start_ns + ns, end_ns=calls.end_ns + ns)
        process = moved(self.process, ns)
        self.log = replace(self.log, process=process, calls=calls, exchanges=exchanges)
        self.window, self.idle = (Intervals(a + ns, b + ns) for a, b in (self.window, self.idle))


def digests_in_steps(steps: str | None, run: Run) -> list[RankDigest]:
    return digests_of(run if steps is None else run.only(Selection(steps)))


def digests_of(run: Run) -> list[RankDigest]:
    ranks = [process.process for process in ranks_in(run.events)]
    run.gather_each({process: rank_reductions(run, process) for process in ranks})
    return [_digest(run, process) for process in ranks]


def rank_reductions(run: Run, process: int) -> list[Reduction[Any, Any]]:
    """What a digest of this process takes."""
    if run.events.processes[process].rank is None:
        return []
    return [PartsOfUnits(), RankTime.of(run, process)]


def _digest(run: Run, process: int) -> RankDigest:
    skeleton, reduction = run.skeleton(process), RankTime.of(run, process)
    idle, costs, functions = run.result(reduction, process)
    kept = dict(sorted(costs.items(), key=lambda item: (-item[1], str(item[0])))[:_MOST_PLACES])
    spots: Pool[Spot] = Pool()

    def places_of(calls: Calls | Exchanges) -> Column:
        sites, site = np.unique(calls.site, return_inverse=True)
        found = [spots.add(spot_of(run.glossary.place(one))) for one in sites.tolist()]
        return np.array(found, np.int32)[site]

    places = places_of(skeleton.log.calls), places_of(skeleton.log.exchanges)
    return RankDigest(
        skeleton.log,
        list(spots),
        *places,
        step_numbers=np.concatenate([np.zeros(0, int), *(one.numbers for one in skeleton.loops)]),
        window=reduction.times,
        parts_ns=_mean_parts(run, skeleton),
        idle=idle,
        costs=kept,
        lines={
            spot: (functions[spot], _source(run.events.sources, spot)) for spot in kept if spot.file
        },
        health=[row for row in run.events.health if row.process == process],
    )


def _mean_parts(run: Run, skeleton: Skeleton) -> dict[str, int]:
    """With what the steps have beside their own work: the others wait while one rank evaluates."""
    if not (loop := skeleton.main_loop):
        return {}
    parts, units = parts_of(run, loop), skeleton.units
    found = {part: round(parts[part][loop.is_counted].mean()) for part in PARTS}
    for stage in map(Stage, np.unique(units.asides.stage).tolist()):
        if ns := round(asides_in_steps(units, stage)[units.rows_of(loop)][loop.is_counted].mean()):
            found[stage.name.lower()] = found.get(stage.name.lower(), 0) + ns
    return found


def _source(sources: Mapping[str, str], spot: Spot) -> str | None:
    return (source_line(sources, spot.file or "", spot.line or 0) or "").strip()[:200] or None
