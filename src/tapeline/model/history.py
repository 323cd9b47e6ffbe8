"""Joins the steps that a ring has dropped to those that it still holds.

The slowest of them are in full, but they are no fair sample of anything. So they count in no
figure unless they are selected, and in no figure per step beside ordinary ones.
"""

from dataclasses import replace

import numpy as np

from tapeline.events import NONE, Column, Events, Points, Process, nesting
from tapeline.events.detail import intervals_of
from tapeline.events.history import DroppedSteps, History, StepEdges
from tapeline.events.identity import life_of
from tapeline.events.nesting import ALWAYS, EVER, NO_INTERVALS, Intervals, at
from tapeline.model.sorting import SLOW_AT_FIRST
from tapeline.model.steps import BY_MODEL_CALLS, DECLARED
from tapeline.model.timed import TimedSteps
from tapeline.model.units import Loop, Steps
from tapeline.schema.steps import Sign

_FOUND_BY = {
    Sign.DECLARED: DECLARED,
    Sign.OPTIMIZER_STEPS: "optimizer steps",
    Sign.BACKWARD_PASSES: "backward passes",
    Sign.MODEL_CALLS: BY_MODEL_CALLS,
}
_SIGNS = {found_by: sign for sign, found_by in _FOUND_BY.items()}


def unless_selected(process: Process) -> Intervals:
    """The times that a question is about when it names none."""
    return Intervals.of(process.horizon_ns, EVER) if process.slow_steps else ALWAYS


def is_from_history(loop: Steps, process: Process) -> Column:
    """For each of its steps in full."""
    return np.less(loop.steps.start, process.horizon_ns if process.slow_steps else -EVER)


def with_history(
    found: list[Steps],
    history: History | None,
    events: Events,
    process: Process,
    counts: Points,
    call_ns: Column,
) -> list[Steps]:
    """`counts` are the recorder's, and `call_ns` the starts of any model's calls. Both by time."""
    if not history:
        return found
    latest = [one for one in (_from_horizon(loop, process) for loop in found) if _has_steps(one)]
    sign = _SIGNS.get(latest[0].found_by, Sign.MODEL_CALLS) if latest else history.sign
    if sign > history.sign:  # what the recorder took for steps were none
        return latest
    if sign < history.sign:
        latest = []
    loops = []
    rows_of, edges_of = nesting.rows_by(history.steps.loop), nesting.rows_by(history.edges.loop)
    numbers = sorted({*rows_of, *edges_of})
    for number in numbers:
        rows, edges = history.steps.take(rows_of[number]), history.edges.take(edges_of[number])
        is_only = len(numbers) == len(latest) == 1
        loop = next((one for one in latest if is_only or one.thread in edges.thread), None)
        if loop:
            latest.remove(loop)
        else:
            thread = _thread_of(edges, events, process)
            none = NO_INTERVALS, np.zeros(0, np.int64)
            loop = Steps(process.process, thread, _FOUND_BY[history.sign], *none)
            name, labels = history.sign.count_name(number), np.unique(counts.label).tolist()
            mine = np.isin(counts.label, [one for one in labels if events.labels[one].name == name])
            edges = _with_next(edges, counts.take(mine))
        shift = _shift_of_numbers(loop, edges, call_ns) if history.sign == Sign.MODEL_CALLS else 0
        loops.append(
            loop if shift is None else _joined(_shifted(loop, shift), rows, edges, process)
        )
    return [loop for loop in (*loops, *latest) if _has_steps(loop) and loop.thread != NONE]


def _has_steps(loop: Steps) -> bool:
    return bool(len(loop.numbers) or len(loop.timed))


def _from_horizon(loop: Steps, process: Process) -> Steps:
    is_late = loop.steps.start >= process.horizon_ns
    timed = loop.timed.take(loop.timed.start_ns >= process.horizon_ns)
    return replace(loop, steps=loop.steps.take(is_late), numbers=loop.numbers[is_late], timed=timed)


def _thread_of(edges: StepEdges, events: Events, process: Process) -> int:
    """The main one stands in for a thread of which nothing is left."""
    own = [at for at, one in enumerate(events.threads) if one.process == process.process]
    return next(
        iter([*edges.thread[edges.thread != NONE], *filter(events.is_main, own), *own]), NONE
    )


def _with_next(edges: StepEdges, counts: Points) -> StepEdges:
    """A step that is larger than the ring ends after the horizon has last moved."""
    last = edges.take(slice(-1, None))
    if not len(last):
        return edges
    ends = counts.time_ns[(counts.value == last.number + 1) & (counts.time_ns > last.time_ns)][:1]
    following = replace(last, number=last.number + 1, time_ns=ends)
    return StepEdges.joined([edges, following]) if len(ends) else edges


def _shift_of_numbers(loop: Steps, edges: StepEdges, call_ns: Column) -> int | None:
    """Steps that nothing counts are numbered from the first that is there, and the recorder has
    gone by one model's calls. None unless each of those is a step.
    """
    if not len(loop.numbers) or len(loop.timed):
        return 0
    step = loop.steps.index_of(at(np.append(call_ns, EVER), call_ns.searchsorted(edges.time_ns)))
    shifts = np.unique((edges.number - at(loop.numbers, step))[step != NONE])
    return int(shifts[0]) if len(shifts) == 1 else None


def _shifted(loop: Steps, shift: int) -> Steps:
    return replace(loop, numbers=loop.numbers + shift)


def _joined(loop: Steps, rows: DroppedSteps, edges: StepEdges, process: Process) -> Steps:
    rows = _up_to(loop, rows, edges)
    if process.is_attached:  # it came in the middle of its first step
        rows = rows.take((rows.number > 0) | (rows.step_count > 1))
    if loop.found_by == DECLARED:  # its first step leaves out the time that the recorder took
        ready_ns = life_of(process)[0] + process.ready_after_ns
        rows = replace(rows, start_ns=np.maximum(rows.start_ns, rows.end_ns.clip(max=ready_ns)))
    is_in_full = rows.is_kept & (intervals_of(process.gaps).within(rows.times) == 0)
    whole, timed = rows.take(is_in_full), rows.take(~is_in_full)
    times = TimedSteps.of(
        number=timed.number,
        step_count=timed.step_count,
        start_ns=timed.start_ns,
        end_ns=timed.end_ns,
    )
    return replace(
        loop,
        steps=Intervals(*map(np.append, whole.times, loop.steps)),
        numbers=np.append(whole.number, loop.numbers),
        timed=TimedSteps.joined([times, loop.timed]),
    )


def _up_to(loop: Steps, rows: DroppedSteps, edges: StepEdges) -> DroppedSteps:
    """The rows before the loop's first step, with those that only the edges tell of."""
    starts = np.concatenate([loop.steps.start[:1], loop.timed.start_ns[:1], [EVER]])
    numbers = np.concatenate([loop.numbers[:1], loop.timed.number[:1], [EVER]])
    first_ns, first = starts.min(), numbers[starts.argmin()]
    paused_ns = edges.paused_ns.min(initial=EVER)
    edges = edges.take(edges.number < first)
    time_ns, number = np.append(edges.time_ns, first_ns), np.append(edges.number, first)
    between = DroppedSteps.of(
        len(edges), number=edges.number, step_count=1, start_ns=edges.time_ns, end_ns=time_ns[1:]
    )
    between = between.take((np.diff(number) == 1) & (time_ns[1:] <= edges.paused_ns))
    rows = DroppedSteps.joined([rows.take(rows.number < first), between])
    # The recorder's edge lies within an optimizer's step, or after the wait for a batch.
    end_ns = rows.end_ns.clip(max=first_ns)
    if len(rows) and rows.number[-1] + rows.step_count[-1] == first and first_ns <= paused_ns:
        end_ns[-1] = first_ns
    return replace(rows, end_ns=end_ns).take(rows.start_ns < end_ns)


def set_apart(loop: Loop, process: Process) -> Loop:
    """With its steps from the history not counted. Those that a run begins with are warm-up."""
    if not (is_early := is_from_history(loop, process)).any():
        return loop
    ns, timed = loop.steps.end - loop.steps.start, loop.timed
    usual_ns = np.median(np.append(ns, (timed.end_ns - timed.start_ns) / timed.step_count))
    is_cold = (ns > SLOW_AT_FIRST * usual_ns) | (loop.numbers == 0)
    is_cold = np.logical_and.accumulate(is_cold & (loop.numbers == np.arange(len(ns))))
    is_warm_up = loop.is_warm_up | (is_early & is_cold)
    return replace(loop, is_warm_up=is_warm_up, is_counted=~is_warm_up & ~is_early)


def steps_that_compiled(history: History | None) -> Column:
    """Their starts. When in each it was, is not known."""
    steps = history.steps if history else DroppedSteps.of()
    return steps.take(steps.has_compiled).start_ns
