"""Units of work, and which of them a thread is working for at each moment.

A unit is a step of a loop, an aside such as an evaluation, or something that the trace states, such
as a request. Units may overlap and may span threads.
A moment that serves several is shared among them equally.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Columns, Flags, Int32s, Int64s, Uint8s, nesting
from tapeline.events.nesting import Intervals, at
from tapeline.events.sums import add_up, groups_of
from tapeline.model.timed import TimedSteps

MAIN_LOOP = 0  # among a process's series


class Stage(IntEnum):
    """What a stretch of a run is for."""

    OTHER = 0
    STARTUP = 1
    TRAIN = 2
    INFERENCE = 3
    EVALUATION = 4
    GENERATION = 5  # and rollouts
    CHECKPOINT = 6
    FIRST_CALL = 7  # shown within STARTUP
    BETWEEN = 8  # one model's steps and the next one's; shown within OTHER


@dataclass(eq=False)
class Steps:
    """Those that one thread leads. Between those in full there may be holes, with timed ones."""

    process: int
    thread: int
    found_by: str
    steps: Intervals
    numbers: Column  # what the user calls them; all else goes by their index
    timed: TimedSteps = field(default_factory=TimedSteps.of, kw_only=True)

    @property
    def last_number(self) -> int:
        return int(np.append(self.numbers, self.timed.number + self.timed.step_count - 1).max())

    @property
    def all_times(self) -> Intervals:
        return Intervals.all_of([self.steps, self.timed.times])


class Sort(NamedTuple):
    """What units have in common whose mean is worth taking."""

    stage: Stage
    module: int  # an outermost one, or 0
    counts: int  # the module whose batches are its items; 0 for those that the program declares

    @property
    def step_kind(self) -> str:
        return "train" if self.stage == Stage.TRAIN else "call"


@dataclass(eq=False)
class Loop(Steps):
    """With what is known of each step."""

    sorts: list[Sort]
    sort: Column  # indexes those
    is_warm_up: Column
    items: Column  # 0 where that is not known
    is_counted: Column  # in figures per step: past warm-up, and selected

    @property
    def steady(self) -> Intervals:
        """With any asides in them."""
        return self.steps.take(self.is_counted)


@dataclass
class Asides(Columns):
    """What a loop's thread did beside its steps, in order. Each is in one step or in none."""

    thread: Int32s
    start_ns: Int64s
    end_ns: Int64s
    stage: Uint8s
    module: Int32s  # the first that it called
    items: Int64s
    has_compiled: Flags

    @property
    def times(self) -> Intervals:
        return Intervals.merged(self.start_ns, self.end_ns)


@dataclass(eq=False)
class Series:
    """Units of one sort: a model's steps, or a loop's evaluations."""

    thread: int
    sort: Sort
    loop: Loop | None  # if they are steps
    units: Column  # those that count
    warm_up: int

    @property
    def kind(self) -> str:
        if self.loop or self.sort.stage == Stage.INFERENCE:
            return self.sort.step_kind
        return self.sort.stage.name.lower()


@dataclass
class Stretches(Columns):
    """Times on a thread that have to do with a unit: the whole of it, or a turn at it."""

    unit: Int64s
    thread: Int32s
    start_ns: Int64s
    end_ns: Int64s


class Shares(NamedTuple):
    """Each of some rows, once for every unit that it serves, or once with NONE."""

    row: Column
    unit: Column
    ordinal: Column  # among the row's shares
    sharers: Column  # so the weight of each is one over this

    def of(self, amounts: Column) -> Column:
        """Each share's part of its row's amount. The parts add up to the amount exactly."""
        if len(amounts) == len(self.row):
            return amounts
        return np.floor_divide(amounts[self.row] + self.ordinal, self.sharers)


class Roster:
    """Which units some thread serves, between each of `edges` and the next."""

    def __init__(self, turns: Stretches) -> None:
        self.edges = np.unique(np.append(turns.start_ns, turns.end_ns))
        first, last = (self.edges.searchsorted(t, "right") for t in (turns.start_ns, turns.end_ns))
        rows, slot = nesting.ranges(first, (last - first).clip(0))
        pairs = np.unique(slot << 32 | turns.unit[rows])
        counts = np.bincount(pairs >> 32, minlength=len(self.edges) + 1)
        self._units = np.append(pairs & 0xFFFFFFFF, NONE).astype(np.int32)
        self._first = np.where(counts, np.cumsum(counts) - counts, len(pairs))
        self._counts, self._overlaps = counts.clip(1), counts.max() > 1

    def at(self, times: Column) -> Shares:
        slot = nesting.passed(self.edges, times)
        if not self._overlaps:
            none, one = (np.broadcast_to(value, len(times)) for value in (0, 1))
            return Shares(np.arange(len(times)), self._units[self._first[slot]], none, one)
        counts = self._counts[slot]
        row, ordinal = nesting.ranges(np.zeros_like(counts), counts)
        return Shares(row, self._units[self._first[slot][row] + ordinal], ordinal, counts[row])


class Units:
    """One process's: the steps of each loop in turn, the asides, and those that the trace states.

    A loop's thread works for its own steps and asides, and any other thread for those of every
    loop. An aside is a hole in its step. A stated unit has only the turns that the trace gives it.
    """

    def __init__(
        self,
        loops: list[Loop],
        asides: Asides,
        stated: Stretches,
        turns: Stretches,
        selected: Intervals,
    ) -> None:
        """In `stated` and `turns`, `unit` is the trace's own number for it."""
        self.loops, self.asides = loops, asides
        firsts = np.cumsum([0, *(len(loop.numbers) for loop in loops)]).tolist()
        self._rows = [slice(a, b) for a, b in itertools.pairwise(firsts)]
        self.step_count, self.led_count = firsts[-1], firsts[-1] + len(asides)
        steps = [
            Stretches.of(
                len(loop.numbers),
                unit=loop.numbers,
                thread=loop.thread,
                start_ns=loop.steps.start,
                end_ns=loop.steps.end,
            )
            for loop in loops
        ]
        beside = Stretches.of(
            len(asides), thread=asides.thread, start_ns=asides.start_ns, end_ns=asides.end_ns
        )
        stated = stated.take(np.argsort(stated.unit, kind="stable"))
        every = Stretches.joined([*steps, beside, stated])
        self.number, self.thread = every.unit, every.thread
        self.start_ns, self.end_ns = every.start_ns, every.end_ns
        self.items = np.concatenate(
            [*(loop.items for loop in loops), asides.items, np.zeros(len(stated), np.int64)]
        )
        self._step = np.full(len(every), NONE, np.int32)
        self._step[: self.step_count] = np.arange(self.step_count)
        own = []
        for loop, rows in zip(loops, self._rows, strict=True):
            mine = np.flatnonzero(asides.thread == loop.thread)
            step = loop.steps.index_of(asides.start_ns[mine])
            self._step[mine[step != NONE] + self.step_count] = step[step != NONE] + rows.start
            start, end = loop.steps.without(Intervals(asides.start_ns[mine], asides.end_ns[mine]))
            unit = loop.steps.index_of(start) + rows.start
            own += [
                Stretches.of(len(unit), unit=unit, thread=loop.thread, start_ns=start, end_ns=end)
            ]
        self._steps = Stretches.joined(
            [*own, beside.read_only(unit=np.arange(self.step_count, self.led_count))]
        )
        self.own_ns = self.end_ns - self.start_ns  # a step's, less its asides
        lengths = self._steps.end_ns - self._steps.start_ns
        self.own_ns[: self.led_count] = add_up(self._steps.unit, lengths, self.led_count)

        self.series = sorted(
            (
                one
                for one in (*self._series_of_steps(selected), *self._series_of_asides(selected))
                if len(one.units)
            ),
            key=lambda one: (not one.loop, -self.own_ns[one.units].sum()),
        )
        self._steady_loop = np.full(len(every), NONE, np.int32)
        for index, one in enumerate(self.series):
            self._steady_loop[one.units] = index

        unit = nesting.find_rows(stated.unit, turns.unit)
        turns, unit = turns.take(unit != NONE), unit[unit != NONE] + self.led_count
        start, end = (
            times.clip(self.start_ns[unit], self.end_ns[unit])
            for times in (turns.start_ns, turns.end_ns)
        )
        self._turns = Stretches.of(unit=unit, thread=turns.thread, start_ns=start, end_ns=end)
        self._turns_of = nesting.rows_by(turns.thread)
        self._special = {*self._turns_of, *(loop.thread for loop in loops if len(loops) > 1)}
        self._rosters: dict[int, Roster] = {}

    def _series_of_steps(self, selected: Intervals) -> Iterator[Series]:
        for loop, rows in zip(self.loops, self._rows, strict=True):
            for index, mine in nesting.rows_by(loop.sort).items():
                counted = mine[loop.is_counted[mine]]
                left_out = mine[loop.is_warm_up[mine] & ~loop.is_counted[mine]]
                warm_up = int((selected.index_of(loop.steps.start[left_out]) != NONE).sum())
                yield Series(loop.thread, loop.sorts[index], loop, counted + rows.start, warm_up)

    def _series_of_asides(self, selected: Intervals) -> Iterator[Series]:
        asides = self.asides
        module = asides.module * (asides.stage == Stage.INFERENCE)
        for rows in nesting.rows_by(groups_of(asides.thread, asides.stage, module)[1]).values():
            first, *others = np.unique(asides.module[rows]).tolist()
            sort = Sort(Stage(asides.stage[rows[0]]), 0 if others else first, first)
            thread = int(asides.thread[rows[0]])
            rows = rows[selected.index_of(asides.start_ns[rows]) != NONE]
            is_warm_up = asides.has_compiled[rows] & ~asides.has_compiled[rows].all()
            counted = rows[~is_warm_up] + self.step_count
            yield Series(thread, sort, None, counted, int(is_warm_up.sum()))

    def __len__(self) -> int:
        return len(self.number)

    def own_times(self, units: Column) -> Intervals:
        """Of some of one thread's steps or asides. A step's leave out its asides."""
        first, end = (self._steps.unit.searchsorted(units, side) for side in ("left", "right"))
        found = self._steps.take(nesting.ranges(first, end - first)[1])
        return Intervals(found.start_ns, found.end_ns)

    def rows_of(self, loop: Loop) -> slice:
        return self._rows[self.loops.index(loop)]

    def steady_loop(self, unit: Column) -> Column:
        """For each unit that counts in a series, the index of that. Else NONE."""
        return at(self._steady_loop, unit, NONE)

    def step_of(self, unit: Column) -> Column:
        """The unit itself if it is a step, or the step that it is an aside in; else NONE."""
        return at(self._step, unit, NONE)

    def step_number(self, unit: Column) -> Column:
        return at(self.number, self.step_of(unit), NONE)

    def roster(self, thread: int) -> Roster:
        key = thread if thread in self._special else NONE
        if key not in self._rosters:
            is_led = self._steps.thread == key
            steps = self._steps.take(is_led) if is_led.any() else self._steps
            turns = self._turns.take(self._turns_of[key])
            self._rosters[key] = Roster(Stretches.joined([steps, turns]))
        return self._rosters[key]

    def at(self, threads: Column, times: Column) -> Shares:
        """What each thread was working for at its time, in the order given."""
        if not self._special or not len(threads):
            return self.roster(NONE).at(times)
        parts = []
        for thread, rows in nesting.rows_by(threads).items():
            found = self.roster(thread).at(times[rows])
            parts.append(found._replace(row=rows[found.row]))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        return Shares(*(column[order] for column in columns))
