"""Time by stack, from the user's frames down to operators, charged as the rankings charge it."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Label, Pool, nesting
from tapeline.events.kinds import DEVICE_WORK, Kind
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import PROFILER_STEP_NAME, Trait, plain_name
from tapeline.model.account.entries import Reason, is_work
from tapeline.model.account.tally import Tally
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.units import MAIN_LOOP
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Origin

_STATES = {
    Reason.PYTHON: "python",
    Reason.TRACED: "python",
    Reason.RUNNING: "running",
    Reason.WAITING: "waiting",
}
_NODES = 20_000
_PACKAGE = re.compile(r".*-packages/([^/.]+)|([^/.]+)")


class Node(NamedTuple):
    parent: int
    kind: str  # all, process, thread, frame, library, python, waiting, or a span's kind
    name: str
    file: str | None = None
    line: int | None = None
    phase: str | None = None


@dataclass(frozen=True)
class Flame:
    """Parents come first. Times include children, and so also those too thin to be listed."""

    measure: str  # host or device
    is_folded: bool
    nodes: list[Node]
    total_ns: list[int]
    steady_ns: list[int]  # in steps past warm-up


class _Cost(NamedTuple):
    thread: int
    site: int
    path: list[tuple[str, str]]  # the kind and name of each span, outermost first
    phase: str | None
    ns: int
    steady_ns: int


def flames(run: Run) -> list[Flame]:
    """Of host time and of device time; and again unfolded, if that shows more."""
    found = []
    processes = run.results(CostsByPath.of(run))
    for index, measure in enumerate(("host", "device")):
        costs = [cost for process in processes for cost in process[index]]
        if costs:
            found.append(_flame(run, costs, measure, is_folded=True))
            if any(node.kind == "library" for node in found[-1].nodes):
                found.append(_flame(run, costs, measure, is_folded=False))
    return found


_Path = tuple[int, tuple[str, str]]  # its parent, and the kind and name of its last span


@dataclass(frozen=True)
class CostsByPath(Reduction[tuple[Tally, Sums], tuple[list[_Cost], list[_Cost]]]):
    """The host's, and the device's under what launched them."""

    has_python: bool
    paths: Pool[_Path] = field(default_factory=lambda: Pool((0, ("", ""))), compare=False)
    needs = Need.ACCOUNT

    @classmethod
    def of(cls, run: Run) -> "CostsByPath":
        """With no stacks or samples, the ranges around the operators are the only outline."""
        return cls(len(run.events.frames) > 1 or len(run.events.samples) > 0)

    def reduce(self, window: Window) -> tuple[Tally, Sums]:
        structure, spans, entries = window.structure, window.spans, window.account
        rows, launches = np.arange(len(spans)), structure.launches
        is_drawn = structure.is_on_host & ~structure.is_compiling
        is_drawn &= (
            structure.work == rows
            if self.has_python
            else ~structure.with_trait(Trait.WHOLE_PROFILE)
        )
        drawn = nesting.nearest(is_drawn, spans.parent)
        above, owner = spans.parent.copy(), spans.thread.copy()
        above[launches.work] = launches.launcher
        owner[launches.work] = np.where(
            launches.launcher == NONE, owner[launches.work], at(owner, launches.launcher)
        )
        is_drawn[launches.work] = True
        path = self._paths(window, is_drawn, at(drawn, above, NONE))

        span, work = at(drawn, entries.span, NONE), window.device_time
        keys = {"site": entries.site, "path": at(path, span), "phase": at(window.phase, span)}
        ns = work.of(spans.dur_ns)
        columns = {"thread": owner, "site": window.site, "path": path, "phase": window.phase}
        return Tally.of(entries, window.units, keys), Sums(
            {name: column[work.row] for name, column in columns.items()},
            ns=ns,
            steady_ns=ns * (work.loop == MAIN_LOOP),
        )

    def _paths(self, window: Window, is_drawn: Column, parent: Column) -> Column:
        """Each span's nesting of names, or 0."""
        path, rows = np.zeros(len(parent), np.int32), np.flatnonzero(is_drawn)
        for level in nesting.rows_by(nesting.depths(parent)[rows]).values():
            key = (
                at(path, parent[rows[level]]).astype(np.int64) << 32
                | window.spans.label[rows[level]]
            )
            distinct, inverse = np.unique(key, return_inverse=True)
            names = (
                (one >> 32, _name(window.labels[one & 0xFFFFFFFF])) for one in distinct.tolist()
            )
            path[rows[level]] = np.array(list(map(self.paths.add, names)))[inverse]
        return path

    def finish(
        self, partial: tuple[Tally, Sums], skeleton: Skeleton
    ) -> tuple[list[_Cost], list[_Cost]]:
        (tally, work), host = partial, []
        for row in tally.filled().rows():
            steady_ns = row.elapsed_ns * (row.loop == MAIN_LOOP)
            if row.path and (is_work(row.reason) or not self.has_python):
                host.append(self._cost(row, steady_ns))
            elif state := _STATES.get(row.reason):
                host.append(
                    _Cost(row.thread, row.site, [(state, f"[{state}]")], None, row.ns, steady_ns)
                )
        return host, [self._cost(row, row.steady_ns) for row in work.rows()]

    def _cost(self, row: Any, steady_ns: int) -> _Cost:
        names, index = [], row.path
        while index:
            index, name = self.paths[index]
            names.append(name)
        phase = Phase(row.phase).name.lower() if row.phase else None
        return _Cost(row.thread, row.site, names[::-1], phase, row.ns, steady_ns)


def _name(label: Label) -> tuple[str, str]:
    is_step = label.traits & Trait.PROFILER_STEP
    return label.kind, PROFILER_STEP_NAME if is_step else plain_name(label.name)


def _flame(run: Run, costs: list[_Cost], measure: str, is_folded: bool) -> Flame:
    events = run.events
    nodes = Pool(Node(NONE, "all", "all"))
    threads = {events.threads[cost.thread] for cost in costs}
    has_processes = len({thread.process for thread in threads}) > 1

    @functools.cache
    def node_of(index: int, site: int) -> int:
        node, thread = 0, events.threads[index]
        if has_processes:
            node = nodes.add(Node(node, "process", str(thread.process)))
        # A stack says more than a thread, and a backward pass may run on a thread of its own.
        chain = _chain(run, site, is_folded)
        if not chain and len(threads) > 1:
            node = nodes.add(Node(node, "thread", thread.name or f"thread {thread.tid}"))
        for link in chain:
            node = nodes.add(link._replace(parent=node))
        return node

    leaves = []
    for cost in costs:
        node = node_of(cost.thread, cost.site)
        for kind, name in cost.path:
            # The engine wraps each autograd node in a span that only repeats its name.
            if (kind, name) != (nodes[node].kind, nodes[node].name):
                phase = cost.phase if kind in (Kind.OPERATOR, Kind.RUNTIME, *DEVICE_WORK) else None
                node = nodes.add(Node(node, kind, name, phase=phase))
        leaves.append(node)
    times = np.zeros((len(nodes), 2), np.int64)
    np.add.at(times, leaves, [(cost.ns, cost.steady_ns) for cost in costs])
    for index in range(len(nodes) - 1, 0, -1):
        times[nodes[index].parent] += times[index]
    # A parent is at least as long as its child and comes before it, so it is never the one cut.
    kept = np.sort(np.argsort(-times[:, 0], kind="stable")[:_NODES]).tolist()
    number = {NONE: NONE} | {index: position for position, index in enumerate(kept)}
    listed = [nodes[index]._replace(parent=number[nodes[index].parent]) for index in kept]
    return Flame(measure, is_folded, listed, *times[kept].T.tolist())


def _chain(run: Run, site: int, is_folded: bool) -> list[Node]:
    """Outermost first. Python's and torch's frames are left out, and a library's fold into one."""
    chain: list[Node] = []
    for index in reversed(run.glossary.frames_of(site)):
        frame = run.events.frames[index]
        if run.glossary.sites[index].own == index:
            chain.append(Node(0, "frame", frame.function, frame.file, frame.line))
        elif frame.origin == Origin.LIBRARY and not is_folded:
            chain.append(Node(0, "library", frame.function, frame.file, frame.line))
        elif frame.origin == Origin.LIBRARY and not (chain and chain[-1].kind == "library"):
            package = _PACKAGE.search(frame.file)
            chain.append(Node(0, "library", (package[1] or package[2]) if package else "library"))
    return chain
