"""Time by stack, from the user's frames down to operators, charged as the rankings charge it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.time.paths import CostsByPath, PathCost
from tapeline.events import NONE, Pool
from tapeline.events.kinds import DEVICE_WORK, Kind
from tapeline.model.account.entries import Reason
from tapeline.model.packages import package_of
from tapeline.model.run import Run
from tapeline.model.units import MAIN_LOOP
from tapeline.schema.layout import Origin

_STATES = {
    Reason.PYTHON: "python",
    Reason.TRACED: "python",
    Reason.RUNNING: "running",
    Reason.WAITING: "waiting",
}
_NODES = 20_000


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


def flames(run: Run) -> list[Flame]:
    """Of host time and of device time; and again unfolded, if that shows more."""
    found = []
    processes = run.results(CostsByPath.of(run))
    for index, measure in enumerate(("host", "device")):
        costs = [cost for process in processes for cost in process[index]]
        costs = [cost for cost in costs if cost.state != Reason.IDLE]
        if costs:
            found.append(_flame(run, costs, measure, is_folded=True))
            if any(node.kind == "library" for node in found[-1].nodes):
                found.append(_flame(run, costs, measure, is_folded=False))
    return found


def _flame(run: Run, costs: list[PathCost], measure: str, is_folded: bool) -> Flame:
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
        state = _STATES[cost.state] if cost.state else None
        for kind, name in [(state, f"[{state}]")] if state else cost.path:
            # The engine wraps each autograd node in a span that only repeats its name.
            if (kind, name) != (nodes[node].kind, nodes[node].name):
                phase = cost.phase if kind in (Kind.OPERATOR, Kind.RUNTIME, *DEVICE_WORK) else None
                node = nodes.add(Node(node, kind, name, phase=phase))
        leaves.append(node)
    times = np.zeros((len(nodes), 2), np.int64)
    np.add.at(
        times, leaves, [(cost.ns, cost.elapsed_ns * (cost.loop == MAIN_LOOP)) for cost in costs]
    )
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
            chain.append(Node(0, "library", package_of(frame) or "library"))
    return chain
