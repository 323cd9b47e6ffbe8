"""Writes folded stacks for flame graphs: frames joined by semicolons, and then nanoseconds."""

import functools
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.errors import TraceError
from tapeline.escaping import printable
from tapeline.events import NONE, Column, Pool, nesting
from tapeline.events.kinds import Kind
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait
from tapeline.model.account.entries import Reason, is_sample
from tapeline.model.account.tally import Tally
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction, Run
from tapeline.model.selected import Selected
from tapeline.model.sheets import Sheet, sheets
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Origin
from tapeline.units import place
from tapeline.writers.timeline import BATCH, process_title, thread_title, zipped

_LEAVES = {Reason.PYTHON: "[python]", Reason.RUNNING: "[python]", Reason.WAITING: "[waiting]"}
_DEEPEST = 1000  # each line spells its whole stack, so a file grows with the square of this


def chunks(selected: Selected) -> Iterator[bytes]:
    tree = _Tree(selected.run)
    folder, weights = _Folder(selected, tree), Counter[int]()
    for found in map(folder.weights, sheets(selected, "folding the spans")):
        weights.update(found)
    weights += _sample_weights(selected, tree)
    selected.require(weights, "spans or samples")
    if not weights:
        raise TraceError("The trace has no spans or samples to fold. Record a longer run.")
    for node, ns in sorted(weights.items()):
        yield f"{tree.path(node)} {ns}\n".encode()


class _Tree:
    """Every distinct stack is a node: a name beneath its parent."""

    def __init__(self, run: Run) -> None:
        self._glossary, self._events = run.glossary, run.events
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
        sites, frames = self._glossary.sites, self._events.frames
        return [
            index
            for index in reversed(self._glossary.frames_of(stack))
            if sites[index].own == index or frames[index].origin == Origin.LIBRARY
        ]


def _has_samples(run: Run, process: int) -> bool:
    return bool(run.skeleton(process).landmarks.marks(Landmark.SAMPLED))


class _Folder:
    """Weighs each span in the sheet in which it ends."""

    def __init__(self, selected: Selected, tree: _Tree) -> None:
        self._selected, self._events, self._tree = selected, selected.events, tree
        sampled = {one for one in selected.prepared() if _has_samples(selected.run, one)}
        threads = selected.events.threads
        self._is_sampled = np.array([t.process in sampled and not t.device for t in threads], bool)
        self._node_of = functools.cache(self._find_node)
        # The spans that come again, and how much of their children so far is selected.
        self._open_ids = self._in_children_ns = np.zeros(0, np.int64)

    def weights(self, sheet: Sheet) -> dict[int, int]:
        spans, labels = sheet.spans, self._events.labels
        # Samples account for the time between operators. Where there are none, every span counts.
        counts = (spans.is_in_work | ~self._is_sampled[spans.thread]) & spans.is_chosen
        counts &= ~labels.have(Trait.WHOLE_PROFILE | Trait.DRAWN_OVER_STREAM)[spans.label]
        parents = nesting.at(nesting.nearest(counts, spans.parent), spans.parent, NONE)
        # Traced calls are frames already, and must not appear twice.
        is_call = labels.are(Kind.PYTHON)[spans.label] & counts
        stacks = np.where(is_call | nesting.is_inside(is_call, spans.parent), 0, spans.stack)

        nodes, node_of = array("i", bytes(4 * len(spans))), self._node_of
        for thread, run in nesting.runs(spans.thread):
            root = self._tree.root(thread)
            for first in range(run.start, run.stop, BATCH):
                rows = np.flatnonzero(counts[first : min(first + BATCH, run.stop)]) + first
                parent = parents[rows]
                columns = rows, parent, nesting.at(stacks, parent), stacks[rows], spans.label[rows]
                for row, up, above, stack, label in zipped(*columns):
                    nodes[row] = node_of(root if up == NONE else nodes[up], above, stack, label)
        counts &= sheet.ends_here
        sums = Sums({"node": np.asarray(nodes)[counts]}, ns=self._selected_self_ns(sheet)[counts])
        return dict(sums.rows())

    def _find_node(self, parent: int, above: int, stack: int, label: int) -> int:
        tree = self._tree
        return tree.child(tree.descend(parent, stack, above), self._events.labels[label].name)

    def _selected_self_ns(self, sheet: Sheet) -> Column:
        """A span that straddles an edge of the selection weighs only what it spent inside."""
        spans = sheet.spans
        if self._selected.is_everything:
            return spans.self_ns
        inside = self._selected.durations(spans) * spans.is_chosen
        in_children = nesting.at(self._in_children_ns, nesting.find_rows(self._open_ids, spans.id))
        children = sheet.is_new & (spans.parent != NONE)
        np.add.at(in_children, spans.parent[children], inside[children])
        self._open_ids = spans.id[sheet.comes_again]
        self._in_children_ns = in_children[sheet.comes_again]
        own = (inside - in_children).clip(0, spans.self_ns)
        return np.where(inside == spans.dur_ns, spans.self_ns, own)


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


def _sample_weights(selected: Selected, tree: _Tree) -> Counter[int]:
    weights: Counter[int] = Counter()
    is_sampled = any(_has_samples(selected.run, process) for process in selected.processes)
    for sums in selected.part.results(_SampledStacks()) if is_sampled else ():
        for row in sums.rows():
            if row.reason in _LEAVES:
                node = tree.descend(tree.root(row.thread), row.stack)
                weights[tree.child(node, _LEAVES[row.reason])] += row.ns
    return weights
