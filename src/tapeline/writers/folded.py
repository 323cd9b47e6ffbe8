"""Writes folded stacks for flame graphs: frames joined by semicolons, and then nanoseconds."""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline import progress
from tapeline.errors import TraceError
from tapeline.escaping import printable
from tapeline.events import NONE, Column, Pool, nesting
from tapeline.events.kinds import Kind
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Reason, is_sample
from tapeline.model.account.tally import Tally
from tapeline.model.run import Reduction
from tapeline.model.selected import Selected
from tapeline.model.skeleton import Skeleton
from tapeline.model.whole import Whole
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Origin
from tapeline.units import place
from tapeline.writers.timeline import BATCH, process_title, thread_title, zipped

_LEAVES = {Reason.PYTHON: "[python]", Reason.RUNNING: "[python]", Reason.WAITING: "[waiting]"}
_DEEPEST = 1000  # each line spells its whole stack, so a file grows with the square of this


def chunks(whole: Whole, selected: Selected) -> Iterator[bytes]:
    tree = _Tree(whole)
    weights = _span_weights(whole, selected, tree) + _sample_weights(whole, selected, tree)
    selected.require(weights, "spans or samples")
    if not weights:
        raise TraceError("The trace has no spans or samples to fold. Record a longer run.")
    for node, ns in sorted(weights.items()):
        yield f"{tree.path(node)} {ns}\n".encode()


class _Tree:
    """Every distinct stack is a node: a name beneath its parent."""

    def __init__(self, whole: Whole) -> None:
        self._whole, self._events = whole, whole.events
        self._nodes = Pool((0, ""))
        self._depths = {0: 0}
        self._frames = functools.cache(self._find_frames)

    def child(self, node: int, name: str) -> int:
        name = printable(name).replace(";", ":")
        if self._depths[node] == _DEEPEST:
            return node
        if self._depths[node] == _DEEPEST - 1:
            name = "[deeper]"
        child = self._nodes.add((node, name.strip() or "(no name)"))
        self._depths[child] = self._depths[node] + 1
        return child

    def root(self, index: int) -> int:
        thread = self._events.threads[index]
        node = self.child(0, process_title(self._events.processes[thread.process]))
        unnamed = "thread" if thread.tid is None else f"thread {thread.tid}"
        return self.child(node, thread_title(thread) or unnamed)

    def descend(self, node: int, stack: int, above: int = 0) -> int:
        """Adds the frames of `stack`, but for those of `above`, which the node has already."""
        known = set(self._frames(above))
        for index in self._frames(stack):
            if index not in known:
                frame = self._events.frames[index]
                node = self.child(node, f"{frame.function} ({place(frame.file, frame.line)})")
        return node

    def path(self, node: int) -> str:
        names = []
        while node:
            node, name = self._nodes[node]
            names.append(name)
        return ";".join(reversed(names))

    def _find_frames(self, stack: int) -> list[int]:
        """Outermost first, without Python's own, torch's, or those that libraries generate."""
        sites, frames = self._whole.glossary.sites, self._events.frames
        return [
            index
            for index in reversed(self._whole.glossary.frames_of(stack))
            if sites[index].own == index or frames[index].origin == Origin.LIBRARY
        ]


def _span_weights(whole: Whole, selected: Selected, tree: _Tree) -> Counter[int]:
    events, structure, spans = whole.events, whole.structure, whole.events.spans
    sampled = set(whole.glossary.process_of_thread[np.unique(events.samples.thread)].tolist())
    is_sampled = np.array([t.process in sampled and not t.device for t in events.threads], bool)
    # Samples account for the time between operators. Where there are none, every span counts.
    in_work = structure.outermost != NONE
    counts = (in_work | ~is_sampled[spans.thread]) & selected.spans
    counts &= ~structure.with_trait(Trait.WHOLE_PROFILE | Trait.DRAWN_OVER_STREAM)
    parents = nesting.at(nesting.nearest(counts, spans.parent), spans.parent, NONE)
    # Traced calls are frames already, and must not appear twice.
    is_call = structure.of_kind(Kind.PYTHON) & counts
    stacks = np.where(is_call | nesting.is_inside(is_call, spans.parent), 0, spans.stack)
    self_ns = _selected_self_ns(whole, selected)

    @functools.cache
    def node_of(parent: int, above: int, stack: int, label: int) -> int:
        return tree.child(tree.descend(parent, stack, above), events.labels[label].name)

    nodes = array("i", bytes(4 * len(spans)))
    for thread, run in nesting.runs(spans.thread):
        root = tree.root(thread)
        for first in range(run.start, run.stop, BATCH):
            progress.announce("folding the spans", first / len(spans))
            rows = np.flatnonzero(counts[first : min(first + BATCH, run.stop)]) + first
            parent = parents[rows]
            columns = rows, parent, nesting.at(stacks, parent), stacks[rows], spans.label[rows]
            for row, up, above, stack, label in zipped(*columns):
                nodes[row] = node_of(root if up == NONE else nodes[up], above, stack, label)
    totals = np.zeros(max(nodes, default=0) + 1, np.int64)
    np.add.at(totals, np.asarray(nodes)[counts], self_ns[counts])
    return Counter({node: ns for node, ns in enumerate(totals.tolist()) if ns > 0})


def _selected_self_ns(whole: Whole, selected: Selected) -> Column:
    """A span that straddles an edge weighs only what it spent inside."""
    spans = whole.events.spans
    if selected.is_everything:
        return spans.self_ns
    inside = np.zeros(len(spans), np.int64)
    for thread, rows in nesting.runs(spans.thread):
        inside[rows] = selected.durations(thread, rows)
    own, children = inside.copy(), spans.parent != NONE
    np.subtract.at(own, spans.parent[children], inside[children])
    return np.where(inside == spans.dur_ns, spans.self_ns, own.clip(0, spans.self_ns))


@dataclass(frozen=True)
class _SampledStacks(Reduction[Tally, Sums]):
    """The time between operators, by where the thread really was."""

    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Tally:
        entries = window.measured_account
        stack = entries.stack * is_sample(entries.reason)
        return Tally.of(entries, window.units, {"stack": stack})

    def finish(self, partial: Tally, skeleton: Skeleton) -> Sums:
        return partial.filled().by("thread", "stack", "reason")


def _sample_weights(whole: Whole, selected: Selected, tree: _Tree) -> Counter[int]:
    weights: Counter[int] = Counter()
    run = whole.run.only(selected.selection)
    for sums in run.results(_SampledStacks()) if len(whole.events.samples) else ():
        for row in sums.rows():
            if row.reason in _LEAVES:
                node = tree.descend(tree.root(row.thread), row.stack)
                weights[tree.child(node, _LEAVES[row.reason])] += row.ns
    return weights
