"""An excerpt as the tree of torch's `events()`, with each event's self and total costs."""

from functools import cached_property

import numpy as np

from tapeline.compat._excerpt import Excerpt
from tapeline.events import NONE, Column, Label, Pool, SpanFlag, nesting
from tapeline.events.kinds import Kind
from tapeline.events.nesting import at
from tapeline.events.traits import PROFILER_STEP_NAME, Trait


def key_of(label: Label) -> str:
    return f"{PROFILER_STEP_NAME}*" if label.traits & Trait.PROFILER_STEP else label.name


class Tree:
    """Each column has a value for every span, and `rows` are those that are listed."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.excerpt = excerpt
        spans, by_label = excerpt.spans, excerpt.structure.by_label
        is_listed = excerpt.is_kept & ~excerpt.structure.with_trait(Trait.UNLISTED_BY_TORCH)
        self.is_async = spans.has(SpanFlag.OVERLAPS) & ~excerpt.on_device
        self.is_async[spans.parent[spans.parent != NONE]] = False
        nests = is_listed & ~self.is_async & ~excerpt.on_device
        parent = at(nesting.nearest(nests, spans.parent), spans.parent, NONE)
        parent[~nests] = NONE
        # A range that outlives the one it began in is not that one's child.
        end_ns = spans.start_ns + excerpt.dur_ns
        rows = np.flatnonzero(parent != NONE)
        while len(rows := rows[end_ns[rows] > end_ns[parent[rows]]]):
            parent[rows] = parent[parent[rows]]
            rows = rows[parent[rows] != NONE]

        # An only child with its parent's name is the same call, dispatched again.
        keys: Pool[str] = Pool()
        key = by_label(lambda label: keys.add(key_of(label)), "i4")
        children = np.bincount(parent[parent != NONE], minlength=len(spans))
        is_repeat = (at(children, parent) == 1) & (at(key, parent) == key)
        self.owner = nesting.nearest(nests & ~is_repeat, spans.parent)
        self.parent = at(self.owner, parent, NONE)
        self.parent[is_repeat] = NONE

        # What device events time is an operator and no kernel. torch calls that legacy timing, and
        # lists no device row for it.
        is_work = is_listed & excerpt.on_device
        by_events = by_label(lambda label: label.category == "device_events")[is_work]
        self.is_legacy = np.zeros(len(spans), bool)
        if len(by_events) and by_events.all() and excerpt.request.lists_operators:
            is_listed &= ~is_work
            self.is_legacy |= excerpt.structure.is_operator
            self.is_legacy[self.launches[0]] = True
        self.rows = np.flatnonzero(is_listed & ~is_repeat)

    def times(self) -> dict[str, Column]:
        """Nanoseconds, under the names of torch's attributes."""
        excerpt = self.excerpt
        total = excerpt.dur_ns * ~excerpt.on_device
        own = (total - self._sum_into(self.parent, total)) * ~self.is_async
        launcher, launched = self.launches
        device = self._sum_into(launcher, excerpt.dur_ns[launched])
        device_total = self._with_descendants(device)
        work = excerpt.dur_ns * excerpt.on_device
        return {
            "cpu_time_total": total,
            "self_cpu_time_total": own,
            "device_time_total": device_total + work,
            "self_device_time_total": device + work,
        }

    @cached_property
    def launches(self) -> tuple[Column, Column]:
        """Rows of listed operators, and of the work that they queued."""
        excerpt = self.excerpt
        launcher, launched = excerpt.launches
        is_call = excerpt.structure.of_kind(Kind.RUNTIME)
        caller = at(nesting.nearest(~is_call, excerpt.spans.parent), launcher, NONE)
        launcher = at(self.owner, caller, NONE)
        return launcher[launcher != NONE], launched[launcher != NONE]

    @cached_property
    def change_owners(self) -> Column:
        return at(self.owner, self.excerpt.changes.span, NONE)

    @cached_property
    def memory(self) -> dict[str, Column]:
        """Bytes allocated less bytes freed, under the names of torch's attributes."""
        changes, columns = self.excerpt.changes, {}
        for name, is_there in (("cpu", changes.device == 0), ("device", changes.device != 0)):
            own = self._sum_into(self.change_owners, changes.bytes * is_there)
            columns[f"self_{name}_memory_usage"] = own
            columns[f"{name}_memory_usage"] = self._with_descendants(own)
        return columns

    @cached_property
    def flops(self) -> Column:
        return self._sum_into(self.owner, self.excerpt.flops)

    def _sum_into(self, rows: Column, values: Column) -> Column:
        sums = np.zeros(len(self.parent) + 1, np.int64)  # the last is for NONE
        if values.any():
            np.add.at(sums, rows, values)
        return sums[:-1]

    def _with_descendants(self, own: Column) -> Column:
        rows = np.flatnonzero(own)
        total, values = own.copy(), own[rows]
        while len(rows):
            rows = self.parent[rows]
            rows, values = rows[rows != NONE], values[rows != NONE]
            np.add.at(total, rows, values)
        return total
