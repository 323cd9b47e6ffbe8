"""Writes folded stacks for flame graphs: frames joined by semicolons, and then nanoseconds."""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tapeline import progress
from tapeline.errors import TraceError
from tapeline.escaping import printable
from tapeline.events import NONE, Column, Pool, nesting
from tapeline.events.kinds import Kind
from tapeline.events.traits import Trait
from tapeline.model.private_tables import frames_of
from tapeline.model.selection import Selection
from tapeline.model.tables import Tables
from tapeline.schema.layout import Origin
from tapeline.units import place
from tapeline.writers.timeline import BATCH, process_title, thread_title, zipped

# torch's profiler draws these over its whole recording, or over a stream's idle time.
_DEEPEST = 1000  # each line spells its whole stack, so a file grows with the square of this


def chunks(tables: Tables, selection: Selection) -> Iterator[bytes]:
    tree = _Tree(tables)
    weights = _span_weights(tables, selection, tree) + _sample_weights(tables, selection, tree)
    selection.require(weights, "spans or samples")
    if not weights:
        raise TraceError("The trace has no spans or samples to fold. Record a longer run.")
    for node, ns in sorted(weights.items()):
        yield f"{tree.path(node)} {ns}\n".encode()


class _Tree:
    """Every distinct stack is a node: a name beneath its parent."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._events = tables, tables.events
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
        sites, frames = self._tables.structure.sites, self._events.frames
        return [
            index
            for index in reversed(frames_of(self._tables, stack))
            if sites[index].own == index or frames[index].origin == Origin.LIBRARY
        ]


def _span_weights(tables: Tables, selection: Selection, tree: _Tree) -> Counter[int]:
    events, structure, spans = tables.events, tables.structure, tables.events.spans
    sampled = set(structure.process_of_thread[np.unique(events.samples.thread)].tolist())
    is_sampled = np.array([t.process in sampled and not t.device for t in events.threads], bool)
    # Samples account for the time between operators. Where there are none, every span counts.
    in_work = nesting.nearest(structure.is_outermost, spans.parent) != NONE
    counts = (in_work | ~is_sampled[spans.thread]) & selection.spans
    counts &= ~structure.with_trait(Trait.WHOLE_PROFILE | Trait.DRAWN_OVER_STREAM)
    parents = nesting.at(nesting.nearest(counts, spans.parent), spans.parent, NONE)
    # Traced calls are frames already, and must not appear twice.
    is_call = structure.of_kind(Kind.PYTHON) & counts
    stacks = np.where(is_call | nesting.is_inside(is_call, spans.parent), 0, spans.stack)
    self_ns = _selected_self_ns(tables, selection)

    @functools.cache
    def node_of(parent: int, above: int, stack: int, label: int) -> int:
        return tree.child(tree.descend(parent, stack, above), events.labels[label].name)

    nodes = array("i", bytes(4 * len(spans)))
    for thread, run in nesting.runs(spans.thread):
        root = tree.root(thread)
        for first in range(run.start, run.stop, BATCH):
            progress.announce(f"folding span {first:,} of {len(spans):,}")
            rows = np.flatnonzero(counts[first : min(first + BATCH, run.stop)]) + first
            parent = parents[rows]
            columns = rows, parent, nesting.at(stacks, parent), stacks[rows], spans.label[rows]
            for row, up, above, stack, label in zipped(*columns):
                nodes[row] = node_of(root if up == NONE else nodes[up], above, stack, label)
    totals = np.zeros(max(nodes, default=0) + 1, np.int64)
    np.add.at(totals, np.asarray(nodes)[counts], self_ns[counts])
    return Counter({node: ns for node, ns in enumerate(totals.tolist()) if ns > 0})


def _selected_self_ns(tables: Tables, selection: Selection) -> Column:
    """A span that straddles an edge weighs only what it spent inside."""
    spans = tables.events.spans
    if selection.is_everything:
        return spans.self_ns
    inside = np.zeros(len(spans), np.int64)
    for thread, rows in nesting.runs(spans.thread):
        inside[rows] = selection.durations(thread, rows)
    own, children = inside.copy(), spans.parent != NONE
    np.subtract.at(own, spans.parent[children], inside[children])
    return np.where(inside == spans.dur_ns, spans.self_ns, own.clip(0, spans.self_ns))


def _sample_weights(tables: Tables, selection: Selection, tree: _Tree) -> Counter[int]:
    samples = tables.events.samples
    kept = samples.take(selection.moments(samples.thread, samples.time_ns))
    chosen = tables.from_columns(thread=kept.thread, time_ns=kept.time_ns)
    totals = tables.rows(f"""
        select thread, stack, running, sum(weight_ns)
        from _samples semi join {chosen} using (thread, time_ns)
        where is_charged and not in_work group by all order by all""")
    tables.release(chosen)
    weights: Counter[int] = Counter()
    for thread, stack, running, ns in totals:
        node = tree.descend(tree.root(thread), stack)
        weights[tree.child(node, "[python]" if running else "[waiting]")] += ns
    return weights
