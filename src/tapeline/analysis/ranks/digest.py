"""Reduces one rank to the little that comparing it with the others takes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Health, Process, nesting
from tapeline.events.identity import moved
from tapeline.events.kinds import DEVICE_WORK, Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals
from tapeline.events.traits import Trait, has_trait, plain_name
from tapeline.model.job.calls import CallFinder, Log
from tapeline.model.job.whole import ranks_in
from tapeline.model.steps import PARTS, Steps
from tapeline.model.structure import Structure

_MOST_PLACES = 300
_GAPS_PER_CALL = 4
_OUTSIDE = "code outside operators"


class Place(NamedTuple):
    """A line; or, without one, the name of an operator or a kernel."""

    file: str | None
    line: int | None
    name: str | None = None


@dataclass
class RankDigest:
    """What is kept of one rank: its collectives, its steps, and its costliest places."""

    log: Log
    call_places: list[Place]
    call_place: Column  # of each call
    has_steps: bool
    window: Intervals  # its steps past warm-up, or else one stretch
    parts_ns: dict[str, int]  # in the mean step
    idle: Intervals  # when, within the window, it was in a collective and did nothing else
    costs: dict[Place, int]  # the rest of its time in the window
    lines: dict[Place, tuple[str, str | None]]  # function and source
    health: list[Health]

    @property
    def process(self) -> Process:
        return self.log.process

    @property
    def window_ns(self) -> int:
        return max(1, int((self.window.end - self.window.start).sum()))

    def move(self, ns: int) -> None:
        """Each file was read from a time 0 of its own."""
        self.log.process = moved(self.process, ns)
        calls = self.log.calls
        calls.start_ns, calls.end_ns = calls.start_ns + ns, calls.end_ns + ns
        self.window, self.idle = (Intervals(a + ns, b + ns) for a, b in (self.window, self.idle))


def digests_of(structure: Structure, steps: Steps) -> Iterator[RankDigest]:
    if ranks := ranks_in(structure.events):
        yield from map(_Reducer(structure, steps).digest_of, ranks)


class _Reducer:
    def __init__(self, structure: Structure, steps: Steps) -> None:
        self._structure, self._steps, self._events = structure, steps, structure.events
        self._finder = CallFinder(structure)
        self._spans = structure.spans
        is_communicating = structure.with_trait(
            Trait.COMMUNICATION | Trait.COLLECTIVE_KERNEL | Trait.COLLECTIVE_DETAILS
        )
        self._is_communicating = is_communicating | nesting.is_inside(
            is_communicating, self._spans.parent
        )
        self._on_device = structure.of_kind(*DEVICE_WORK)
        self._own_frame = np.array([site.own for site in structure.sites])
        self._source_lines: dict[str, list[str]] = {}

    def digest_of(self, process: Process) -> RankDigest:
        log, loop = self._finder.log_of(process), self._steps.loops.get(process.process)
        parts: dict[str, int] = {}
        if loop:
            window = Intervals(*(edges[~loop.is_warm_up] for edges in loop.steps))
            found = self._steps.parts(loop)
            parts = {part: round(found[part][~loop.is_warm_up].mean()) for part in PARTS}
        else:
            window = _stretch(log)
        mine = self._structure.rows_of_process.get(process.process, slice(0, 0))
        rows = np.arange(mine.start, mine.stop)
        idle = _both(self._idle(log, rows), window)
        by_frame, costs = self._costs(process, rows, window, idle, loop.thread if loop else None)
        lines = {}
        for frame in np.flatnonzero(by_frame).tolist():
            costs[place := self._place(frame)] += int(by_frame[frame])
            lines[place] = self._events.frames[frame].function, self._source(place)
        kept = dict(costs.most_common(_MOST_PLACES))
        frames = self._own_frame[self._structure.charged_stack[log.calls.span]]
        if len(frames):
            # DDP calls from within the backward pass: its line is that of `backward()`.
            called = self._own_frame[self._spans.stack[log.calls.span]]
            frames = np.where(called, called, frames)
        distinct, call_place = np.unique(frames, return_inverse=True)
        return RankDigest(
            log,
            [self._place(frame) for frame in distinct.tolist()],
            call_place.astype(np.int32),
            has_steps=loop is not None,
            window=window,
            parts_ns=parts,
            idle=_longest(idle, _GAPS_PER_CALL * len(log.calls) + len(window.start)),
            costs=kept,
            lines={place: about for place, about in lines.items() if place in kept},
            health=[row for row in self._events.health if row.process == process.process],
        )

    def _place(self, index: int) -> Place:
        frame = self._events.frames[index]
        return Place(frame.file, frame.line) if index else Place(None, None)

    def _source(self, place: Place) -> str | None:
        file, number = place.file or "", place.line or 0
        if file not in self._source_lines:
            self._source_lines[file] = self._events.sources.get(file, "").split("\n")
        lines = self._source_lines[file]
        return lines[number - 1].strip()[:200] or None if 0 < number <= len(lines) else None

    def _during(self, rows: Column) -> Intervals:
        return Intervals.merged(self._spans.start_ns[rows], self._spans.end_ns(rows))

    def _idle(self, log: Log, rows: Column) -> Intervals:
        """A collective costs nothing while the thread that called it, or the device, computes."""
        calls, spans = log.calls.take(log.calls.is_timed), self._spans
        is_callers = np.isin(spans.thread[rows], spans.thread[calls.span])
        # Not every operator: one of the program's own may itself be what waits.
        computes = rows[is_callers & self._computes[rows] & ~self._is_communicating[rows]]
        waits = rows[is_callers & self._is_communicating[rows] & self._structure.is_operator[rows]]
        kernels = rows[self._on_device[rows] & ~self._is_communicating[rows]]
        idle = NO_INTERVALS
        for chosen, free in (
            (~calls.on_device, _outside(self._during(computes)).union(self._during(waits))),
            (calls.on_device, _outside(self._during(kernels))),
        ):
            inside = Intervals.merged(calls.start_ns[chosen], calls.end_ns[chosen])
            idle = idle.union(_both(inside, free))
        return idle

    @cached_property
    def _computes(self) -> Column:
        structure = self._structure
        return structure.of_kind(Kind.GARBAGE_COLLECTION) | structure.with_trait(Trait.ATEN)

    @cached_property
    def _name_giver(self) -> Column:
        """For each span, the one that names it where there is no line: its outermost operator."""
        outermost = nesting.nearest(self._structure.is_outermost, self._spans.parent)
        return np.where(outermost == NONE, np.arange(len(outermost)), outermost)

    @cached_property
    def _is_range(self) -> Column:
        is_range = self._structure.of_kind(Kind.USER, Kind.PYTHON, Kind.RUNTIME)
        return is_range & ~self._structure.in_work

    def _costs(
        self, process: Process, rows: Column, window: Intervals, idle: Intervals, thread: int | None
    ) -> tuple[Column, Counter[Place]]:
        """Time by the user's frame, and by name for what has none."""
        structure, spans, events = self._structure, self._spans, self._events
        leads = [
            index
            for index in np.flatnonzero(structure.process_of_thread == process.process).tolist()
            if index == thread or (thread is None and events.is_main(index))
        ]
        samples = events.samples.take(np.isin(events.samples.thread, leads))
        is_counted = structure.is_operator[rows] | self._computes[rows] | self._on_device[rows]
        if not len(samples):
            is_counted |= self._is_range[rows]
        is_counted &= ~self._is_communicating[rows] & (
            window.index_of(spans.start_ns[rows]) != NONE
        )
        counted = rows[is_counted]
        frame, ns = self._own_frame[structure.charged_stack[counted]], structure.work_ns[counted]
        by_frame = np.bincount(frame, ns, len(events.frames))
        by_label = np.bincount(spans.label[self._name_giver[counted[frame == 0]]], ns[frame == 0])
        by_name: Counter[Place] = Counter()
        for label in np.flatnonzero(by_label).tolist():
            name = events.labels[label].name
            name = _OUTSIDE if has_trait(name, Trait.PROFILER_STEP) else plain_name(name)
            by_name[Place(None, None, name)] += int(by_label[label])

        measured = self._during(
            rows[structure.is_outermost[rows] & np.isin(spans.thread[rows], leads)]
        )
        is_free = measured.union(idle).index_of(samples.time_ns) == NONE
        samples = samples.take(is_free & (window.index_of(samples.time_ns) != NONE))
        frame = self._own_frame[samples.stack]
        by_frame = by_frame + np.bincount(frame, samples.weight_ns, len(events.frames))
        by_name[Place(None, None, _OUTSIDE)] += int(samples.weight_ns[frame == 0].sum())
        by_frame[0] = 0
        return by_frame, +by_name


def _stretch(log: Log) -> Intervals:
    """Without steps: from the first collective on, since ranks never start at the same moment."""
    ends = log.calls.end_ns[log.calls.is_timed]
    edges = (
        (ends.min(), ends.max()) if len(ends) > 2 else (log.process.start_ns, log.process.end_ns)
    )
    whole = Intervals(np.array(edges[:1]), np.array(edges[1:]))
    gaps = np.array(log.process.gaps, np.int64).reshape(-1, 2)
    recorded = _both(whole, _outside(Intervals.merged(gaps[:, 0], gaps[:, 1])))
    return recorded if len(recorded.start) else whole


def _outside(intervals: Intervals) -> Intervals:
    return Intervals(np.append(-(2**62), intervals.end), np.append(intervals.start, 2**62))


def _both(first: Intervals, second: Intervals) -> Intervals:
    found = _outside(_outside(first).union(_outside(second)))
    return Intervals(*(edges[found.end > found.start] for edges in found))


def _longest(intervals: Intervals, count: int) -> Intervals:
    """The rest are the slivers of Python between operators."""
    rows = np.sort(np.argsort(intervals.start - intervals.end, kind="stable")[:count])
    return Intervals(intervals.start[rows], intervals.end[rows])
