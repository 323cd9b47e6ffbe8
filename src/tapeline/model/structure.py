"""What is worked out from the events: phases, and whose line each span is charged to."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Column, Events, Label, SpanFlag, Spans, nesting
from tapeline.events import is_node as node_label
from tapeline.events.kinds import DEVICE_WORK, HOST_WORK, FlowKind, Kind
from tapeline.events.nesting import EVER, at
from tapeline.events.traits import Trait
from tapeline.model.glossary import Glossary
from tapeline.model.launches import Launches
from tapeline.model.makers import Makers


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
    if traits & (Trait.LOADER_NEXT | Trait.LOADER_TURNOVER | Trait.BATCH_FETCH):
        return Phase.DATA
    return Phase.OPTIMIZER if traits & (Trait.OPTIMIZER_STEP | Trait.ZERO_GRAD) else Phase.NONE


class Carried(NamedTuple):
    """What earlier excerpts have settled about charges."""

    rows: Column
    sites: Column  # that those rows are charged to
    makers: Makers  # with the site of each


class Structure:
    """What each span is part of, and is charged to. Each column has a value for each span."""

    def __init__(
        self,
        events: Events,
        glossary: Glossary | None = None,
        carried: Carried | None = None,
        has_charges: bool = True,
    ) -> None:
        """Without `has_charges`, earlier excerpts have not left what `charged_stack` needs."""
        self._has_charges = has_charges
        self.events, self.glossary = events, glossary or Glossary(events)
        self._carried = carried or Carried(np.zeros(0, int), np.zeros(0, int), Makers.of())
        self.launches = Launches(events)

    @property
    def spans(self) -> Spans:
        return self.events.spans

    @cached_property
    def parent(self) -> Column:
        """The span that each lies wholly within. One that outlives another is no part of that.

        A range can begin in an operator or in another range, and stay open when that has ended.
        """
        spans, parent = self.spans, self.spans.parent
        end = spans.end_ns(slice(None))
        rows = np.flatnonzero((end > at(end, parent, EVER)) & self.is_on_host)
        if len(rows):
            parent = parent.copy()
        while len(rows):
            parent[rows] = parent[parent[rows]]
            rows = rows[end[rows] > at(end, parent[rows], EVER)]
        return parent

    @cached_property
    def rows_of_process(self) -> dict[int, slice]:
        return dict(nesting.runs(self.glossary.process_of_thread[self.spans.thread]))

    def by_label(self, value: Callable[[Label], int], dtype: str = "?") -> Column:
        return np.array([value(label) for label in self.events.labels], dtype)[self.spans.label]

    def of_kind(self, *kinds: Kind) -> Column:
        return self._where_label(self.events.labels.are(*kinds))

    def with_trait(self, trait: Trait) -> Column:
        return self._where_label(self.events.labels.have(trait))

    def _where_label(self, is_chosen: Column) -> Column:
        if not is_chosen.any():
            return np.zeros(len(self.spans), bool)
        return is_chosen.take(self.spans.label)

    def by_site(self, field: str, stacks: Column) -> Column:
        return self.glossary.of_sites(field).take(stacks)

    @cached_property
    def is_on_host(self) -> Column:
        return ~(self.glossary.is_stream[self.spans.thread] | self.of_kind(*DEVICE_WORK))

    @cached_property
    def is_running(self) -> Column:
        """For each sample. The driver spins while it waits, which only looks like running."""
        samples = self.events.samples
        return np.logical_and(samples.running, ~self.by_site("awaits_device", samples.stack))

    @cached_property
    def is_compiling(self) -> Column:
        """Inside a compilation, where operators are traced on fake tensors and do no work."""
        compilations = self.of_kind(Kind.COMPILE)
        return nesting.is_inside(compilations, self.parent)

    @cached_property
    def is_operator(self) -> Column:
        return np.logical_and(self.of_kind(Kind.OPERATOR), ~self.is_compiling)

    @cached_property
    def is_outermost(self) -> Column:
        """An operator, compilation or collection inside no other."""
        is_work = self.of_kind(*HOST_WORK)
        return np.logical_and(is_work, ~nesting.is_inside(is_work, self.parent))

    @cached_property
    def work(self) -> Column:
        """The operator, compilation or collection whose time each span's own time is, or NONE."""
        return nesting.nearest(self.of_kind(*HOST_WORK) & ~self.is_compiling, self.parent)

    @cached_property
    def outermost(self) -> Column:
        """The outermost of those at or around each span, or NONE."""
        return nesting.nearest(self.is_outermost, self.parent)

    @cached_property
    def first_child(self) -> Column:
        """Or the span itself, if it has none."""
        first, children = (
            np.arange(len(self.spans)),
            np.flatnonzero(self.parent != NONE)[::-1],
        )
        first[self.parent[children]] = children
        return first

    @cached_property
    def opened_phase(self) -> Column:
        return self.events.labels.each(_phase_opened_by, "u1")[self.spans.label]

    @cached_property
    def _phase_around(self) -> Column:
        return at(self.opened_phase, nesting.nearest(self.opened_phase != 0, self.parent))

    @cached_property
    def steps_in_backward(self) -> Column:
        """An optimizer's range that a hook opened during a backward pass."""
        is_range = self.opened_phase == Phase.OPTIMIZER
        return np.logical_and(is_range, at(self._phase_around, self.parent) == Phase.BACKWARD)

    @cached_property
    def _is_in_hooked_step(self) -> Column:
        return np.not_equal(nesting.nearest(self.steps_in_backward, self.parent), NONE)

    @cached_property
    def evident_phase(self) -> Column:
        """The phase, where it can be told without knowing the steps."""
        spans, phase = self.spans, self._phase_around.copy()
        in_module = self.by_site("module", spans.stack) != 0
        # An optimizer runs without gradients, so what records them in its step is a closure.
        in_step = self.is_operator & (phase == Phase.OPTIMIZER)
        # Older versions of torch number operators whether or not they record gradients.
        records = spans.has(SpanFlag.HAS_LINK) & (not self.events.is_imported)
        closure = in_step & self.is_outermost & (in_module | records)
        if closure.any():
            phase[in_step & (nesting.nearest(closure, self.parent) != NONE)] = Phase.FORWARD
        phase[(phase == Phase.NONE) & (in_module | self.with_trait(Trait.FORWARD_PASS))] = (
            Phase.FORWARD
        )
        clips = self.by_site("clips_gradients", spans.stack)
        phase[clips & self.is_operator] = Phase.OPTIMIZER
        in_backward = self.by_site("in_backward", spans.stack) & ~self._is_in_hooked_step
        phase[in_backward & (phase != Phase.DATA)] = Phase.BACKWARD
        phase[self.is_compiling | self.of_kind(Kind.COMPILE)] = Phase.NONE
        return phase

    @cached_property
    def is_in_optimizer(self) -> Column:
        """An operator in an optimizer's step, whether it is the optimizer's or a closure's."""
        steps = self.with_trait(Trait.OPTIMIZER_STEP | Trait.ZERO_GRAD)
        in_step = at(self.with_trait(Trait.OPTIMIZER_STEP), nesting.nearest(steps, self.parent))
        return np.logical_and(in_step & self.is_operator, ~self._is_in_hooked_step)

    @cached_property
    def is_plainly_in_closure(self) -> Column:
        is_pass = self.is_in_model | (self.evident_phase == Phase.BACKWARD)
        return np.logical_and(self.is_in_optimizer & self.is_outermost, is_pass)

    @cached_property
    def is_launched(self) -> Column:
        found = np.zeros(len(self.spans), bool)
        found[self.launches.work[self.launches.launcher != NONE]] = True
        return found

    @cached_property
    def is_numbered_node(self) -> Column:
        is_node = self.events.labels.each(node_label)[self.spans.label]
        return np.logical_and(is_node, self.spans.has(SpanFlag.HAS_LINK))

    @cached_property
    def is_in_model(self) -> Column:
        """An outermost forward operator in a module, or a span that stands for all of those."""
        is_work = (self.is_outermost & self.is_operator) | self.with_trait(Trait.FORWARD_PASS)
        in_module = self.by_site("module", self.spans.stack) != 0
        return np.logical_and(is_work, in_module & (self.evident_phase == Phase.FORWARD))

    @cached_property
    def starts_call(self) -> Column:
        """Of an outermost module."""
        starts = self.spans.has(SpanFlag.STARTS_MODEL_CALL)
        starts |= self.with_trait(Trait.FORWARD_PASS) & self.is_in_model
        return np.logical_and(starts, (self.evident_phase == Phase.FORWARD) | self.is_compiling)

    @cached_property
    def is_model_work(self) -> Column:
        """An outermost operator that is plainly part of training or inference, on any thread."""
        phase = self.evident_phase
        is_plain = (phase > Phase.DATA) | (
            self.spans.has(SpanFlag.HAS_LINK) & (phase == Phase.NONE)
        )
        return np.logical_and(self.is_outermost & self.is_operator, is_plain)

    @cached_property
    def breaks_backward(self) -> Column:
        """Such an operator that is no part of the autograd engine's work."""
        return np.logical_and(self.is_model_work, self.opened_phase != Phase.BACKWARD)

    @cached_property
    def _is_maker(self) -> Column:
        has_link = self.spans.has(SpanFlag.HAS_LINK) & ~self.is_compiling
        return np.logical_and(has_link, self.opened_phase != Phase.BACKWARD)

    @cached_property
    def _nodes(self) -> list[tuple[Column, Makers, Column]]:
        """For each process: its autograd nodes, its makers, and which of those made each."""
        spans, is_node, found = self.spans, self.is_numbered_node, []
        for rows in self.rows_of_process.values() if is_node.any() else ():
            nodes, forward = (
                np.flatnonzero(x[rows]) + rows.start for x in (is_node, self._is_maker)
            )
            makers = Makers.among(spans.link[forward], spans.start_ns[forward], forward)
            found.append((nodes, makers, makers.of_nodes(spans.link[nodes], spans.start_ns[nodes])))
        return found

    @cached_property
    def backward_links(self) -> tuple[Column, Column]:
        """Rows of forward operators, and of the autograd nodes that they made."""
        pairs = [self.events.flows.of_kind(FlowKind.BACKWARD)]
        for nodes, makers, maker in self._nodes:
            pairs.append((makers.value[maker[maker != NONE]], nodes[maker != NONE]))
        return np.concatenate([f for f, _ in pairs]), np.concatenate([n for _, n in pairs])

    @property
    def _made_earlier(self) -> tuple[Column, Column]:
        """Rows of the nodes whose makers an earlier excerpt had, and the sites of those."""
        earlier = self._carried.makers
        if not len(earlier) or not self._nodes:
            return np.zeros(0, np.int64), earlier.value[:0]
        ((nodes, makers, maker),) = self._nodes
        link = self.spans.link[nodes]
        found = earlier.of_nodes(link, self.spans.start_ns[nodes])
        is_better = earlier.beats(found, makers, maker, link)
        return nodes[is_better], earlier.value[found[is_better]]

    def makers(self, is_own: Column) -> Makers:
        """Those that a later excerpt's nodes may have, with the site of each."""
        if not self.events.labels.each(node_label).any():
            return self._carried.makers
        spans, rows = self.spans, np.flatnonzero(self._is_maker & is_own)
        mine = Makers.among(spans.link[rows], spans.start_ns[rows], self.charged_stack[rows])
        return self._carried.makers.followed_by(mine)

    @cached_property
    def charged_stack(self) -> Column:
        """The span's own stack; in the backward pass, that of its forward operator."""
        if not self._has_charges:
            raise TypeError("A reduction that uses charges must declare Need.SITES.")
        spans = self.spans
        forward, nodes = self.backward_links
        launcher, launched = self.events.flows.of_kind(FlowKind.LAUNCH)
        # A maker that an earlier excerpt had stands in a row of its own, after the spans.
        old_nodes, old_sites = self._made_earlier
        if not len(launched) and not (self.opened_phase == Phase.BACKWARD).any() and not len(nodes):
            return spans.stack
        stacks = np.concatenate([spans.stack, old_sites])
        stacks[self._carried.rows] = self._carried.sites
        forward = np.append(forward, np.arange(len(spans), len(stacks)))
        nodes = np.append(nodes, old_nodes)
        source = np.arange(len(stacks), dtype=np.int32)
        source[launched] = launcher
        inherits = nesting.is_inside(self.opened_phase == Phase.BACKWARD, self.parent)
        inherits &= ~self.by_site("is_recomputed", spans.stack)
        inherits &= ~(self.of_kind(Kind.PYTHON) | self._is_in_hooked_step)
        source[: len(spans)][inherits] = self.parent[inherits]
        source[nodes] = forward

        # The engine wraps each node in a span that also sums the node's results.
        is_wrapper = self.with_trait(Trait.NODE_WRAPPER)
        is_first = at(self.first_child, self.parent[nodes], NONE) == nodes
        wrapped = nodes[at(is_wrapper, self.parent[nodes]) & is_first]
        source[self.parent[wrapped]] = source[wrapped]
        # A gradient is stored straight after the node that made it, and has no number of its own.
        wrappers = np.flatnonzero(is_wrapper)
        wrappers = wrappers[np.argsort(spans.thread[wrappers], kind="stable")]
        stores = self.with_trait(Trait.STORES_GRADIENT)[wrappers]
        follows = stores[1:] & (spans.thread[wrappers[1:]] == spans.thread[wrappers[:-1]])
        source[wrappers[1:][follows]] = wrappers[:-1][follows]
        source[self._carried.rows] = self._carried.rows
        return stacks.take(nesting.follow(source)[: len(spans)])

    @cached_property
    def allocation_owner(self) -> Column:
        """The innermost span at or around each one that does more than allocate."""
        only_allocates = self.with_trait(Trait.ONLY_ALLOCATES)
        only_allocates &= at(self.is_operator, self.parent)
        return nesting.nearest(~only_allocates, self.parent)

    @cached_property
    def bears_flops(self) -> Column:
        """The outermost span of a nested family that has a formula."""
        known = self.glossary.has_flops[self.spans.label]
        return np.logical_and(known & self.is_operator, ~nesting.is_inside(known, self.parent))

    @cached_property
    def flop_ns(self) -> Column:
        """How long a span's arithmetic took: on the device, if the host only queued it."""
        spans = self.spans
        if not self.launches.any:
            return spans.dur_ns
        flop_ns = self.launches.device_total_ns.copy()
        # Device events time only the outermost operator, and those inside share that time.
        rows = np.flatnonzero(self.bears_flops & (flop_ns == 0))
        outer = self.outermost[rows]
        _, family, sizes = np.unique(outer, return_inverse=True, return_counts=True)
        flop_ns[rows] = at(self.launches.device_ns, outer) // sizes[family]
        return np.where(flop_ns, flop_ns, spans.dur_ns)

    @cached_property
    def is_recursive(self) -> Column:
        """Inside a span of the same name, whose total time includes it already."""
        spans = self.spans
        name = self.glossary.name_numbers[spans.label]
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


def _mark_deep_recursion(spans: Spans, name: Column, rows: Column, is_recursive: Column) -> None:
    """By time instead of by ancestry, which would be quadratic."""
    relevant = np.flatnonzero(np.isin(name, name[rows]) & ~spans.has(SpanFlag.OVERLAPS))
    relevant = relevant[np.argsort(name[relevant], kind="stable")]
    for _, same in nesting.runs(name[relevant].astype(np.int64) << 32 | spans.thread[relevant]):
        group = relevant[same]
        is_recursive[group[1:]] |= (
            np.maximum.accumulate(spans.end_ns(group))[:-1] > spans.start_ns[group[1:]]
        )
