"""Finds the stretches of a tape that a question about some steps does not need.

The run's first steps always stay, since they say what is warm-up, and what is a rollout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapeline.events import Events, Label, Points, is_node, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import ALWAYS, EVER, NO_INTERVALS, Intervals
from tapeline.readers.tape.process import ProcessReader
from tapeline.schema.layout import ChunkKind
from tapeline.schema.steps import Sign

LEAST_SKIPPED = 500_000  # spans, as in docs/limits.md
# What is kept on each side. A device can be a thousand launches behind its host.
MARGIN_STEPS, MARGIN_SPANS = 5, 30_000
_STEPS_AHEAD = 64  # more for a loader's workers, which have batches ready
CALLS = Label(Kind.STEP_COUNT, Sign.MODEL_CALLS.count_name())


class Skipped(NamedTuple):
    """Of one process."""

    times: Intervals
    counts: Points  # of its steps, where the recorder has written none


def skipped_for(events: Events, readers: Sequence[ProcessReader], steps: slice) -> list[Skipped]:
    """For each process. It is empty if there is little to save, or if the steps are not there."""
    found, of_workers = {}, ALWAYS
    for reader in (one for one in readers if not events.processes[one.number].is_worker):
        loops, made_up = _counts_of(events, reader)
        if not loops:
            continue
        spans_in_step = reader.file.count(ChunkKind.SPANS) // max(map(len, loops)) + 1
        margin = max(MARGIN_STEPS, MARGIN_SPANS // spans_in_step)
        found[reader.number] = Skipped(_beside(loops, steps, margin), made_up)
        of_workers = of_workers.both(_beside(loops, steps, margin + _STEPS_AHEAD))
    every = [
        Skipped(of_workers if found and process.is_worker else NO_INTERVALS, Points.of())
        if (own := found.get(process.process)) is None
        else own
        for process in events.processes
    ]
    # The stretch before the steps, and the one after them, each have to be worth it.
    for is_last in (False, True):
        parts = [one.times.take((one.times.end == EVER) == is_last) for one in every]
        if sum(map(_spans_within, readers, parts)) < LEAST_SKIPPED:
            every = [
                one._replace(times=one.times.without(part))
                for one, part in zip(every, parts, strict=True)
            ]
    return every if any(len(one.times.start) for one in every) else []


def _counts_of(events: Events, reader: ProcessReader) -> tuple[list[Points], Points]:
    """Each loop's, by the surest sign of steps; and those of them that had to be made up."""
    labels, points = events.labels, Points.drained(list(reader.read_points()))
    points = points.take(points.time_ns >= events.processes[reader.number].horizon_ns)
    counts = points.take(labels.are(Kind.STEP_COUNT)[points.label])
    for sign in sorted(Sign, reverse=True):
        rows = nesting.rows_by(counts.label).items()
        if loops := [counts.take(mine) for label, mine in rows if sign.names(labels[label].name)]:
            return loops, Points.of()
    calls = points.take(labels.are(Kind.BATCH)[points.label])
    if not _are_steps(events, reader, calls):
        return [], Points.of()
    label = np.full(len(calls), labels.add(CALLS), np.int32)
    counts = calls.read_only(label=label, value=np.arange(len(calls), dtype=float))
    return [counts], counts


def _are_steps(events: Events, reader: ProcessReader, calls: Points) -> bool:
    """Plainly so if one thread calls one model, and nothing learns or was missed."""
    learns = events.labels.each(is_node).any()
    if learns or events.processes[reader.number].gaps or len(np.unique(calls.thread)) != 1:
        return False
    outermost = [0]
    for frame in events.frames[1:]:
        outermost.append(outermost[frame.caller] or frame.module)
    return len(set(outermost) - {0}) == 1


def _beside(loops: list[Points], steps: slice, margin: int) -> Intervals:
    """The time that has neither the first steps of a loop, nor the chosen ones."""
    needed, has_chosen = [], False
    for counts in loops:
        chosen = range(int(counts.value.max()) + 1)[steps]
        first = counts.value.min()
        needed.append(Intervals.of(-EVER, _until(counts, first + margin)))
        if not chosen:
            continue
        has_chosen, (lowest, highest) = True, sorted((chosen[0], chosen[-1]))
        # The model counts from the end by the last step that it has.
        is_from_end = any(one is not None and one < 0 for one in (steps.start, steps.stop))
        since = counts.time_ns[counts.value >= lowest - margin].min()
        until = EVER if is_from_end else _until(counts, highest + 1 + margin)
        needed.append(Intervals.of(int(since), max(until, int(since))))
    return ALWAYS.without(Intervals.all_of(needed)) if has_chosen else NO_INTERVALS


def _until(counts: Points, number: float) -> int:
    if number >= counts.value.max():
        return EVER
    return int(counts.time_ns[counts.value <= number].max(initial=counts.time_ns.min())) + 1


def _spans_within(reader: ProcessReader, times: Intervals) -> int:
    file, count = reader.file, 0
    for lane in file.lanes(ChunkKind.SPANS):
        _, last, counts = file.ranges(ChunkKind.SPANS, lane).T
        count += int(counts[times.index_of(reader.clock.ns(last)) >= 0].sum())
    return count
