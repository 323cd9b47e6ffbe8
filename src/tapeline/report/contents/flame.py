"""Time by stack, from the user's frames down to operators, charged as the rankings charge it."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Label, Pool, nesting
from tapeline.events.kinds import DEVICE_WORK, HOST_WORK, Kind
from tapeline.events.nesting import at
from tapeline.events.traits import PROFILER_STEP_NAME, Trait, plain_name
from tapeline.model.private_tables import frames_of
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables
from tapeline.report.contents.tracks import depths
from tapeline.schema.layout import Origin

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


def flames(tables: Tables) -> list[Flame]:
    """Of host time and of device time; and again unfolded, if that shows more."""
    found = []
    for measure, costs in _costs(tables).items():
        if costs:
            found.append(_flame(tables, costs, measure, is_folded=True))
            if any(node.kind == "library" for node in found[-1].nodes):
                found.append(_flame(tables, costs, measure, is_folded=False))
    return found


def _costs(tables: Tables) -> dict[str, list[_Cost]]:
    events, structure, spans = tables.events, tables.structure, tables.events.spans
    # With no stacks or samples, the ranges around the operators are the only outline there is.
    has_python = len(events.frames) > 1 or len(events.samples) > 0
    on_host = structure.by_label(
        lambda label: (
            label.kind in HOST_WORK if has_python else not label.traits & Trait.WHOLE_PROFILE
        )
    )
    on_host &= np.array([not thread.device for thread in events.threads], bool)[spans.thread]
    on_host &= ~structure.is_compiling
    # Device work goes under what launched it.
    work, launcher = structure.launches.work, structure.launches.launcher
    on_device, above, owner = np.zeros(len(spans), bool), spans.parent.copy(), spans.thread.copy()
    on_device[work], on_host[work], above[work] = True, False, launcher
    owner[work] = spans.thread[np.where(launcher == NONE, work, launcher)]
    parent = at(nesting.nearest(on_host, spans.parent), above, NONE)
    paths, path = _paths(tables, on_host | on_device, parent)
    own_ns = structure.work_ns if has_python else spans.self_ns
    columns = tables.widened(
        "_spans",
        path=path,
        on_device=on_device,
        owner=owner,
        ns=np.where(on_device, spans.dur_ns, own_ns),
    )
    rows = tables.rows(f"""
        select on_device, owner, site, path, phase, sum(ns), sum(if(steady, ns, 0))
        from {columns} where path != 0 group by all order by all""")
    tables.release(columns)

    @functools.cache
    def names(index: int) -> list[tuple[str, str]]:
        found = []
        while index:
            index, name = paths[index]
            found.append(name)
        return found[::-1]

    costs: dict[str, list[_Cost]] = {"host": [], "device": []}
    for is_device, thread, site, index, phase, *times in rows:
        name = Phase(phase).name.lower() if phase else None
        costs["device" if is_device else "host"].append(
            _Cost(thread, site, names(index), name, *times)
        )
    for thread, site, state, *times in tables.rows("""
        select thread, site, spent_on, sum(ns), sum(if(steady, ns, 0)) from _costs
        where spent_on in ('python', 'running', 'waiting') group by all order by all"""):
        costs["host"].append(_Cost(thread, site, [(state, f"[{state}]")], None, *times))
    return costs


def _paths(
    tables: Tables, counts: Column, parent: Column
) -> tuple[list[tuple[int, tuple[str, str]]], Column]:
    """Each distinct nesting of names, as its parent and its last name; and each span's, or 0."""
    names: Pool[tuple[str, str]] = Pool()
    name = tables.structure.by_label(lambda label: names.add(_name(label)), "i4")
    paths, path = [(0, ("", ""))], np.zeros(len(parent), np.int32)
    rows = np.flatnonzero(counts).astype(np.int32)
    depth = depths(parent)[rows]
    order = np.argsort(depth, kind="stable")
    for _, part in nesting.runs(depth[order]):
        level = rows[order[part]]
        key = at(path, parent[level]).astype(np.int64) << 32 | name[level]
        distinct = np.unique(key)
        path[level] = len(paths) + np.searchsorted(distinct, key)
        paths += [(one >> 32, names[one & 0xFFFFFFFF]) for one in distinct.tolist()]
    return paths, path


def _name(label: Label) -> tuple[str, str]:
    is_step = label.traits & Trait.PROFILER_STEP
    return label.kind, PROFILER_STEP_NAME if is_step else plain_name(label.name)


def _flame(tables: Tables, costs: list[_Cost], measure: str, is_folded: bool) -> Flame:
    events = tables.events
    nodes = Pool(Node(NONE, "all", "all"))
    threads = {events.threads[cost.thread] for cost in costs}
    has_processes = len({thread.process for thread in threads}) > 1

    @functools.cache
    def node_of(index: int, site: int) -> int:
        node, thread = 0, events.threads[index]
        if has_processes:
            node = nodes.add(Node(node, "process", str(thread.process)))
        # A stack says more than a thread, and a backward pass may run on a thread of its own.
        chain = _chain(tables, site, is_folded)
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
            if (kind, name) != nodes[node][1:3]:
                phase = cost.phase if kind in (Kind.OPERATOR, Kind.RUNTIME, *DEVICE_WORK) else None
                node = nodes.add(Node(node, kind, name, phase=phase))
        leaves.append(node)
    times = np.zeros((len(nodes), 2), np.int64)
    np.add.at(times, leaves, [cost[-2:] for cost in costs])
    for index in range(len(nodes) - 1, 0, -1):
        times[nodes[index].parent] += times[index]
    # A parent is at least as long as its child and comes before it, so it is never the one cut.
    kept = np.sort(np.argsort(-times[:, 0], kind="stable")[:_NODES]).tolist()
    number = {NONE: NONE} | {index: position for position, index in enumerate(kept)}
    listed = [nodes[index]._replace(parent=number[nodes[index].parent]) for index in kept]
    return Flame(measure, is_folded, listed, *times[kept].T.tolist())


def _chain(tables: Tables, site: int, is_folded: bool) -> list[Node]:
    """Outermost first. Python's and torch's frames are left out, and a library's fold into one."""
    chain: list[Node] = []
    for index in reversed(frames_of(tables, site)):
        frame = tables.events.frames[index]
        if tables.structure.sites[index].own == index:
            chain.append(Node(0, "frame", frame.function, frame.file, frame.line))
        elif frame.origin == Origin.LIBRARY and not is_folded:
            chain.append(Node(0, "library", frame.function, frame.file, frame.line))
        elif frame.origin == Origin.LIBRARY and not (chain and chain[-1].kind == "library"):
            package = _PACKAGE.search(frame.file)
            chain.append(Node(0, "library", (package[1] or package[2]) if package else "library"))
    return chain
