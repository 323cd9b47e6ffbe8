"""Finds the stretches in which a recording with `every` kept only times and samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tapeline.events import NONE, Column, Events, Health, Points, Process, Samples, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import ALWAYS, EVER, Intervals
from tapeline.schema.health import HealthCode
from tapeline.schema.steps import DETAIL_NAMES

_NOTHING_SKIPPED = (
    "Too few steps were counted to skip any, so all is recorded in full. If the program has steps, "
    "call tapeline.step() at the end of each."
)


def intervals_of(gaps: Sequence[tuple[int, int]]) -> Intervals:
    return Intervals.merged(*np.array(gaps, np.int64).reshape(-1, 2).T)


def without_timed_gaps(process: Process) -> Process:
    """With only the gaps of which nothing is known."""
    timed = set(process.timed_gaps)
    return replace(process, gaps=[one for one in process.gaps if one not in timed], timed_gaps=[])


def are_only_timed(events: Events, samples: Samples) -> Column:
    """Whether each was taken while no operator was recorded."""
    found = np.zeros(len(samples), bool)
    for thread, rows in nesting.rows_by(samples.thread).items():
        gaps = events.processes[events.threads[thread].process].timed_gaps
        found[rows] = intervals_of(gaps).index_of(samples.time_ns[rows]) != NONE
    return found


def add_timed_gaps(events: Events) -> None:
    """For a reader to call last. They are gaps like any other, but that steps are known in them."""
    if not (processes := [one for one in events.processes if one.every]):
        return
    labels, points = events.labels, events.points
    names = {one: labels[one].name for one in np.flatnonzero(labels.are(Kind.STEP_COUNT)).tolist()}
    turns = points.take(np.isin(points.label, [n for n in names if names[n] in DETAIL_NAMES]))
    turns = turns.take(np.argsort(turns.time_ns, kind="stable"))
    to_times = np.isin(turns.label, [n for n in names if names[n] == DETAIL_NAMES[False]])
    rows_of = nesting.rows_by(np.array([one.process for one in events.threads], int)[turns.thread])
    for process in processes:
        rows = rows_of[process.process]
        process.timed_gaps = _timed(process, turns.take(rows), to_times[rows]).pairs
        process.gaps = sorted(process.gaps + process.timed_gaps)
        if process.timed_gaps and not process.is_worker:
            message = (
                f"One step in {process.every:,} is recorded in full. The others have only their "
                "times and samples, and are left out of totals, comparisons and tensor memory."
            )
            events.health.append(Health(process.process, HealthCode.EVERY, 1, message))
    if not any(one.gaps or one.state == "live" for one in processes):
        events.health.append(Health(processes[0].process, HealthCode.EVERY, 1, _NOTHING_SKIPPED))


def _timed(process: Process, turns: Points, to_times: Column) -> Intervals:
    """Each turn speaks for the time up to its neighbours, but not across another gap."""
    kept = ALWAYS.without(intervals_of(process.gaps))
    kept = kept.between(process.start_ns, process.end_ns)
    stretch = kept.start.searchsorted(turns.time_ns, "right") - 1
    since, until = (nesting.at(edge, stretch) for edge in kept)
    since = np.maximum(since, np.append(-EVER, turns.time_ns[:-1]))
    until = np.minimum(until, np.append(turns.time_ns[1:], EVER))
    start = np.where(turns.value != 0, since, turns.time_ns)
    end = np.where(to_times, until, turns.time_ns)
    return Intervals.merged(start[end > start], end[end > start]).both(kept)
