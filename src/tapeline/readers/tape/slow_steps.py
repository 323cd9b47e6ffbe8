"""Adds the events of the slow steps that a ring has kept to those from its horizon on.

Each step was copied on its own. So what reaches into several of them, or past the horizon, is in
the file several times: a span around the loop, or a tensor that lives on.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tapeline.events import NONE, Column, SpanFlag
from tapeline.events.nesting import Intervals
from tapeline.readers.tape.chunks import RESTATED_LANE, Chunk
from tapeline.readers.tape.file import (
    FLAG_SHIFT,
    RECORDS,
    TapeFile,
    first_ticks,
    joined_records,
    last_ticks,
)
from tapeline.readers.tape.history import SlowStep
from tapeline.schema.layout import ChunkKind

_WITHIN_A_STEP = (
    *(ChunkKind.SPANS, ChunkKind.POINTS, ChunkKind.SAMPLES),
    *(ChunkKind.ALLOCATIONS, ChunkKind.FREES, ChunkKind.CORE_USE),
)


def add_slow_steps(file: TapeFile, steps: Sequence[SlowStep]) -> list[tuple[int, int]]:
    """Returns the ticks that each of them adds, which do not overlap: two loops' steps may."""
    ends = np.maximum.accumulate([min(step.end, file.horizon) for step in steps])
    own = Intervals(np.maximum([step.start for step in steps], np.append(0, ends[:-1])), ends)
    own = Intervals(np.minimum(own.start, own.end), own.end)
    crossing = _crossing_spans(file, steps, own)
    alive, frees = _lasting_allocations(file, steps, own)

    for step, since in reversed(list(zip(steps, own.start.tolist(), strict=True))):
        for section in reversed(step.sections):
            if section.kind in _WITHIN_A_STEP and section.lane != RESTATED_LANE:
                file.add_earlier(section, functools.partial(_own_records, file, section, since))
    for lane, spans in crossing.items():
        file.add_records(ChunkKind.SPANS, lane, spans)
    file.add_records(ChunkKind.ALLOCATIONS, RESTATED_LANE, alive, replaces=True)
    file.add_records(ChunkKind.FREES, RESTATED_LANE, frees)
    return [one for one in zip(*(edge.tolist() for edge in own), strict=True) if one[0] < one[1]]


def _own_records(file: TapeFile, section: Chunk, since: int) -> Column:
    records = file.read(ChunkKind(section.kind), [section])
    is_own = (first_ticks(records) >= since) & (last_ticks(records) < file.horizon)
    return records if is_own.all() else records.compress(is_own)


def _crossing_spans(file: TapeFile, steps: Sequence[SlowStep], own: Intervals) -> dict[int, Column]:
    """By lane, and each as it was seen last. None is in a step's own spans, or past the horizon."""
    sections = defaultdict(list)
    for section in (one for step in steps for one in step.sections):
        if section.kind == ChunkKind.CROSSING_SPANS:
            sections[section.lane].append(section)
    found = {}
    for lane, parts in sections.items():
        spans = file.read(ChunkKind.SPANS, parts)
        is_open = spans["flags_and_covered"] >> np.uint64(FLAG_SHIFT) & SpanFlag.UNFINISHED.value
        spans = spans[np.lexsort((-spans["duration"], is_open))]
        spans = spans[np.unique(spans["start"], return_index=True)[1]]
        step = own.index_of(spans["start"])
        is_inside = (step != NONE) & (step == own.index_of(last_ticks(spans)))
        is_inside &= last_ticks(spans) < np.array([one.end for one in steps])[step]
        found[lane] = spans[~is_inside & ~_are_past_horizon(file, lane, spans["start"])]
    return found


def _are_past_horizon(file: TapeFile, lane: int, starts: Column) -> Column:
    """Whether the spans with these starts, which are in order, are among the ring's own."""
    first, _, _ = file.ranges(ChunkKind.SPANS, lane).T
    found = np.zeros(len(starts), bool)
    for chunk in np.flatnonzero(first <= starts[-1]).tolist() if len(starts) else ():
        found |= np.isin(starts, file.records(ChunkKind.SPANS, lane, [chunk])["start"])
    slots = file.open_spans.get(lane)
    return found if slots is None else found | np.isin(starts, slots["start"])


def _lasting_allocations(
    file: TapeFile, steps: Sequence[SlowStep], own: Intervals
) -> tuple[Column, Column]:
    """Those that were made outside the steps, once each; and frees for those that went unseen.

    What is gone by the next step that is known ends with the last one that had it, as at a pause.
    """
    kind = ChunkKind.ALLOCATIONS
    sections = [[one for one in step.sections if one.kind == kind] for step in steps]
    alive = [
        file.read(kind, [one for one in mine if one.lane == RESTATED_LANE]) for mine in sections
    ]
    alive.append(file.records(kind, RESTATED_LANE))
    frees = [np.zeros(0, RECORDS[ChunkKind.FREES])]
    next_starts = [*(step.start for step in steps[1:]), file.horizon]
    for mine, end, next_start, later in zip(sections, own.end, next_starts, alive[1:], strict=True):
        if end < next_start:
            used = [np.unique(file.read(kind, [one])["address"]) for one in mine]
            addresses = np.concatenate([frees[0]["address"], *used])
            gone = np.setdiff1d(addresses, later["address"][later["tick"] < end])
            frees.append(np.zeros(len(gone), frees[0].dtype))
            frees[-1]["tick"], frees[-1]["address"] = end, gone
    every = joined_records(*alive)
    every = every[np.unique(every[["tick", "address"]], return_index=True)[1]]
    return every[own.index_of(every["tick"]) == NONE], joined_records(*frees)
