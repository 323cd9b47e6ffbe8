"""Finds each process's steps, and splits each step's time among the phases."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column, Process, SpanFlag, nesting
from tapeline.events.kinds import FlowKind, Kind
from tapeline.events.nesting import NO_INTERVALS, Intervals, at
from tapeline.events.traits import Trait
from tapeline.model.structure import Phase, Structure
from tapeline.model.whole_steps import whole_steps
from tapeline.schema.layout import PROFILE_START_MARK

PARTS = ("data", "forward", "backward", "optimizer", "comm", "other")
_BY_CALLS = "model calls"


@dataclass
class Loop:
    """One process's steps. There may be holes between them, where it was not recorded."""

    process: int
    thread: int
    found_by: str
    steps: Intervals
    is_warm_up: Column
    numbers: Column  # what the user calls them; all else goes by their index


class Steps:
    """Each process's loop, and the step and phase of each span."""

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        self._events = structure.events
        self._parts: dict[int, dict[str, Column]] = {}

    @cached_property
    def loops(self) -> dict[int, Loop]:
        found = (self._find(process) for process in self._events.processes if not process.is_worker)
        return {loop.process: loop for loop in found if loop}

    @cached_property
    def of_spans(self) -> Column:
        """An index into the steps of the span's process."""
        spans = self._events.spans
        step = np.full(len(spans), NONE, np.int32)
        for process, loop in self.loops.items():
            rows = self._rows(process)
            step[rows] = loop.steps.index_of(spans.start_ns[rows])
        return self._given_to_launched(step)

    @cached_property
    def number_of_spans(self) -> Column:
        number = self.of_spans
        for process, loop in self.loops.items():
            if not np.array_equal(loop.numbers, np.arange(len(loop.numbers))):
                number = number.copy() if number is self.of_spans else number
                rows = self._rows(process)
                number[rows] = at(loop.numbers, self.of_spans[rows], NONE)
        return number

    def _given_to_launched(self, values: Column) -> Column:
        """Device work belongs where it was queued, and not where it happened to run."""
        launcher, launched = self._events.flows.of_kind(FlowKind.LAUNCH)
        thread = self._events.spans.thread
        process = self._structure.process_of_thread[thread[np.stack([launcher, launched])]]
        is_own = process[0] == process[1]
        values[launched[is_own]] = values[launcher[is_own]]
        return values

    @cached_property
    def phase(self) -> Column:
        """Any other operator is forward, unless it is set-up: outside the steps of a loop."""
        structure = self._structure
        phase = structure.evident_phase.copy()
        for process in self._events.processes:
            rows = self._rows(process.process)
            is_open = structure.is_operator[rows] & (phase[rows] == Phase.NONE)
            if process.process in self.loops:
                is_open &= self.of_spans[rows] != NONE
            phase[rows][is_open] = Phase.DATA if process.is_worker else Phase.FORWARD
        inherits = (phase == Phase.NONE) & structure.of_kind(Kind.RUNTIME)
        phase[inherits] = at(phase, structure.spans.parent[inherits])
        return self._given_to_launched(phase)

    def is_steady(self, process: int, times: Column) -> Column:
        """Whether each time is in a step past warm-up. With no steps at all, every time is."""
        if loop := self.loops.get(process):
            return at(~loop.is_warm_up, loop.steps.index_of(times))
        return np.full(len(times), not self.loops)

    def _rows(self, process: int) -> slice:
        return self._structure.rows_of_process.get(process, slice(0, 0))

    def _where(self, is_chosen: Column, process: int) -> Column:
        rows = self._rows(process)
        return np.add(np.flatnonzero(is_chosen[rows]), rows.start)

    def _find(self, process: Process) -> Loop | None:
        stated = process.stated_steps
        for found_by, find in (
            (stated[0] if stated else "", self._stated),
            ("tapeline.step()", self._declared),
            ("ProfilerStep", self._by_profiler_steps),
            ("optimizer steps", self._by_optimizer),
            (_BY_CALLS, self._by_model_calls),
        ):
            if found := find(process):
                thread, edges = found
                steps, numbers = self._numbered(process, np.maximum.accumulate(edges), found_by)
                if not len(numbers):
                    return None
                is_warm_up = _warm_up(steps, self.compiling(process.process), numbers[0] == 0)
                return Loop(process.process, int(thread), found_by, steps, is_warm_up, numbers)
        return None

    def _numbered(self, process: Process, edges: Column, found_by: str) -> tuple[Intervals, Column]:
        if stated := process.stated_steps:
            numbers = np.array(stated[3], np.int64)
            is_step = numbers != NONE
            return Intervals(edges[:-1][is_step], edges[1:][is_step]), numbers[is_step]
        counts = self._structure.points_of(Kind.STEP_COUNT, process.process)
        if process.gaps:
            return whole_steps(edges, process, counts, found_by == _BY_CALLS)
        return Intervals(edges[:-1], edges[1:]), np.arange(len(edges) - 1)

    def _stated(self, process: Process) -> tuple[int, Column] | None:
        stated = process.stated_steps
        return (stated[1], np.array(stated[2], np.int64)) if stated else None

    def _declared(self, process: Process) -> tuple[int, Column] | None:
        ends = self._structure.points_of(Kind.STEP, process.process)
        if not len(ends):
            return None
        # A profile's first step leaves out the time that the recorder took to start.
        marks = self._structure.points_of(Kind.MARK, process.process).take(slice(1))
        names = [self._events.labels[label].name for label in marks.label]
        is_ready = names == [PROFILE_START_MARK] and marks.time_ns[0] < ends.time_ns[0]
        start_ns = marks.time_ns[0] if is_ready else process.start_ns
        return ends.thread[0], np.append(start_ns, ends.time_ns)

    def _by_profiler_steps(self, process: Process) -> tuple[int, Column] | None:
        # Beside tapeline, torch's profiler marks only the steps that it records.
        if not self._events.is_imported:
            return None
        spans = self._events.spans
        is_step = self._structure.with_trait(Trait.PROFILER_STEP)
        is_step &= self._structure.of_kind(Kind.OPERATOR, Kind.USER)
        rows = self._where(is_step, process.process)
        if not len(rows):
            return None
        rows = rows[np.argsort(spans.start_ns[rows], kind="stable")]
        # The last call of step() opens one more, which the profiler's stop ends with nothing in it.
        operators = spans.start_ns[self._where(self._structure.is_operator, process.process)]
        if len(rows) > 1 and len(operators) and operators.max() < spans.start_ns[rows[-1]]:
            rows = rows[:-1]
        edges = np.append(spans.start_ns[rows], spans.end_ns(rows).max())
        return spans.thread[rows[0]], edges

    @cached_property
    def _is_optimizer_step(self) -> Column:
        structure = self._structure
        is_step = structure.with_trait(Trait.OPTIMIZER_STEP)
        is_step &= ~structure.is_compiling
        return np.logical_and(is_step, ~nesting.is_inside(is_step, structure.spans.parent))

    def _by_optimizer(self, process: Process) -> tuple[int, Column] | None:
        spans = self._events.spans
        rows = self._where(self._is_optimizer_step, process.process)
        if not len(rows):
            return None
        thread = int(np.bincount(spans.thread[rows]).argmax())
        rows = rows[spans.thread[rows] == thread]
        rows = _last_of_each_round(
            rows, spans.label[rows].astype(np.int64) << 32 | spans.link[rows]
        )
        # The first step starts with its batch or its model call, and not with the imports.
        before = slice(self._rows(process.process).start, rows[0] + 1)
        is_here = spans.thread[before] == thread
        starts = is_here & (self._structure.evident_phase[before] != Phase.NONE)
        if not (starts & (self._structure.evident_phase[before] == Phase.FORWARD)).any():
            starts |= is_here & self._makes_gradients(before)
        return thread, np.append(spans.start_ns[before][starts].min(), spans.end_ns(rows))

    def _makes_gradients(self, rows: slice) -> Column:
        forward, _ = self._structure.backward_links
        return np.isin(np.arange(rows.start, rows.stop), forward) | np.isin(
            np.arange(rows.start, rows.stop), self._events.spans.parent[forward]
        )

    def _by_model_calls(self, process: Process) -> tuple[int, Column] | None:
        structure, spans = self._structure, self._events.spans
        calls = self._where(self._starts_call, process.process)
        if not len(calls):
            return None
        thread = int(np.bincount(spans.thread[calls]).argmax())
        calls = calls[spans.thread[calls] == thread]
        operators = self._where(self._is_in_model, process.process)
        operators = operators[spans.thread[operators] == thread]
        model_of = np.array([site.outermost_module for site in structure.sites], np.int32)
        model = model_of[spans.stack[calls]]
        busy = np.bincount(
            model_of[spans.stack[operators]], spans.dur_ns[operators], model.max() + 1
        )
        counts = np.bincount(model, minlength=len(busy))
        # The main model is the busiest that is called again and again. Others that are called as
        # often belong to the same round, which starts with the first of them.
        main = np.argmax((busy + 1) * (counts >= min(2, counts.max())))
        first = model[np.argmax(counts[model] == counts[main])]
        calls = calls[model == first]
        start = spans.start_ns[calls]

        fetches = self._where(structure.opened_phase == Phase.DATA, process.process)
        fetch_ns = spans.start_ns[fetches[spans.thread[fetches] == thread]]
        latest = at(fetch_ns, np.searchsorted(fetch_ns, start) - 1, NONE)
        start = np.where(latest > np.append(NONE, start[:-1]), latest, start)
        last = np.append(
            calls[-1], operators[counts[model_of[spans.stack[operators]]] >= counts[main]]
        )
        last = np.append(
            last, self._where(structure.opened_phase == Phase.BACKWARD, process.process)
        )
        return thread, np.append(start, spans.end_ns(last).max())

    @cached_property
    def _is_in_model(self) -> Column:
        structure = self._structure
        in_module = structure.by_site(lambda site: site.module != 0, structure.spans.stack)
        is_forward = structure.evident_phase == Phase.FORWARD
        is_work = (structure.is_outermost & structure.is_operator) | self._is_pass[Phase.FORWARD]
        return np.logical_and(is_work, in_module & is_forward)

    @cached_property
    def _is_pass(self) -> dict[Phase, Column]:
        """The spans that stand for a whole pass, where operators were not recorded."""
        with_trait = self._structure.with_trait
        return {
            Phase.FORWARD: with_trait(Trait.FORWARD_PASS),
            Phase.BACKWARD: with_trait(Trait.BACKWARD_PASS),
        }

    @cached_property
    def _starts_call(self) -> Column:
        phase = self._structure.evident_phase
        starts = self._events.spans.has(SpanFlag.STARTS_MODEL_CALL)
        starts |= self._is_pass[Phase.FORWARD] & self._is_in_model
        return np.logical_and(starts, (phase == Phase.FORWARD) | self._structure.is_compiling)

    def _intervals(self, rows: Column) -> Intervals:
        spans = self._events.spans
        return Intervals.merged(spans.start_ns[rows], spans.end_ns(rows))

    def compiling(self, process: int) -> Intervals:
        return self._intervals(self._where(self._is_compilation, process))

    @cached_property
    def _is_compilation(self) -> Column:
        return self._structure.of_kind(Kind.COMPILE)

    @cached_property
    def _is_communication(self) -> Column:
        return self._structure.with_trait(Trait.COMMUNICATION)

    def ranges(self, process: int, phase: Phase, thread: int | None = None) -> Intervals:
        """When the process was fetching a batch, or in its optimizer."""
        rows = self._where(self._structure.opened_phase == phase, process)
        return self._intervals(
            rows if thread is None else rows[self._events.spans.thread[rows] == thread]
        )

    def passes(self, process: int, phase: Phase, thread: int | None = None) -> Intervals:
        """Forward or backward operators, with the Python between those of one pass."""
        structure, spans = self._structure, self._events.spans
        rows = self._where(structure.is_outermost & structure.is_operator, process)
        if thread is not None:
            rows = rows[spans.thread[rows] == thread]
        is_chosen = (self.phase[rows] == phase) & ~self._is_communication[rows]
        is_joined = is_chosen[:-1] & is_chosen[1:] & np.equal(np.diff(spans.thread[rows]), 0)
        if phase == Phase.FORWARD:
            in_model = self._is_in_model[rows]
            is_joined &= in_model[:-1] & in_model[1:] & ~self._starts_call[rows[1:]]
        else:
            # After the last node, DDP waits for the other ranks and then copies gradients back.
            is_node = structure.opened_phase[rows] == Phase.BACKWARD
            is_joined &= is_node[1:] & np.equal(np.diff(self.of_spans[rows]), 0)
        firsts = rows[is_chosen & ~np.append(False, is_joined)[: len(rows)]]
        lasts = rows[is_chosen & ~np.append(is_joined, False)[: len(rows)]]
        if phase in self._is_pass:
            whole = self._where(self._is_pass[phase], process)
            whole = whole if thread is None else whole[spans.thread[whole] == thread]
            firsts, lasts = np.append(firsts, whole), np.append(lasts, whole)
        return Intervals.merged(spans.start_ns[firsts], spans.end_ns(lasts))

    def parts(self, loop: Loop) -> dict[str, Column]:
        """Each step's time by part, and `compile`, which is within `other`."""
        if loop.process not in self._parts:
            self._parts[loop.process] = self._split(loop)
        return self._parts[loop.process]

    def _split(self, loop: Loop) -> dict[str, Column]:
        process, thread = loop.process, loop.thread
        # Where two overlap, the earlier in this list gets the time.
        claims = {
            "compile": self.compiling(process),
            "backward": self.passes(process, Phase.BACKWARD),
            "data": self.ranges(process, Phase.DATA, thread),
            "forward": self.passes(process, Phase.FORWARD, thread),
            "optimizer": self.ranges(process, Phase.OPTIMIZER, thread).union(
                self.passes(process, Phase.OPTIMIZER, thread)  # gradient clipping has no range
            ),
            "comm": self._intervals(self._where(self._is_communication, process)),
        }
        parts, claimed, taken = {}, NO_INTERVALS, np.zeros(len(loop.steps.start), np.int64)
        for name, claim in claims.items():
            claimed = claimed.union(claim)
            parts[name] = claimed.within(loop.steps) - taken
            taken = taken + parts[name]
        parts["other"] = loop.steps.end - loop.steps.start - taken + parts["compile"]
        return parts


def _last_of_each_round(rows: Column, optimizer: Column) -> Column:
    """With several optimizers, as in a GAN, a step ends when the last of them has stepped."""
    _, first, which, counts = np.unique(optimizer, True, True, True)
    if counts.max() == 1:
        return rows[-1:]
    last = np.zeros(len(first), np.int64)
    np.maximum.at(last, which, np.arange(len(which)))
    # Optimizers that take turns form rounds. Those that follow one another are stages of the run.
    ends_steps = np.zeros(len(first), bool)
    for one in np.lexsort((first, counts + 1 >= counts.max()))[::-1]:
        ends_steps[one] = not (ends_steps & (first[one] < last) & (first < last[one])).any()
    return rows[ends_steps[which]]


def _warm_up(steps: Intervals, compiling: Intervals, from_the_first: bool) -> Column:
    """The first step, the slow ones straight after it, and any that compiled; never all."""
    duration = steps.end - steps.start
    is_slow = duration > 1.5 * np.median(duration)
    is_slow[0] = from_the_first
    is_warm_up: Column = np.logical_and.accumulate(is_slow) | (compiling.within(steps) > 0)
    if is_warm_up.all():
        is_warm_up[1 if len(duration) > 1 else 0 :] = False
    return is_warm_up
