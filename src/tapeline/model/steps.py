"""Finds a process's loops among its landmarks."""

import json
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Events, Label, Points, Pool, Process, nesting
from tapeline.events.detail import intervals_of, without_timed_gaps
from tapeline.events.kinds import Kind
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.events.sums import groups_of, totals_by
from tapeline.events.traits import PROFILER_STEP_NAME
from tapeline.model import boundaries
from tapeline.model.boundaries import Boundaries
from tapeline.model.calls import ModelCalls
from tapeline.model.eras import eras_of
from tapeline.model.landmarks import Crowd, Landmark, Landmarks, Marks
from tapeline.model.structure import Structure
from tapeline.model.units import Steps
from tapeline.model.updates import updates_by_hand
from tapeline.schema.layout import PROFILE_START_MARK
from tapeline.schema.steps import CALL_END_NAME, Loops, Rounds, Sign, leading_model

DECLARED, BY_MODEL_CALLS = "tapeline.step()", "model calls"
_LEAST_ROUNDS = 3  # of a model that takes its turn after another


class _Found(NamedTuple):
    """A loop, with steps that may not all be whole."""

    boundaries: Boundaries
    has_numbers: bool = True  # else they are only in order, since what a gap hid was not counted


class LoopFinder:
    """Goes by the surest sign of steps that the process has, and by the recorder's count of it."""

    def __init__(
        self,
        events: Events,
        process: Process,
        landmarks: Landmarks,
        calls: ModelCalls,
        points: Callable[[Kind], Points],
        read_until: Callable[[int], Structure],
    ) -> None:
        """`read_until` gives the process's spans from its start to a time."""
        # Steps are counted on where they are only timed, so those gaps hide no boundary.
        self._with_all_gaps, self._process = process, without_timed_gaps(process)
        self._events, self._calls = events, calls
        self._timed_gaps = intervals_of(process.timed_gaps)
        self._landmarks, self._points, self._read_until = landmarks, points, read_until

    def loops(self) -> list[Steps]:
        stated = self._process.stated_steps
        for found_by, find in (
            (stated.found_by if stated else "", self._stated),
            (DECLARED, self._declared),
            (PROFILER_STEP_NAME, self._by_profiler_steps),
            ("optimizer steps", self._by_optimizer),
            ("backward passes", self._by_counted_passes),
            ("hand-written updates", self._by_updates),
            (BY_MODEL_CALLS, self._by_model_calls),
        ):
            if not self._process.is_worker and (found := find()):
                return list(filter(None, (self._loop(one, found_by) for one in found)))
        return []

    def _loop(self, found: _Found, found_by: str) -> Steps | None:
        steps, numbers = boundaries.whole_steps(found.boundaries, self._with_all_gaps)
        timed = boundaries.timed_steps(found.boundaries, self._process, self._timed_gaps)
        if not len(numbers) and not len(timed):
            return None
        numbers = numbers if found.has_numbers else np.arange(len(numbers))
        thread = self._leader(_most_common(found.boundaries.thread))
        return Steps(self._process.process, thread, found_by, steps, numbers, timed=timed)

    def _leader(self, thread: int) -> int:
        """An optimizer that steps in a hook does so on autograd's thread, which leads nothing."""
        is_hooked = thread in self._landmarks.marks(Landmark.OPTIMIZER_IN_BACKWARD).thread
        if not is_hooked or thread in self._calls.thread or not len(self._calls):
            return thread
        return _most_common(self._calls.thread)

    def _counts(self, sign: Sign, marks: Marks) -> list[Points]:
        """The recorder's, for each loop."""
        counts, labels = self._points(Kind.STEP_COUNT), self._events.labels
        # Format 1 does not say what it counted, and did so only to bridge gaps.
        takes_unnamed = bool(self._process.gaps and len(marks))
        return [
            counts.take(rows)
            for label, rows in nesting.rows_by(counts.label).items()
            if sign.names(labels[label].name) or (takes_unnamed and not labels[label].name)
        ]

    def _ended_by(self, marks: Marks, counts: Points) -> Boundaries:
        found = boundaries.settled(counts.take(counts.value > 0), self._process)
        return boundaries.at_ends(found, marks, self._with_all_gaps)

    def _stated(self) -> list[_Found]:
        if not (stated := self._process.stated_steps):
            return []
        numbers = [*stated.numbers, NONE]
        found = Boundaries.of(
            len(numbers), thread=stated.thread, time_ns=stated.edges, number=numbers
        )
        return [_Found(found)]

    def _declared(self) -> list[_Found]:
        ends = self._points(Kind.STEP)
        marks = Marks.of(thread=ends.thread, start_ns=ends.time_ns, end_ns=ends.time_ns)
        counted = self._counts(Sign.DECLARED, marks)
        counts = counted[0] if counted else ends.read_only(value=np.arange(len(ends)) + 1.0)
        if not len(found := self._ended_by(marks, counts)):
            return []
        # A profile's first step leaves out the time that the recorder took to start.
        first = self._points(Kind.MARK).take(slice(1))
        names = [self._events.labels[label].name for label in first.label]
        is_ready = names == [PROFILE_START_MARK] and first.time_ns[0] < found.time_ns[0]
        ready_ns = self._process.start_ns + self._process.ready_after_ns
        start_ns = first.time_ns[0] if is_ready else min(ready_ns, int(found.time_ns[0]))
        return [_Found(boundaries.from_the_start(found, start_ns, self._process), bool(counted))]

    def _by_profiler_steps(self) -> list[_Found]:
        steps = self._landmarks.marks(Landmark.PROFILER_STEP)
        # Beside tapeline, torch's profiler marks only the steps that it records.
        if not self._events.is_imported or not len(steps):
            return []
        # The last call of step() opens one more, which the profiler's stop ends with nothing in it.
        operators = self._landmarks.extents(Crowd.OPERATOR).last_start_ns
        if len(steps) > 1 and len(operators) and operators.max() < steps.start_ns[-1]:
            steps = steps.take(slice(-1))
        edges = np.append(steps.start_ns, steps.end_ns.max())
        numbers = np.arange(len(edges))
        return [_Found(Boundaries.of(time_ns=edges, thread=steps.thread[0], number=numbers))]

    def _by_optimizer(self) -> list[_Found]:
        """Beside the loop with the most steps, only those count that run a model."""
        marks = self._landmarks.marks(Landmark.OPTIMIZER_STEP)
        counted = self._counts(Sign.OPTIMIZER_STEPS, marks)
        found: list[_Found] = []
        for counts in sorted(counted or self._rounds_of(marks), key=len, reverse=True):
            forward = self._landmarks.extents(Crowd.FORWARD, _most_common(counts.thread))
            if found and not (len(counts) > 1 and len(forward)):
                continue
            if len(ends := self._ended_by(marks, counts)):
                thread, end_ns = int(ends.thread[0]), int(ends.time_ns[0])
                starts = marks.start_ns[(marks.thread == thread) & (marks.start_ns < end_ns)]
                last_ns = int(starts[-1]) if len(starts) else end_ns
                start_ns = self._first_start(self._leader(thread), last_ns, Sign.OPTIMIZER_STEPS)
                ends = boundaries.from_the_start(ends, start_ns, self._process)
                found.append(_Found(ends, bool(counted)))
        return found

    def _by_counted_passes(self) -> list[_Found]:
        """With no optimizer, these are what `run --steps` and `--every` go by."""
        has_gaps = bool(self._with_all_gaps.gaps)
        counted = self._counts(Sign.BACKWARD_PASSES, Marks.of()) if has_gaps else []
        if not counted or not len(ends := boundaries.settled(counted[0], self._process)):
            return []
        start_ns = self._first_start(
            int(ends.thread[0]), int(ends.time_ns[0]), Sign.BACKWARD_PASSES
        )
        return [_Found(boundaries.from_the_start(ends, start_ns, self._process))]

    def _by_updates(self) -> list[_Found]:
        if self._with_all_gaps.timed_gaps or not len(updates := updates_by_hand(self._landmarks)):
            return []
        numbers = np.arange(len(updates)) + 1
        ends = Boundaries.of(thread=updates.thread, time_ns=updates.end_ns, number=numbers)
        start_ns = self._first_start(
            int(updates.thread[0]), int(updates.start_ns[0]), Sign.MODEL_CALLS
        )
        ends = boundaries.from_the_start(ends, start_ns, self._process)
        return [_Found(ends, not self._process.gaps)]

    def _rounds_of(self, marks: Marks) -> list[Points]:
        """The counts that a recorder would have written."""
        labels, label = np.unique(marks.label, return_inverse=True)
        known: Pool[tuple[str, str]] = Pool()
        numbers = [known.add(_optimizer_of(self._events.labels[one])) for one in labels.tolist()]
        optimizer = np.array(numbers, np.int64)[label] << 32 | marks.link
        loop_of = map(Loops().of, marks.thread.tolist(), optimizer.tolist())
        return [
            Points.of(
                thread=marks.thread[rows],
                time_ns=marks.start_ns[rows],
                value=list(map(Rounds().count_after, optimizer[rows].tolist())),
            )
            for rows in nesting.rows_by(np.fromiter(loop_of, int)).values()
        ]

    def _first_start(self, thread: int, optimizer_ns: int, sign: Sign) -> int:
        """The first step starts with its batch or its model call, and not with the imports."""
        if (self._timed_gaps.start[:1] < optimizer_ns).any():
            # What came before was taken for steps, and the last of those is this one's start.
            lesser = (one for less in Sign if less < sign for one in self._counts(less, Marks.of()))
            times = np.concatenate([self._timed_gaps.start[:1], *(one.time_ns for one in lesser)])
            return int(times[times < optimizer_ns].max())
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
        calls, process = self._landmarks.marks(Landmark.MODEL_CALL), self._process
        # Another profiler's trace may show a part of a model and hide the rest, as in a graph.
        is_glimpse = len(calls) == 1 and self._events.is_imported
        if self._with_all_gaps.timed_gaps:
            return self._by_counted_calls(calls)
        if not len(calls) or (
            is_glimpse and 2 * self._calls_ns() < process.end_ns - process.start_ns
        ):
            return []
        found, end_ns = self._rounds_of_eras()
        # With the whole run at hand, the leading model is known from the first call on.
        counted = self._counts(Sign.MODEL_CALLS, calls) if process.gaps else []
        if counted:
            found = boundaries.at_starts(boundaries.settled(counted[0], process), calls)
        else:  # the first operator after a gap may be from the middle of a call
            found = found.take(~boundaries.after_resumes(found, process))
        if not len(found):
            return []
        if self._overlap(threads := np.unique(found.thread).tolist()):
            threads = [_most_common(found.thread)]
            found = found.take(found.thread == threads[0])
            end_ns = int(self._landmarks.extents(Crowd.ANY, threads[0]).end_ns.max(initial=0))

        fetches = self._landmarks.marks(Landmark.FETCH)
        fetch_ns, start = fetches.start_ns[np.isin(fetches.thread, threads)], found.time_ns
        latest = at(fetch_ns, np.searchsorted(fetch_ns, start) - 1, NONE)
        since = np.maximum(np.append(NONE, start[:-1]), boundaries.resumed_ns(process, start))
        found = found.read_only(
            time_ns=np.where((latest > since) & (found.number != NONE), latest, start)
        )
        # In a program that runs, the last call may be only half done.
        may_go_on = process.state == "live" and len(start) > 1
        may_go_on = may_go_on and bool(process.end_ns - end_ns < np.median(np.diff(start)))
        if end_ns >= start[-1] and not (may_go_on or boundaries.ends_paused(process)):
            last = Boundaries.of(1, thread=found.thread[-1], time_ns=end_ns, number=NONE)
            found = Boundaries.joined([found, last])
        return [_Found(found, bool(counted) or not process.gaps)]

    def _by_counted_calls(self, calls: Marks) -> list[_Found]:
        """From count to count. A step in full has the next one's fetch, as its own went unseen."""
        if not (counted := self._counts(Sign.MODEL_CALLS, calls)):
            return []
        found, counts = boundaries.settled(counted[0], self._process), self._points(Kind.STEP_COUNT)
        is_end = np.array([label.name == CALL_END_NAME for label in self._events.labels])
        end_ns = counts.time_ns[is_end[counts.label]].max(initial=0)
        if len(found) and end_ns > found.time_ns[-1] and self._process.state != "live":
            last = Boundaries.of(1, thread=found.thread[-1], time_ns=end_ns, number=NONE)
            found = Boundaries.joined([found, last])
        return [_Found(found)] if len(found) else []

    def _calls_ns(self) -> int:
        return int((self._calls.end_ns - self._calls.start_ns).sum())

    def _rounds_of_eras(self) -> tuple[Boundaries, int]:
        """Where each round of calls starts, on any thread, and when the last one's work ends.

        Models that are called again and again, one after the other, each have rounds of their own.
        """
        calls = self._calls
        if calls.is_trained.sum() > 1:
            example, alike = groups_of(calls.site, calls.has_graph)
            calls = calls.take(np.bincount(alike, calls.is_trained, len(example))[alike] > 0)
        era = eras_of(np.arange(len(calls)), calls.model, len(calls))
        eras = [calls.take(rows) for _, rows in nesting.runs(era)]
        eras = [one for one in eras if np.bincount(one.module).max() >= _LEAST_ROUNDS]
        if len(eras) < 2 or self._process.gaps:
            return self._rounds_of_calls(calls, EVER)
        parts, count = [], 0
        for one, until in zip(eras, [*(one.start_ns[0] for one in eras[1:]), EVER], strict=True):
            found, end_ns = self._rounds_of_calls(one, until)
            hole = Boundaries.of(1, thread=found.thread[-1], time_ns=end_ns, number=NONE)
            parts += [found.read_only(number=found.number + count), hole]
            count += len(found)
        return Boundaries.joined(parts[:-1]), end_ns

    def _rounds_of_calls(self, calls: ModelCalls, until_ns: int) -> tuple[Boundaries, int]:
        module = calls.module
        operators = self._landmarks.extents(Crowd.IN_MODEL)
        counts = Counter(sorted(module.tolist()))
        rounds = counts[leading_model(counts, totals_by(operators.key, operators.total_ns))]
        # Others that are called as often belong to the same round, which starts with the first.
        is_regular = np.isin(module, [one for one in counts if counts[one] >= rounds])
        passes = self._landmarks.marks(Landmark.BACKWARD_PASS).end_ns
        end_ns = np.append(calls.end_ns[is_regular], passes[passes <= until_ns]).max()
        calls = calls.take(module == next(one for one in module.tolist() if counts[one] == rounds))
        found = Boundaries.of(thread=calls.thread, time_ns=calls.start_ns, number=np.arange(rounds))
        return found, min(int(end_ns), until_ns)

    def _overlap(self, threads: list[int]) -> bool:
        """Whether they run models at the same time, so that one call does not follow another."""
        passes = [self._landmarks.times(Landmark.FORWARD_PASS, one) for one in threads]
        return sum(one.ns for one in passes) > Intervals.all_of(passes).ns


def _most_common(threads: Column) -> int:
    return int(np.bincount(threads).argmax())


def _optimizer_of(label: Label) -> tuple[str, str]:
    """Where no span's link tells two of one class apart, an argument does."""
    return label.name, str(json.loads(label.args or "{}").get("optimizer"))
