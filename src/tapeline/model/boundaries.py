"""From counts of finished steps to the steps that a recording holds whole."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Columns, Int32s, Int64s, Points, Process, nesting
from tapeline.events.detail import intervals_of
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.model.landmarks import Marks
from tapeline.model.timed import TimedSteps


@dataclass
class Boundaries(Columns):
    """Moments at which a step of one loop ends or begins, in order."""

    thread: Int32s
    time_ns: Int64s
    number: Int64s  # of the step that begins


def settled(counts: Points, process: Process) -> Boundaries:
    """The last word on each number, as `Rounds.count_after` says. A count can also start again."""
    counts = counts.take((counts.value >= 0) & (counts.value < 2**31))
    number = np.ceil(counts.value).astype(np.int64)
    least_after = np.minimum.accumulate(np.append(number, EVER)[::-1])[-2::-1]
    is_followed = np.diff(resumed_ns(process, counts.time_ns), append=EVER) == 0
    found = Boundaries.of(thread=counts.thread, time_ns=counts.time_ns, number=number)
    return found.take((number < least_after) & ((number == counts.value) | is_followed))


def at_ends(found: Boundaries, marks: Marks, process: Process) -> Boundaries:
    """Each is moved to the end of the mark at which it was counted, if that was recorded."""
    time_ns, rows_of = found.time_ns.copy(), nesting.rows_by(marks.thread)
    since = np.maximum(np.append(-EVER, time_ns[:-1] + 1), resumed_ns(process, time_ns))
    for thread, rows in nesting.rows_by(found.thread).items():
        mine = marks.take(rows_of[thread])
        mark = mine.start_ns.searchsorted(time_ns[rows], "right") - 1
        has_mark = at(mine.start_ns, mark, -EVER) >= since[rows].clip(1 - EVER)
        time_ns[rows[has_mark]] = mine.end_ns[mark[has_mark]]
    # A step in full is over where the next is only timed, though its optimizer's range is not.
    turns = np.array([*(since for since, _ in process.timed_gaps), EVER], np.int64)
    time_ns = np.minimum(time_ns, turns[turns.searchsorted(found.time_ns)])
    if ends_paused(process):
        # torch's own profiler takes long to stop, and does so within the last step's range.
        time_ns[-1:] = np.minimum(time_ns[-1:], found.time_ns[-1:])
    return found.read_only(time_ns=time_ns)


def at_starts(found: Boundaries, marks: Marks) -> Boundaries:
    """Each is moved to the start of the mark that it announced, if that was recorded."""
    time_ns, rows_of = found.time_ns.copy(), nesting.rows_by(marks.thread)
    for thread, rows in nesting.rows_by(found.thread).items():
        starts = np.append(marks.start_ns[rows_of[thread]], EVER)
        start = starts[starts.searchsorted(time_ns[rows])]
        has_mark = start < np.append(time_ns[rows[1:]], EVER)
        time_ns[rows[has_mark]] = start[has_mark]
    return found.read_only(time_ns=time_ns)


def from_the_start(found: Boundaries, start_ns: int, process: Process) -> Boundaries:
    """With the start of step 0, which nothing counts, if the recording was there for it."""
    if found.number[0] != 1 or resumed_ns(process, found.time_ns[:1])[0] != -EVER:
        return found
    start = Boundaries.of(1, thread=found.thread[0], time_ns=start_ns, number=0)
    return Boundaries.joined([start, found])


def after_resumes(found: Boundaries, process: Process) -> Column:
    """Whether each is the first since a gap."""
    return np.not_equal(np.diff(resumed_ns(process, found.time_ns), prepend=-EVER), 0)


def whole_steps(found: Boundaries, process: Process) -> tuple[Intervals, Column]:
    """The steps from each to the next that no gap interrupts, and their numbers."""
    edges = np.maximum.accumulate(found.time_ns)
    start, end = edges[:-1], edges[1:]
    paused, resumed = np.array([*sorted(process.gaps), (EVER, EVER)], np.int64).T
    next_gap = np.maximum.accumulate(resumed).searchsorted(start, "right")
    is_whole = (found.number[:-1] != NONE) & (end <= paused[next_gap])
    return Intervals(start[is_whole], end[is_whole]), found.number[:-1][is_whole]


def timed_steps(found: Boundaries, process: Process, counted: Intervals) -> TimedSteps:
    """Those that reach into `counted`, where steps were only timed, and into no gap of the process.

    Where boundaries are missing there, a row stands for all the steps between two.
    """
    edges = np.maximum.accumulate(found.time_ns)
    steps, number = Intervals(edges[:-1], edges[1:]), found.number[:-1]
    lost = intervals_of(process.gaps)
    is_timed = (number != NONE) & (counted.within(steps) > 0) & (lost.within(steps) == 0)
    return TimedSteps(number, np.diff(found.number).clip(1), *steps).take(is_timed)


def ends_paused(process: Process) -> bool:
    return any(paused == process.end_ns for paused, _ in process.gaps)


def resumed_ns(process: Process, times: Column) -> Column:
    """When the latest gap before each time ended."""
    resumes = np.sort([-EVER, *(to for since, to in process.gaps if since < process.end_ns)])
    return resumes.take(resumes.searchsorted(times, "right") - 1, mode="clip")
