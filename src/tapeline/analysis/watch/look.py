"""Analyses a stretch of a run in full, by asking for its summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.analysis.problems import Problem
from tapeline.analysis.ranks import ranks_of
from tapeline.analysis.scope import Scope, scopes
from tapeline.analysis.summary import summarize
from tapeline.analysis.time.kinds import own_parts
from tapeline.analysis.time.timed import steps_like
from tapeline.analysis.watch.rows import RecentStep, Stretch, Tensors
from tapeline.events import NONE
from tapeline.events.sums import totals_by
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window

_RECENT_STEPS = 5


class Look(NamedTuple):
    stretch: Stretch
    findings: list[Finding]
    health: list[Problem]


@dataclass(frozen=True)
class _AliveAtTheEnd(Reduction[dict[int, int], dict[str, int]]):
    """The bytes on each device."""

    needs = Need.BLOCKS

    def reduce(self, window: Window) -> dict[int, int]:
        blocks, end_ns = window.blocks, window.skeleton.times.end.max(initial=0)
        is_alive = (blocks.made_ns < end_ns) & (
            (blocks.freed_ns == NONE) | (blocks.freed_ns >= end_ns)
        )
        return totals_by(blocks.device[is_alive], blocks.bytes[is_alive])

    def merge(self, earlier: dict[int, int], later: dict[int, int]) -> dict[int, int]:
        return later

    def finish(self, partial: dict[int, int], skeleton: Skeleton) -> dict[str, int]:
        return {skeleton.events.devices[device]: size for device, size in partial.items()}


def look_at(
    run: Run, numbers: Sequence[int], is_whole_run: bool, knows_steps: Sequence[bool]
) -> Look:
    """By process: its number in the whole trace, and whether its steps have their own."""
    summary, scope = summarize(run, [_AliveAtTheEnd()]), scopes(run)[0]
    has_step = summary.steps is not None
    recent = _recent_steps(run, scope, knows_steps[scope.process]) if has_step else []
    steps = _numbers_of(run, scope) if has_step and knows_steps[scope.process] else [None]
    if knows_steps[scope.process] and (timed := steps_like(run, scope)):
        steps = timed.number.tolist()
    tensors = [
        Tensors(
            numbers[peak.process],
            peak.device,
            run.result(_AliveAtTheEnd(), peak.process).get(peak.device, 0),
            peak.bytes,
        )
        for peak in peaks_of(run)
    ]
    stretch = Stretch(
        process=numbers[summary.process],
        dur_ns=summary.dur_ns,
        age_ns=0,
        is_whole_run=is_whole_run,
        first_step=steps[0],
        last_step=steps[-1],
        step=summary.steps.kinds[0] if summary.steps else None,
        per_step=summary.per_step,
        recent_steps=recent,
        lines=summary.lines,
        modules=summary.modules,
        tensors=tensors,
        ranks=ranks_of(run).ranks if len(ranks_in(run.events)) > 1 else [],
    )
    findings = [
        one if one.process is None else replace(one, process=numbers[one.process])
        for one in summary.findings
    ]
    health = [replace(one, processes=[numbers[n] for n in one.processes]) for one in summary.health]
    return Look(stretch, findings, health)


def _numbers_of(run: Run, scope: Scope) -> list[int | None]:
    assert scope.series
    return run.skeleton(scope.process).units.number[scope.series.units].tolist()


def _recent_steps(run: Run, scope: Scope, knows_steps: bool) -> list[RecentStep]:
    parts = {part: np.round(ns).astype(np.int64) for part, ns in own_parts(run, scope).items()}
    numbers, found = _numbers_of(run, scope), []
    for row in range(scope.count)[-_RECENT_STEPS:]:
        parts_ns = {part: int(ns[row]) for part, ns in parts.items()}
        found.append(
            RecentStep(numbers[row] if knows_steps else None, sum(parts_ns.values()), parts_ns)
        )
    return found
