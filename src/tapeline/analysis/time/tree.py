"""The calls that took the time, from the user's lines down to operators and waits."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tapeline.analysis.scope import per_step, steady_step_count
from tapeline.analysis.time.folding import CallTree, Name, Node
from tapeline.analysis.time.lines import source_line
from tapeline.analysis.time.paths import CostsByPath, PathCost, with_traced_waits
from tapeline.errors import ArgumentError
from tapeline.events import Process
from tapeline.events.kinds import DEVICE_WORK, HOST_WORK
from tapeline.model.account.entries import Reason
from tapeline.model.run import Run
from tapeline.model.units import MAIN_LOOP
from tapeline.units import plural

_PERCENTS = (0.5, 1, 1.5, 2, 3, 5, 10)  # the first of these that fits is the default
_ROWS = 60
_FRAMES = ("line", "function", "import")
# A helper that waits for anything else is only waiting for work.
_BUSY_WAITS = ("disk", "network", "gil", "starved", "child")


@dataclass(frozen=True)
class Call:
    depth: int
    kind: str  # thread, line, function, import, a span's kind, running, waiting or rest
    name: str
    total_ns: int
    total_per_step_ns: int | None
    device_ns: int | None
    file: str | None
    line: int | None  # of a library's function, its costliest
    source: str | None
    package: str | None
    library: str | None
    phase: str | None
    folded: int  # calls between its parent and it, which had next to no time of their own
    is_recursive: bool


@dataclass(frozen=True)
class Tree:
    """Each call comes before those that it made, and these add up to it."""

    percent: float  # of the busiest thread's time; shorter calls are summed as the rest
    calls: list[Call]


class _Threads(NamedTuple):
    """Those that share a tree."""

    is_worker: bool
    thread: str  # empty for the main one
    program: str
    has_rank: bool


def call_tree(
    run: Run, depth: int | None = None, percent: float | None = None, fold: bool = True
) -> Tree:
    """Of all threads and processes over the whole run."""
    if depth is not None and depth < 1:
        raise ArgumentError(f"A tree cannot have a depth of {depth}. Give 1 or more.")
    if percent is not None and not 0 <= percent <= 100:
        raise ArgumentError(f"{percent:g} is no percentage of the time. Give one from 0 to 100.")
    roots = _roots(run, fold)
    steps = sum(map(steady_step_count, run.skeletons))
    for least in _PERCENTS if percent is None else (percent,):
        pruner = _Pruner(roots, least, depth, fold, steps, run.events.sources)
        calls = list(pruner.calls())
        if sum(call.kind != "rest" for call in calls) <= _ROWS or (not fold and least >= 2):
            break
    return Tree(least, calls)


def _roots(run: Run, fold: bool) -> list[Node]:
    """The main threads first, and then the busiest."""
    events, costs = run.events, defaultdict[_Threads, list[tuple[PathCost, bool]]](list)
    members: defaultdict[_Threads, set[int]] = defaultdict(set)
    is_started = _on_started_thread(run)
    for found in run.results(CostsByPath.of(run)):
        every = with_traced_waits(run, found.host)
        host = (one for one in every if one.state != Reason.IDLE or one.reason in _BUSY_WAITS)
        for on_device, rows in enumerate((host, found.device)):
            for cost in rows:
                thread, name = events.threads[cost.thread], ""
                process = events.processes[thread.process]
                # What autograd's thread or torch's pool does for a line goes with that line.
                is_helper = is_started[cost.site] or (not cost.site and len(events.frames) == 1)
                if (is_helper or thread.device) and not events.is_main(cost.thread):
                    name = thread.device or re.sub(r"\d+", "*", thread.name or "thread")
                has_rank = process.rank is not None
                program = "" if process.is_worker or has_rank else process.name or ""
                key = _Threads(process.is_worker, name, program, has_rank)
                costs[key].append((cost, bool(on_device)))
                members[key].add(cost.thread)
    roots = {}
    for key, mine in costs.items():
        tree = CallTree(run, Name("thread", _title(run, key, members[key])), fold)
        for cost, on_device in mine:
            node = tree.node_of(cost.site, cost.ns)
            for leaf in _leaves(cost, node.name.kind == "import"):
                node = node.child(leaf)
            node.ns += cost.ns * (not on_device)
            node.device_ns += cost.ns * on_device
            node.steady_ns += cost.elapsed_ns * (cost.loop == MAIN_LOOP and not on_device)
        tree.finish()
        roots[key] = tree.root

    def order(key: _Threads) -> tuple[object, ...]:
        return key.is_worker or bool(key.thread), -roots[key].device_ns, -roots[key].ns, key

    return [roots[key] for key in sorted(roots, key=order)]


def _on_started_thread(run: Run) -> list[bool]:
    """For each frame, whether its stack is that of a thread that Python started."""
    found = [False]
    for frame in run.events.frames[1:]:
        is_start = frame.function.endswith("_bootstrap") and frame.file.endswith("threading.py")
        found.append(found[frame.caller] or is_start)
    return found


def _title(run: Run, key: _Threads, threads: set[int]) -> str:
    events = run.events
    processes = [events.processes[n] for n in {events.threads[one].process for one in threads}]
    program = _processes(key, processes)
    if not key.thread:
        return program
    first = events.threads[min(threads)]
    if first.device:
        return f"{first.device} of {program}, with no launch in the trace"
    if len(threads) == 1:
        return f"thread {first.name or first.tid} of {program}"
    return f"{len(threads):,} threads{f' {key.thread}' * bool(first.name)} of {program}"


def _processes(key: _Threads, processes: list[Process]) -> str:
    program, count = min(one.name or "the program" for one in processes), len(processes)
    if key.is_worker:
        return plural(count, "DataLoader worker")
    if key.has_rank:
        ranks = {one.rank for one in processes}
        whose = f"rank {processes[0].rank}" if len(ranks) == 1 else f"{len(ranks):,} ranks"
        return f"{program} on {whose}" if len({one.name for one in processes}) == 1 else whose
    return program + f" in {count:,} processes" * (count > 1)


def _leaves(cost: PathCost, is_import: bool) -> Iterator[Name]:
    """The ranges that stand in for a stack, if it has none, and then the outermost operator."""
    if is_import and not cost.waits:
        return  # what an import runs is all its own
    if cost.state:
        library = cost.library if cost.reason != "starved" else None
        yield Name(
            "waiting" if cost.waits else "running", cost.reason or "unknown", library=library
        )
    for kind, name in cost.path:
        is_last = kind in (*HOST_WORK, *DEVICE_WORK)
        phase = cost.phase if is_last and cost.phase == "backward" else None
        yield Name(str(kind), name, phase=phase)
        if is_last:
            return


class _Pruner:
    def __init__(
        self,
        roots: list[Node],
        percent: float,
        depth: int | None,
        folds: bool,
        steps: int,
        sources: Mapping[str, str],
    ) -> None:
        self._roots, self._depth, self._folds = roots, depth, folds
        self._steps, self._sources = steps, sources
        self._least_ns = max(1, percent / 100 * max((one.ns for one in roots), default=0))
        self._least_device_ns = max(1, percent / 100 * sum(one.device_ns for one in roots))

    def calls(self) -> Iterator[Call]:
        # With a list of its own, since a stack can be deeper than Python's.
        pending = [(root, 0, 0) for root in reversed(self._roots) if self._matters(root)]
        while pending:
            node, depth, folded = pending.pop()
            yield self._call(node, depth, folded)
            if depth != self._depth:
                pending += [(one, depth + 1, n) for one, n in reversed(self._shown_under(node))]

    def _matters(self, node: Node) -> bool:
        return node.ns >= self._least_ns or node.device_ns >= self._least_device_ns

    def _children(self, node: Node) -> list[Node]:
        def order(one: Node) -> tuple[object, ...]:
            return -one.device_ns, -one.ns, *map(str, one.name)

        return sorted(filter(self._matters, node.children.values()), key=order)

    def _shown_under(self, node: Node) -> list[tuple[Node, int]]:
        shown = [self._past_chain(node, child) for child in self._children(node)]
        rest = Node(Name("rest", "the rest"))
        for field in ("ns", "device_ns", "steady_ns"):
            setattr(rest, field, getattr(node, field) - sum(getattr(x, field) for x, _ in shown))
        return shown + [(rest, 0)] * bool(shown and (rest.ns or rest.device_ns))

    def _past_chain(self, parent: Node, node: Node) -> tuple[Node, int]:
        """Of a chain of calls within a package, the way in and the end say all there is."""
        folded = 0
        while self._folds and node.name.kind == "function" == parent.name.kind:
            children, is_layer = self._children(node), node.name.name.endswith(".forward")
            if is_layer or len(children) != 1 or children[0].name.kind not in _FRAMES:
                break
            (child,) = children
            lost = Node(
                node.name, ns=node.ns - child.ns, device_ns=node.device_ns - child.device_ns
            )
            if node.name.package != parent.name.package or self._matters(lost):
                break
            node, folded = child, folded + 1
        return node, folded

    def _call(self, node: Node, depth: int, folded: int) -> Call:
        kind, name, file, line, package, phase, library = node.name
        if file and line is None:
            line = max(sorted(node.lines), key=node.lines.__getitem__, default=None)
        return Call(
            depth,
            kind,
            name,
            node.ns,
            per_step(node.steady_ns or None, self._steps),
            node.device_ns or None,
            file,
            line,
            source_line(self._sources, file, line) if file and line else None,
            package,
            library,
            phase,
            folded,
            node.is_recursive,
        )
