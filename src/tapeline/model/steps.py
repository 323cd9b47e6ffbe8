"""Finds a process's loops among its landmarks."""

import json
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Events, Label, Points, Pool, Process, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.events.sums import totals_by
from tapeline.events.traits import PROFILER_STEP_NAME
from tapeline.model.glossary import Glossary
from tapeline.model.landmarks import Crowd, Landmark, Landmarks, Marks
from tapeline.model.structure import Structure
from tapeline.model.units import Loop
from tapeline.model.whole_steps import whole_steps
from tapeline.schema.layout import PROFILE_START_MARK
from tapeline.schema.steps import Loops, Rounds, leading_model

_BY_CALLS = "model calls"


class _Found(NamedTuple):
    """A loop, before its steps have numbers."""

    thread: int
    edges: Column
    counts: Points | None = None  # the recorder's, if it has not counted this loop alone


class LoopFinder:
    """Goes by the surest sign of steps that the process has."""

    def __init__(
        self,
        events: Events,
        glossary: Glossary,
        process: Process,
        landmarks: Landmarks,
        points: Callable[[Kind], Points],
        read_until: Callable[[int], Structure],
    ) -> None:
        """`read_until` gives the process's spans from its start to a time."""
        self._events, self._glossary, self._process = events, glossary, process
        self._landmarks, self._points, self._read_until = landmarks, points, read_until

    def loops(self) -> list[Loop]:
        """The main one first, whose steps took the longest."""
        stated = self._process.stated_steps
        for found_by, find in (
            (stated.found_by if stated else "", self._stated),
            ("tapeline.step()", self._declared),
            (PROFILER_STEP_NAME, self._by_profiler_steps),
            ("optimizer steps", self._by_optimizer),
            (_BY_CALLS, self._by_model_calls),
        ):
            if not self._process.is_worker and (found := find()):
                loops = filter(None, (self._loop(one, found_by) for one in found))
                return sorted(loops, key=lambda loop: -loop.steady.ns)
        return []

    def _loop(self, found: _Found, found_by: str) -> Loop | None:
        process, edges = self._process, np.maximum.accumulate(found.edges)
        steps, numbers = Intervals(edges[:-1], edges[1:]), np.arange(len(edges) - 1)
        if stated := process.stated_steps:
            numbers = np.array(stated.numbers, np.int64)
            steps, numbers = steps.take(numbers != NONE), numbers[numbers != NONE]
        elif process.gaps:
            counts = self._points(Kind.STEP_COUNT) if found.counts is None else found.counts
            if found.counts is not None and process.first_step not in counts.value[:1]:
                process = replace(process, first_step=None)  # that was another loop's
            steps, numbers = whole_steps(edges, process, counts, found_by == _BY_CALLS)
        if not len(numbers):
            return None
        compiling = self._landmarks.marks(Landmark.COMPILATION).intervals
        is_warm_up = _warm_up(steps, compiling, numbers[0] == 0)
        return Loop(process.process, int(found.thread), found_by, steps, is_warm_up, numbers)

    def _stated(self) -> list[_Found]:
        stated = self._process.stated_steps
        return [_Found(stated.thread, np.array(stated.edges, np.int64))] if stated else []

    def _declared(self) -> list[_Found]:
        if not len(ends := self._points(Kind.STEP)):
            return []
        # A profile's first step leaves out the time that the recorder took to start.
        marks = self._points(Kind.MARK).take(slice(1))
        names = [self._events.labels[label].name for label in marks.label]
        is_ready = names == [PROFILE_START_MARK] and marks.time_ns[0] < ends.time_ns[0]
        start_ns = marks.time_ns[0] if is_ready else self._process.start_ns
        return [_Found(ends.thread[0], np.append(start_ns, ends.time_ns))]

    def _by_profiler_steps(self) -> list[_Found]:
        steps = self._landmarks.marks(Landmark.PROFILER_STEP)
        # Beside tapeline, torch's profiler marks only the steps that it records.
        if not self._events.is_imported or not len(steps):
            return []
        # The last call of step() opens one more, which the profiler's stop ends with nothing in it.
        operators = self._landmarks.extents(Crowd.OPERATOR).last_start_ns
        if len(steps) > 1 and len(operators) and operators.max() < steps.start_ns[-1]:
            steps = steps.take(slice(-1))
        return [_Found(steps.thread[0], np.append(steps.start_ns, steps.end_ns.max()))]

    def _by_optimizer(self) -> list[_Found]:
        """Beside the loop with the most steps, only those count that run a model."""
        marks = self._landmarks.marks(Landmark.OPTIMIZER_STEP)
        labels, label = np.unique(marks.label, return_inverse=True)
        known: Pool[tuple[str, str]] = Pool()
        numbers = [known.add(_optimizer_of(self._events.labels[one])) for one in labels.tolist()]
        optimizer = np.array(numbers, np.int64)[label] << 32 | marks.link
        loop_of = map(Loops().of, marks.thread.tolist(), optimizer.tolist())
        loops = sorted(nesting.rows_by(np.fromiter(loop_of, int)).values(), key=len, reverse=True)
        found: list[_Found] = []
        every_count = self._points(Kind.STEP_COUNT)
        for rows in loops:
            steps = marks.take(rows)
            thread = int(np.bincount(steps.thread).argmax())
            if found and not (
                len(rows) > 1 and len(self._landmarks.extents(Crowd.FORWARD, thread))
            ):
                continue
            counts = every_count.take(np.isin(every_count.thread, steps.thread))
            ends = steps.take(_round_ends(optimizer[rows], self._counted_by(steps, counts)))
            start_ns = self._first_start(int(ends.thread[0]), int(ends.start_ns[0]))
            found.append(
                _Found(thread, np.append(start_ns, ends.end_ns), counts if len(loops) > 1 else None)
            )
        return found

    def _counted_by(self, steps: Marks, counts: Points) -> int:
        """A row at which the recorder counted, where only it has seen the first rounds."""
        if (
            not self._process.gaps
            or not len(counts)
            or (counts.value[0] <= 1 and not self._process.first_step)
        ):
            return NONE
        rows = Intervals(steps.start_ns, steps.end_ns + 1).index_of(counts.time_ns)
        return int(next(iter(rows[rows != NONE]), NONE))

    def _first_start(self, thread: int, optimizer_ns: int) -> int:
        """The first step starts with its batch or its model call, and not with the imports."""
        first, forward = (
            int(self._landmarks.extents(what, thread).first_ns.min(initial=EVER))
            for what in (Crowd.WITH_PHASE, Crowd.FORWARD)
        )
        if forward <= optimizer_ns or not len(self._landmarks.extents(Crowd.BACKWARD)):
            return min(first, optimizer_ns)
        # With no model to go by, it starts with the first operator that had a backward pass.
        structure = self._read_until(optimizer_ns + 1)
        spans, (makers, _) = structure.spans, structure.backward_links
        rows = np.append(makers, spans.parent[makers])
        rows = rows[(rows != NONE) & (spans.thread[rows] == thread)]
        return int(spans.start_ns[rows].min(initial=min(first, optimizer_ns)))

    def _by_model_calls(self) -> list[_Found]:
        calls = self._landmarks.marks(Landmark.MODEL_CALL)
        if not len(calls):
            return []
        thread = int(np.bincount(calls.thread).argmax())
        calls = calls.take(calls.thread == thread)
        model = self._glossary.of_sites("outermost_module")[calls.stack]
        operators = self._landmarks.extents(Crowd.IN_MODEL, thread)
        counts = Counter(sorted(model.tolist()))
        rounds = counts[leading_model(counts, totals_by(operators.model, operators.total_ns))]
        # Others that are called as often belong to the same round, which starts with the first.
        calls = calls.take(model == next(one for one in model.tolist() if counts[one] == rounds))

        fetches = self._landmarks.marks(Landmark.FETCH)
        fetch_ns, start = fetches.start_ns[fetches.thread == thread], calls.start_ns
        latest = at(fetch_ns, np.searchsorted(fetch_ns, start) - 1, NONE)
        start = np.where(latest > np.append(NONE, start[:-1]), latest, start)
        is_regular = np.isin(operators.model, [one for one in counts if counts[one] >= rounds])
        backward = self._landmarks.extents(Crowd.BACKWARD)
        ends = np.concatenate([calls.end_ns[-1:], operators.end_ns[is_regular], backward.end_ns])
        return [_Found(thread, np.append(start, ends.max()))]


def _optimizer_of(label: Label) -> tuple[str, str]:
    """Where no span's link tells two of one class apart, an argument does."""
    return label.name, str(json.loads(label.args or "{}").get("optimizer"))


def _round_ends(optimizers: Column, known_end: int) -> Column:
    """The rows at which a step ends."""
    rounds = Rounds(None if known_end == NONE else int(optimizers[known_end]))
    ends: list[int] = []
    previous: dict[Hashable, int] = {}
    for row, optimizer in enumerate(optimizers.tolist()):
        before = rounds.finished
        if rounds.ends(optimizer):
            if rounds.finished == before:
                ends.pop()
            ends += [previous[optimizer], row] if rounds.finished == before + 2 else [row]
        previous[optimizer] = row
    return np.array(ends)


def _warm_up(steps: Intervals, compiling: Intervals, from_the_first: bool) -> Column:
    """The first step, the slow ones straight after it, and any that compiled; never all."""
    duration = steps.end - steps.start
    is_slow = duration > 1.5 * np.median(duration)
    is_slow[0] = from_the_first
    is_warm_up: Column = np.logical_and.accumulate(is_slow) | (compiling.within(steps) > 0)
    if is_warm_up.all():
        is_warm_up[1 if len(duration) > 1 else 0 :] = False
    return is_warm_up
