"""Cuts a process's events into excerpts, and carries across each edge what the next one needs.

An excerpt owns the spans that begin in its time, and the device work that is launched then. It
also has, without owning them, the earlier spans that those lean on. So whatever is derived from
an excerpt for the rows that it owns is what would be derived from the whole run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, AllocationOutcomes, Allocations, Column, Events, Samples, nesting
from tapeline.events.cursor import Cursor, Numbered
from tapeline.events.kinds import FlowKind, Kind
from tapeline.events.nesting import EVER, at
from tapeline.events.traits import Trait
from tapeline.model.glossary import Glossary
from tapeline.model.makers import Makers
from tapeline.model.structure import Carried, Structure

_MOST_SPANS_HELD = 1_000_000  # as in docs/limits.md


class Excerpt(NamedTuple):
    structure: Structure
    start_ns: int
    end_ns: int
    is_own: Column
    due_ns: Column  # each span's start; for device work, its launch
    numbered: Callable[[], Numbered]


class _Between(Events):
    """The lists of a whole trace, with the columns of an excerpt."""

    def __init__(self, whole: Events, cursor: Cursor, start_ns: int) -> None:
        self.share_lists_of(whole)
        self._cursor, self.times = cursor, (start_ns, start_ns)

    @cached_property
    def samples(self) -> Samples:
        return self._cursor.samples(*self.times)

    @cached_property
    def allocations(self) -> Allocations:
        return self._cursor.allocations(*self.times)

    @cached_property
    def outcomes(self) -> AllocationOutcomes:
        return self._cursor.outcomes(*self.times)


def excerpts(
    events: Events,
    glossary: Glossary,
    process: int,
    cursor: Cursor,
    cuts: Sequence[int],
    with_charges: bool,
) -> Iterator[Excerpt]:
    """Each is good until the next is asked for. `with_charges` makes `charged_stack` good too."""
    has_device = process in glossary.processes_with_devices
    start_ns, kept = -EVER, np.zeros(0, np.int64)
    is_settled, sites, makers = np.zeros(0, bool), kept, Makers.of()
    for cut in (*cuts, EVER):
        fetched, part = cursor.advance(cut, kept), _Between(events, cursor, start_ns)
        part.spans, part.flows, due_ns = fetched.spans, fetched.flows, fetched.due_ns
        carried = Carried(fetched.kept[is_settled], sites, makers)
        structure = Structure(
            part, glossary, carried, has_charges=with_charges or start_ns == -EVER
        )
        bundle = _bundles(structure, has_device, start_ns, cut) if cut != EVER else None
        end_ns = cut if bundle is None else max(start_ns, _settled_until(structure, bundle, cut))
        part.times = start_ns, end_ns
        is_own = (due_ns >= start_ns) & (due_ns < end_ns)
        if end_ns > start_ns:
            yield Excerpt(structure, start_ns, end_ns, is_own, due_ns, cache(cursor.numbered))
        if bundle is None:
            return
        kept = _needed_after(structure, bundle, due_ns, end_ns)
        is_settled = (due_ns[kept] < end_ns) & with_charges
        if with_charges:
            sites, makers = structure.charged_stack[kept[is_settled]], structure.makers(is_own)
        start_ns = end_ns


def _bundles(structure: Structure, has_device: bool, start_ns: int, cut: int) -> Column:
    """For each span, the operator around it that must be read whole, or NONE.

    On a device, an operator's rate depends on all the work that was launched inside it.
    """
    spans = structure.spans
    if not has_device:
        return np.full(len(spans), NONE)
    is_whole = structure.is_outermost & structure.is_operator
    # One that never ends, as on a thread that hangs, must not hold up the whole process.
    is_given_up = (spans.start_ns < start_ns) | (len(spans) > _MOST_SPANS_HELD)
    is_whole &= ~is_given_up | (spans.end_ns(slice(None)) < cut)
    return nesting.nearest(is_whole, spans.parent)


def _settled_until(structure: Structure, bundle: Column, cut: int) -> int:
    """An excerpt ends early rather than part a bundle, or a node from the span around it."""
    spans, rows = structure.spans, np.arange(len(bundle))
    is_childless = structure.first_child == rows
    rows = rows[(bundle == rows) | (structure.with_trait(Trait.NODE_WRAPPER) & is_childless)]
    return int(spans.start_ns[rows][spans.end_ns(rows) >= cut].min(initial=cut))


def _needed_after(structure: Structure, bundle: Column, due_ns: Column, time_ns: int) -> Column:
    spans = structure.spans
    is_open = (spans.end_ns(slice(None)) >= time_ns) & structure.is_on_host
    is_kept = is_open | at(is_open, bundle) | (due_ns >= time_ns)
    # The next operator may continue a pass, and the next node may store this one's gradient.
    # The next sample may be of what recording an operator or a call cost.
    for is_followed in (
        structure.is_outermost & structure.is_operator,
        structure.breaks_backward,
        structure.with_trait(Trait.NODE_WRAPPER),
        structure.is_numbered_node,
        structure.of_kind(Kind.PYTHON),
    ):
        rows = np.flatnonzero(is_followed & (due_ns < time_ns))
        is_kept[rows[np.diff(spans.thread[rows], append=NONE) != 0]] = True
    # A wrapper whose children had all gone would be waited for again.
    is_kept[structure.first_child[is_kept & structure.with_trait(Trait.NODE_WRAPPER)]] = True
    launcher, launched = structure.events.flows.of_kind(FlowKind.LAUNCH)
    is_kept[launched] |= is_open[launcher] | at(is_open, bundle[launcher])
    is_kept[launcher[is_kept[launched]]] = True
    return np.flatnonzero(nesting.with_ancestors(is_kept, spans.parent))
