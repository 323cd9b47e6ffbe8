"""What is worked out from the events: phases, steps, and whose line each span is charged to."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property

import numpy as np

from tapeline.events import NONE, Column, Events, Label, Points, SpanFlag, Spans, nesting
from tapeline.events.kinds import HOST_WORK, FlowKind, Kind
from tapeline.events.nesting import at
from tapeline.events.traits import Trait
from tapeline.model.flops import flops_of
from tapeline.model.launches import Launches
from tapeline.model.sites import Site, sites_of


class Phase(IntEnum):
    NONE = 0
    DATA = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4


def _phase_opened_by(label: Label) -> Phase:
    traits = label.traits
    if label.is_autograd_node or traits & (Trait.NODE_WRAPPER | Trait.BACKWARD_PASS):
        return Phase.BACKWARD
    if traits & (Trait.LOADER_NEXT | Trait.BATCH_FETCH):
        return Phase.DATA
    return Phase.OPTIMIZER if traits & (Trait.OPTIMIZER_STEP | Trait.ZERO_GRAD) else Phase.NONE


class Structure:
    """What each span is part of, and is charged to. Each column has a value for each span."""

    def __init__(self, events: Events) -> None:
        self.events = events
        self.launches = Launches(events)

    @property
    def spans(self) -> Spans:
        return self.events.spans

    @cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.events)

    @cached_property
    def process_of_thread(self) -> Column:
        return np.array([thread.process for thread in self.events.threads], np.int32)

    @cached_property
    def rows_of_process(self) -> dict[int, slice]:
        return dict(nesting.runs(self.process_of_thread[self.spans.thread]))

    @cached_property
    def rows_of_thread(self) -> dict[int, slice]:
        return dict(nesting.runs(self.spans.thread))

    def points_of(self, kind: Kind, process: int) -> Points:
        """In order of time."""
        points = self.events.points
        is_kind = np.array([label.kind == kind for label in self.events.labels])[points.label]
        rows = np.flatnonzero(is_kind & (self.process_of_thread[points.thread] == process))
        return points.take(rows[np.argsort(points.time_ns[rows], kind="stable")])

    def by_label(self, value: Callable[[Label], int], dtype: str = "?") -> Column:
        return np.array([value(label) for label in self.events.labels], dtype)[self.spans.label]

    def of_kind(self, *kinds: Kind) -> Column:
        return self.events.labels.are(*kinds)[self.spans.label]

    def with_trait(self, trait: Trait) -> Column:
        return self.events.labels.have(trait)[self.spans.label]

    def by_site(self, value: Callable[[Site], int], stacks: Column, dtype: str = "?") -> Column:
        return np.array([value(site) for site in self.sites], dtype)[stacks]

    @cached_property
    def is_compiling(self) -> Column:
        """Inside a compilation, where operators are traced on fake tensors and do no work."""
        compilations = self.of_kind(Kind.COMPILE)
        return nesting.is_inside(compilations, self.spans.parent)

    @cached_property
    def is_operator(self) -> Column:
        return np.logical_and(self.of_kind(Kind.OPERATOR), ~self.is_compiling)

    @cached_property
    def is_outermost(self) -> Column:
        """An operator, compilation or collection inside no other."""
        is_work = self.of_kind(*HOST_WORK)
        return np.logical_and(is_work, ~nesting.is_inside(is_work, self.spans.parent))

    @cached_property
    def work_ns(self) -> Column:
        """Self time; an operator also gets that of the ranges and traced calls inside it.

        Summed over operators, compilations and collections, it counts each moment once.
        """
        spans = self.spans
        is_work = self.of_kind(*HOST_WORK) & ~self.is_compiling
        inside = np.flatnonzero(~is_work & nesting.is_inside(is_work, spans.parent))
        if not len(inside):
            return spans.self_ns
        work_ns = spans.self_ns.copy()
        np.add.at(work_ns, nesting.nearest(is_work, spans.parent)[inside], spans.self_ns[inside])
        return work_ns

    @cached_property
    def in_work(self) -> Column:
        return nesting.is_inside(self.is_outermost, self.spans.parent)

    @cached_property
    def opened_phase(self) -> Column:
        return self.by_label(_phase_opened_by, "u1")

    @cached_property
    def evident_phase(self) -> Column:
        """The phase, where it can be told without knowing the steps."""
        spans, opened = self.spans, self.opened_phase
        phase = at(opened, nesting.nearest(opened != 0, spans.parent))
        in_module = self.by_site(lambda site: site.module != 0, spans.stack)
        # An optimizer runs without gradients, so what records them in its step is a closure.
        in_step = self.is_operator & (phase == Phase.OPTIMIZER)
        # Older versions of torch number operators whether or not they record gradients.
        records = spans.has(SpanFlag.HAS_LINK) & (not self.events.is_imported)
        closure = in_step & self.is_outermost & (in_module | records)
        if closure.any():
            phase[in_step & (nesting.nearest(closure, spans.parent) != NONE)] = Phase.FORWARD
        phase[(phase == Phase.NONE) & (in_module | self.with_trait(Trait.FORWARD_PASS))] = (
            Phase.FORWARD
        )
        clips = self.by_site(lambda site: site.clips_gradients, spans.stack)
        phase[clips & self.is_operator] = Phase.OPTIMIZER
        in_backward = self.by_site(lambda site: site.in_backward, spans.stack)
        phase[in_backward & (phase != Phase.DATA)] = Phase.BACKWARD
        phase[self.is_compiling | self.of_kind(Kind.COMPILE)] = Phase.NONE
        return phase

    @cached_property
    def backward_links(self) -> tuple[Column, Column]:
        """Rows of forward operators, and of the autograd nodes that they made."""
        spans = self.spans
        is_node = self.by_label(lambda label: label.is_autograd_node)
        has_link = spans.has(SpanFlag.HAS_LINK)
        pairs = [self.events.flows.of_kind(FlowKind.BACKWARD)]
        is_forward = has_link & (self.opened_phase != Phase.BACKWARD) & ~self.is_compiling
        for rows in self.rows_of_process.values() if is_node.any() else ():
            nodes = np.flatnonzero(is_node[rows] & has_link[rows]) + rows.start
            forward = np.flatnonzero(is_forward[rows]) + rows.start
            if not len(nodes) or not len(forward):
                continue
            # Operators start with the number that the next node will get, so its maker is the
            # last one with that number; or with a slightly lower one, if it made several.
            links = spans.link[forward]
            forward = forward[np.append(links[1:] != links[:-1], True)]
            forward = forward[np.argsort(spans.link[forward], kind="stable")]
            maker = forward[np.searchsorted(spans.link[forward], spans.link[nodes], "right") - 1]
            is_near = spans.link[nodes] - spans.link[maker] < 1024
            is_found = is_near & (spans.start_ns[maker] < spans.start_ns[nodes])
            pairs.append((maker[is_found], nodes[is_found]))
        return np.concatenate([f for f, _ in pairs]), np.concatenate([n for _, n in pairs])

    @cached_property
    def charged_stack(self) -> Column:
        """The span's own stack; in the backward pass, that of its forward operator."""
        spans = self.spans
        forward, nodes = self.backward_links
        launcher, launched = self.events.flows.of_kind(FlowKind.LAUNCH)
        if not len(nodes) and not len(launched):
            return spans.stack
        source = np.arange(len(spans), dtype=np.int32)
        source[launched] = launcher
        inherits = nesting.is_inside(self.opened_phase == Phase.BACKWARD, spans.parent)
        inherits &= ~self.by_site(lambda site: site.is_recomputed, spans.stack)
        inherits &= ~self.of_kind(Kind.PYTHON)
        source[inherits] = spans.parent[inherits]
        source[nodes] = forward

        # The engine wraps each node in a span that also sums the node's results.
        is_wrapper = self.with_trait(Trait.NODE_WRAPPER)
        wrapped = at(is_wrapper, spans.parent[nodes])
        source[spans.parent[nodes[wrapped]]] = forward[wrapped]
        # A gradient is stored straight after the node that made it, and has no number of its own.
        wrappers = np.flatnonzero(is_wrapper)
        stores = self.with_trait(Trait.STORES_GRADIENT)[wrappers]
        follows = stores[1:] & (spans.thread[wrappers[1:]] == spans.thread[wrappers[:-1]])
        source[wrappers[1:][follows]] = wrappers[:-1][follows]
        return spans.stack.take(nesting.follow(source))

    @cached_property
    def label_flops(self) -> list[int | None]:
        return [flops_of(label) for label in self.events.labels]

    @cached_property
    def bears_flops(self) -> Column:
        """The outermost span of a nested family that has a formula."""
        known = np.array([flops is not None for flops in self.label_flops])[self.spans.label]
        return np.logical_and(
            known & self.is_operator, ~nesting.is_inside(known, self.spans.parent)
        )

    @cached_property
    def flop_ns(self) -> Column:
        """How long a span's arithmetic took: on the device, if the host only queued it."""
        spans = self.spans
        if not self.launches.any:
            return spans.dur_ns
        flop_ns = self.launches.device_total_ns.copy()
        # Device events time only the outermost operator, and those inside share that time.
        rows = np.flatnonzero(self.bears_flops & (flop_ns == 0))
        outer = nesting.nearest(self.is_outermost, spans.parent)[rows]
        _, family, sizes = np.unique(outer, return_inverse=True, return_counts=True)
        flop_ns[rows] = at(self.launches.device_ns, outer) // sizes[family]
        return np.where(flop_ns, flop_ns, spans.dur_ns)

    @cached_property
    def is_recursive(self) -> Column:
        """Inside a span of the same name, whose total time includes it already."""
        spans = self.spans
        numbers: dict[str, int] = {}
        name = self.by_label(lambda label: numbers.setdefault(label.name, len(numbers)), "i4")
        is_recursive = np.zeros(len(spans), bool)
        rows = np.flatnonzero(spans.parent != NONE).astype(np.int32)
        ancestors = spans.parent[rows]
        # Most spans run out of ancestors at once. The few deep ones are walked one by one.
        for _ in range(64):
            is_same = name[ancestors] == name[rows]
            is_recursive[rows[is_same]] = True
            ancestors = spans.parent[ancestors]
            goes_on = ~is_same & (ancestors != NONE)
            rows, ancestors = rows[goes_on], ancestors[goes_on]
        if len(rows):
            _mark_deep_recursion(spans, name, rows, is_recursive)
        return is_recursive

    def thread_work(self, is_chosen: Column) -> Iterator[tuple[int, nesting.Intervals]]:
        """When each thread was inside a chosen span."""
        for thread, rows in nesting.runs(self.spans.thread):
            start = self.spans.start_ns[rows][is_chosen[rows]]
            end = start + self.spans.dur_ns[rows][is_chosen[rows]]
            yield thread, nesting.Intervals.merged(start, end)


def _mark_deep_recursion(spans: Spans, name: Column, rows: Column, is_recursive: Column) -> None:
    """By time instead of by ancestry, which would be quadratic."""
    relevant = np.flatnonzero(np.isin(name, name[rows]) & ~spans.has(SpanFlag.OVERLAPS))
    relevant = relevant[np.argsort(name[relevant], kind="stable")]
    for _, same in nesting.runs(name[relevant].astype(np.int64) << 32 | spans.thread[relevant]):
        group = relevant[same]
        is_recursive[group[1:]] |= (
            np.maximum.accumulate(spans.end_ns(group))[:-1] > spans.start_ns[group[1:]]
        )
