"""A process's calls of outermost modules: from where, with what, and whether it learnt by them."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import (
    NONE,
    Column,
    Columns,
    Events,
    Flags,
    Int32s,
    Int64s,
    Points,
    Pool,
    nesting,
)
from tapeline.events.nesting import EVER, Intervals, at
from tapeline.model.glossary import Glossary
from tapeline.model.landmarks import Landmark, Landmarks, Marks

_EVAL_MODE = "eval"  # the name of a batch's label


@dataclass
class ModelCalls(Columns):
    """In order of start."""

    thread: Int32s
    start_ns: Int64s
    end_ns: Int64s
    site: Int32s  # the frame that made the call
    module: Int32s
    model: Int32s  # the first module of the same model
    batch: Int32s  # a label, or NONE
    items: Int64s  # 0 where that is not known
    in_eval_mode: Flags
    has_graph: Flags  # gradients were not turned off
    nodes: Int32s  # about how many it added to autograd's graph
    is_trained: Flags  # a backward pass went through it, or that cannot be ruled out


def model_calls(
    events: Events, glossary: Glossary, landmarks: Landmarks, batches: Points
) -> ModelCalls:
    marks = landmarks.marks(Landmark.MODEL_CALL)
    module = glossary.of_sites("outermost_module")[marks.stack]
    calls = ModelCalls.of(
        len(marks),
        thread=marks.thread,
        start_ns=marks.start_ns,
        end_ns=marks.end_ns.copy(),
        site=glossary.purposes.call_site[marks.stack] if len(marks) else 0,
        module=module,
        model=_models(events, module),
        batch=NONE,
    )
    graphs, passes = landmarks.marks(Landmark.GRAPH), landmarks.marks(Landmark.BACKWARD_PASS)
    first_link = np.full(len(calls), NONE, np.int64)
    for thread, rows in nesting.rows_by(calls.thread).items():
        start = calls.start_ns[rows]
        forward = landmarks.times(Landmark.FORWARD_PASS, thread)
        last = forward.start.searchsorted(np.append(start[1:], EVER)) - 1
        ends = at(forward.end, last).clip(max=np.append(start[1:], EVER))
        calls.end_ns[rows] = np.maximum(calls.end_ns[rows], ends)

        mine = batches.take(batches.thread == thread)
        batch = mine.time_ns.searchsorted(start, "right") - 1
        batch[np.diff(batch, prepend=NONE) == 0] = NONE
        calls.batch[rows] = at(mine.label, batch, NONE)
        calls.items[rows] = np.nan_to_num(at(mine.value, batch)).clip(0, 2**40)

        made = graphs.take(graphs.thread == thread)
        call, first = np.unique(start.searchsorted(made.start_ns, "right") - 1, return_index=True)
        last = np.append(first[1:], len(made))[: len(first)] - 1
        call, first, last = (one[call >= 0] for one in (call, first, last))
        first_link[rows[call]] = made.link[first]
        calls.nodes[rows[call]] = (made.link[last] - first_link[rows[call]]).clip(0, 2**30)
    names = {one: events.labels[one].name for one in np.unique(calls.batch).tolist() if one != NONE}
    calls.in_eval_mode = np.isin(calls.batch, [one for one in names if names[one] == _EVAL_MODE])
    calls.has_graph = first_link != NONE

    nodes = landmarks.marks(Landmark.NODE)
    if len(nodes) and len(graphs):
        _follow_links(calls, first_link, nodes, passes.intervals, landmarks.marks(Landmark.SKIP))
    elif len(passes):
        _go_by_time(calls, passes.intervals)
    return calls


def _models(events: Events, module: Column) -> Column:
    distinct, index = np.unique(module, return_inverse=True)
    names: Pool[str] = Pool()
    name = np.array([names.add(events.modules[one].model) for one in distinct.tolist()], int)
    return distinct[np.unique(name, return_index=True)[1]].take(name).take(index)


def _follow_links(
    calls: ModelCalls, first_link: Column, nodes: Marks, passes: Intervals, skips: Marks
) -> None:
    """Autograd numbers its nodes as they are made, so each call has those up to the next one's."""
    index = passes.index_of(nodes.start_ns)
    lowest, highest = np.full(len(passes.start), EVER), np.full(len(passes.start), NONE)
    np.minimum.at(lowest, index[index != NONE], nodes.link[index != NONE])
    np.maximum.at(highest, index[index != NONE], nodes.link[index != NONE])
    within = passes.index_of(skips.start_ns)
    skips = skips.take((within != NONE) & (within == passes.index_of(skips.end_ns)))
    for rows in nesting.rows_by(calls.thread).values():
        rows = rows[first_link[rows] != NONE]
        rows = rows[np.argsort(first_link[rows], kind="stable")]
        # A frozen model's operators have the number that the next node will get, and make none.
        rows = rows[np.diff(first_link[rows], append=EVER) > 0]
        first = (first_link[rows].searchsorted(lowest, "right") - 1).clip(0)
        end = first_link[rows].searchsorted(highest, "right")
        end = np.minimum(end, np.sort(calls.start_ns[rows]).searchsorted(passes.start))
        _mark(calls, rows, first, end)
        # A pass jumps over the nodes of a call whose result was detached.
        last_link = first_link[rows] + calls.nodes[rows]
        skipped = (
            first_link[rows].searchsorted(skips.link, "right"),
            last_link.searchsorted(skips.link + skips.label.astype(np.int64)),
        )
        passed = _coverage(first, end, len(rows)) - _coverage(*skipped, len(rows))
        calls.is_trained[rows[(passed <= 0) & (calls.nodes[rows] > 0)]] = False


def _coverage(first: Column, end: Column, count: int) -> Column:
    """How many of these ranges hold each row."""
    edges = (np.bincount(one[first < end], minlength=count + 1) for one in (first, end))
    return np.cumsum(np.subtract(*edges))[:-1]


def _go_by_time(calls: ModelCalls, passes: Intervals) -> None:
    rows = np.flatnonzero(~calls.in_eval_mode)
    end = calls.start_ns[rows].searchsorted(passes.start)
    _mark(calls, rows, np.append(0, end[:-1]), end)


def _mark(calls: ModelCalls, rows: Column, first: Column, end: Column) -> None:
    """Each backward pass went through `rows[first:end]`."""
    calls.is_trained[rows[_coverage(first, end, len(rows)) > 0]] = True
