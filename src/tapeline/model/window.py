"""A stretch of one process's run, with all that the model derives for it."""

from collections.abc import Callable
from enum import Flag, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapeline.events import NONE, Allocations, Column
from tapeline.events.nesting import ALWAYS, Intervals
from tapeline.model.account.entries import Entries
from tapeline.model.account.threads import Bookkeeper
from tapeline.model.blocks import Blocks, allocation_sites, blocks_of
from tapeline.model.excerpts import Excerpt
from tapeline.model.placement import Placement
from tapeline.model.skeleton import Skeleton, unrecorded
from tapeline.model.units import Shares


class Need(Flag):
    """What a reduction reads of a window, beyond its spans and samples. The rest is not derived."""

    NOTHING = 0
    SITES = auto()  # what each span is charged to
    _ENTRIES = auto()
    _ALLOCATED = auto()
    _FREED = auto()
    ACCOUNT = _ENTRIES | SITES
    ALLOCATIONS = _ALLOCATED | SITES
    BLOCKS = _FREED | ALLOCATIONS  # with their frees and roles, and those alive from before


class Counted(NamedTuple):
    """Spans that a window owns, each once for every unit that it serves."""

    row: Column
    unit: Column
    loop: Column  # where the unit is a step past warm-up; else NONE
    chosen: Column
    shares: Shares

    def of(self, amounts: Column) -> Column:
        """Each one's share of an amount that every span has."""
        return self.shares.of(amounts[self.chosen].astype(np.int64))


class Window:
    """What it has for rows that it owns, and for moments between its times, is final."""

    def __init__(self, excerpt: Excerpt, skeleton: Skeleton, alive: Blocks) -> None:
        """Only what lies in the skeleton's times counts. `alive` is what the last window left."""
        self.skeleton, self.units, self.glossary = skeleton, skeleton.units, skeleton.glossary
        self.structure, self.spans = excerpt.structure, excerpt.structure.spans
        self.samples, self.labels = excerpt.structure.events.samples, skeleton.events.labels
        self.start_ns, self.end_ns = excerpt.start_ns, excerpt.end_ns
        self.due_ns, self.numbered = excerpt.due_ns, excerpt.numbered
        self.needs = Need.NOTHING  # of the reduction that has it now
        self._excerpt, self._times, self._alive = excerpt, skeleton.times, alive
        self._placement = Placement(self.structure, skeleton, slice(0, len(self.spans)))
        self.is_own = excerpt.is_own & self.includes(excerpt.due_ns)
        if skeleton.process.slow_steps and not skeleton.has_selection:
            # As in any ring, a span counts that began before the horizon and reaches past it.
            is_late = self.spans.end_ns(slice(None)) >= skeleton.process.horizon_ns
            self.is_own = excerpt.is_own & is_late

    def _check(self, need: Need) -> None:
        if need not in self.needs:
            raise TypeError(f"A reduction that uses this must declare {need}.")

    def includes(self, times: Column) -> Column:
        """Whether each time is selected."""
        if self._times is ALWAYS:
            return np.ones(len(times), bool)
        return np.not_equal(self._times.index_of(times), NONE)

    @property
    def unit(self) -> Column:
        return self._placement.unit

    @property
    def phase(self) -> Column:
        return self._placement.phase

    @property
    def is_backlog(self) -> Column:
        return self._placement.is_backlog

    @property
    def site(self) -> Column:
        self._check(Need.SITES)
        return self.structure.charged_stack

    def counted(self, is_chosen: Column) -> Counted:
        """The chosen spans that are this window's to count."""
        rows = np.flatnonzero(is_chosen & self.is_own)
        shares = self._placement.shares(rows)
        loop = self.units.steady_loop(shares.unit)
        return Counted(rows[shares.row], shares.unit, loop, rows, shares)

    @property
    def device_time(self) -> Counted:
        """The kernels, copies and fills that were launched in it."""
        is_work = np.zeros(len(self.spans), bool)
        is_work[self.structure.launches.work] = True
        return self.counted(is_work)

    @property
    def account(self) -> Entries:
        """The program's own time: what recording is estimated to have cost is taken out."""
        self._check(Need.ACCOUNT)
        return self._own_entries

    @property
    def measured_account(self) -> Entries:
        self._check(Need.ACCOUNT)
        return self._entries

    @cached_property
    def _own_entries(self) -> Entries:
        return self._entries.without_recording()

    def account_during(self, times_of: Callable[[int], Intervals]) -> Entries:
        """As measured, for only some of each thread's moments."""
        self._check(Need.ACCOUNT)
        return self._bookkeeper.entries(
            lambda thread: times_of(thread).between(self.start_ns, self.end_ns).both(self._recorded)
        )

    @cached_property
    def _recorded(self) -> Intervals:
        times = self._times.between(self.start_ns, self.end_ns)
        return times.without(unrecorded(self.skeleton.process))

    @cached_property
    def _bookkeeper(self) -> Bookkeeper:
        return Bookkeeper(self._excerpt, self.skeleton, self.phase)

    @cached_property
    def _entries(self) -> Entries:
        return self._bookkeeper.entries(lambda _: self._recorded)

    @property
    def allocations(self) -> tuple[Allocations, Column]:
        """Those that were made in it, and the site of each."""
        self._check(Need.ALLOCATIONS)
        return self._allocations

    @cached_property
    def _allocations(self) -> tuple[Allocations, Column]:
        found = self.structure.events.allocations
        is_made = (found.alloc_ns != NONE) & self.includes(found.alloc_ns)
        found = found if is_made.all() else found.take(is_made)
        return found, allocation_sites(self.structure, self.phase, found)

    @property
    def blocks(self) -> Blocks:
        """All that were alive at any moment of it."""
        self._check(Need.BLOCKS)
        return self._blocks

    @cached_property
    def _blocks(self) -> Blocks:
        events = self.structure.events
        if self.skeleton.process.is_memory_unread:
            return Blocks.of()
        new = blocks_of(
            self.structure, self.phase, self.skeleton, events.allocations, events.outcomes
        )
        found = Blocks.joined([self._alive, new])
        if (found.device[1:] < found.device[:-1]).any():
            found = found.take(np.argsort(found.device, kind="stable"))
        return found

    def still_alive(self) -> Blocks:
        freed_ns = self._blocks.freed_ns
        return self._blocks.take((freed_ns == NONE) | (freed_ns >= self.end_ns))
