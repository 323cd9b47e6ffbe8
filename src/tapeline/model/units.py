"""Units of work, and which of them a thread is working for at each moment.

A unit is a step of a loop, or something that the trace states, such as a request. Units may
overlap and may span threads. A moment that serves several is shared among them equally.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Columns, Int32s, Int64s, nesting
from tapeline.events.nesting import Intervals, at

MAIN_LOOP = 0  # among a process's


@dataclass(eq=False)
class Loop:
    """Steps that one thread leads. There may be holes between them, where it was not recorded."""

    process: int
    thread: int
    found_by: str
    steps: Intervals
    is_warm_up: Column
    numbers: Column  # what the user calls them; all else goes by their index

    @property
    def steady(self) -> Intervals:
        return self.steps.take(~self.is_warm_up)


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
        slot = self.edges.searchsorted(times, "right")
        if not self._overlaps:
            none, one = (np.broadcast_to(value, len(times)) for value in (0, 1))
            return Shares(np.arange(len(times)), self._units[self._first[slot]], none, one)
        counts = self._counts[slot]
        row, ordinal = nesting.ranges(np.zeros_like(counts), counts)
        return Shares(row, self._units[self._first[slot][row] + ordinal], ordinal, counts[row])


class Units:
    """One process's: the steps of each loop in turn, and then those that the trace states.

    A loop's thread works for its own steps, and any other thread for those of every loop. A stated
    unit has only the turns that the trace gives it.
    """

    def __init__(self, loops: list[Loop], stated: Stretches, turns: Stretches) -> None:
        """In `stated` and `turns`, `unit` is the trace's own number for it."""
        self.loops = loops
        firsts = np.cumsum([0, *(len(loop.numbers) for loop in loops)]).tolist()
        self._rows = [slice(a, b) for a, b in itertools.pairwise(firsts)]
        self.step_count = firsts[-1]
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
        stated = stated.take(np.argsort(stated.unit, kind="stable"))
        every = Stretches.joined([*steps, stated])
        self.number, self.thread = every.unit, every.thread
        self.start_ns, self.end_ns = every.start_ns, every.end_ns
        self._steady_loop = np.full(len(every), NONE, np.int32)
        for index, (loop, rows) in enumerate(zip(loops, self._rows, strict=True)):
            self._steady_loop[rows][~loop.is_warm_up] = index
        self._steps = every.read_only(unit=np.arange(len(every))).take(slice(self.step_count))

        unit = nesting.find_rows(stated.unit, turns.unit)
        turns, unit = turns.take(unit != NONE), unit[unit != NONE] + self.step_count
        start, end = (
            times.clip(self.start_ns[unit], self.end_ns[unit])
            for times in (turns.start_ns, turns.end_ns)
        )
        self._turns = Stretches.of(unit=unit, thread=turns.thread, start_ns=start, end_ns=end)
        self._turns_of = nesting.rows_by(turns.thread)
        self._special = {*self._turns_of, *(loop.thread for loop in loops if len(loops) > 1)}
        self._rosters: dict[int, Roster] = {}

    def __len__(self) -> int:
        return len(self.number)

    def rows_of(self, loop: Loop) -> slice:
        return self._rows[self.loops.index(loop)]

    def steady_loop(self, unit: Column) -> Column:
        """For each unit that is a step past warm-up, the index of its loop. Else NONE."""
        return at(self._steady_loop, unit, NONE)

    def step_number(self, unit: Column) -> Column:
        return at(self.number, np.where(unit < self.step_count, unit, NONE), NONE)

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
