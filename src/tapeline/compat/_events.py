"""Fills torch's own result types, so that they print, sort and add up as they always did."""

import copy
import functools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tapeline.compat import _torch
from tapeline.compat._config import Request
from tapeline.compat._excerpt import RANGES, Excerpt
from tapeline.compat._tree import Tree, key_of
from tapeline.escaping import printable
from tapeline.events import NONE, Column
from tapeline.readers.chrome.vocabulary import MEMORY_EVENT

_types = _torch.module("torch.autograd.profiler_util")
_DEVICE_TYPES = {
    name.lower(): member
    for name, member in _torch.module("torch.autograd").DeviceType.__members__.items()
}
_FUNCTION_SCOPE, _BACKWARD_SCOPE, _USER_SCOPE = 0, 1, 7  # at::RecordScope


class EventList(_types.EventList):  # type: ignore[misc, name-defined]
    """Its tables escape what does not print. Its events keep their true names."""

    def table(self, *positional: Any, **keywords: Any) -> str:
        return _like(self, map(_printable, self), _types.EventList).table(*positional, **keywords)

    def key_averages(self, *positional: Any, **keywords: Any) -> Any:
        averages = super().key_averages(*positional, **keywords)
        return _like(averages, averages, EventList)


def _like(listed: Any, events: Iterable[Any], kind: type) -> Any:
    made = kind(events)
    vars(made).update(vars(listed))
    return made


def _printable(event: Any) -> Any:
    if "".join([event.key, *(event.stack or ())]).isprintable():
        return event
    shown = copy.copy(event)
    setattr(shown, "key" if "key" in vars(event) else "name", printable(event.key))
    shown.stack = event.stack and [printable(entry) for entry in event.stack]
    return shown


def event_list(items: Iterable[Any], request: Request) -> Any:
    config = request.config
    listed = EventList(
        items,
        use_device=request.device,
        profile_memory=config.profile_memory,
        with_flops=config.with_flops,
    )
    listed._tree_built = True
    return listed


def _average_of(event: Any) -> Any:
    average = _types.FunctionEventAvg().add(event)
    average.is_python_function = False  # which torch 2.14 asks of all that it averages again
    return average


class Listing:
    """An excerpt as torch's events and averages."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self.tree = excerpt, Tree(excerpt)
        self._shapes = functools.cache(excerpt.shapes)

    @cached_property
    def events(self) -> list[Any]:
        """One for each listed span, in order of start, with parents and children."""
        tree, excerpt = self.tree, self._excerpt
        rows = tree.rows[np.argsort(excerpt.spans.start_ns[tree.rows], kind="stable")]
        made = self._events_at(rows, with_stack=excerpt.request.config.with_stack)
        by_row = dict(zip(rows.tolist(), made, strict=True))
        numbers = excerpt.sequence_numbers[rows].tolist()
        for event, parent, number in zip(
            by_row.values(), tree.parent[rows].tolist(), numbers, strict=True
        ):
            event.sequence_nr = number
            if parent != NONE:
                event.cpu_parent = by_row[parent]
                event.cpu_parent.cpu_children.append(event)
        launchers, launched = tree.launches
        for launcher, work in zip(launchers.tolist(), self._events_at(launched), strict=True):
            duration = work.time_range.elapsed_us()
            by_row[launcher].append_kernel(work.name, work.device_index, duration)
        events = [*by_row.values(), *map(self._memory_event, self._loose_changes.tolist())]
        return sorted(events, key=lambda event: event.time_range.start)

    def averages(self, by_stack: bool) -> list[Any]:
        """One for each label, or label and stack. No event is made for the other spans."""
        tree, excerpt = self.tree, self._excerpt
        rows = tree.rows
        key = excerpt.spans.label[rows].astype(np.int64)
        if by_stack:
            key = key << 32 | excerpt.structure.charged_stack[rows]
        _, first, group, counts = np.unique(key, True, True, True)
        first = rows[first]
        averages = []
        for event, parent, count in zip(
            self._events_at(first, by_stack),
            self._events_at(tree.parent[first]),
            counts.tolist(),
            strict=True,
        ):
            event.cpu_parent = parent  # which is what `top_level_events_only` looks at
            averages.append(_average_of(event))
            averages[-1].count = count
        times = tree.times()
        for name, column in {**times, **tree.memory, "flops": tree.flops}.items():
            sums = np.bincount(group, column[rows]) if column.any() else np.zeros(len(first))
            for average, total in zip(averages, sums.tolist(), strict=True):
                setattr(average, name, total / 1000 if name in times else int(total))
        order = np.argsort(excerpt.spans.start_ns[first], kind="stable")
        return [averages[index] for index in order.tolist()] + self._loose_average()

    def _events_at(self, rows: Column, with_stack: bool = False) -> Iterator[Any]:
        """Without links, and None where a row is NONE."""
        excerpt, tree, spans = self._excerpt, self.tree, self._excerpt.spans
        start_ns = spans.start_ns[rows] - excerpt.start_ns
        columns = (
            rows,
            spans.label[rows],
            spans.thread[rows],
            start_ns / 1000,
            (start_ns + excerpt.dur_ns[rows]) / 1000,
            excerpt.structure.charged_stack[rows] if with_stack else np.zeros(len(rows), int),
            tree.is_async[rows],
            tree.is_legacy[rows],
            tree.memory["cpu_memory_usage"][rows],
            tree.memory["device_memory_usage"][rows],
            tree.flops[rows],
        )
        for values in zip(*(column.tolist() for column in columns), strict=True):
            row, index, track, start, end, stack, is_async, is_legacy, *amounts = values
            cpu_bytes, device_bytes, flops = amounts
            if row == NONE:
                yield None
                continue
            label, thread = excerpt.events.labels[index], excerpt.events.threads[track]
            device, _, number = (thread.device or "cpu").partition(":")
            is_range = label.kind in RANGES
            scope = _BACKWARD_SCOPE if label.is_autograd_node else _FUNCTION_SCOPE
            event = _types.FunctionEvent(
                id=row + 1,
                name=key_of(label),
                trace_name=label.name,
                thread=thread.tid,
                start_us=start,
                end_us=end,
                input_shapes=self._shapes(label),
                stack=excerpt.stack(stack),
                scope=_USER_SCOPE if is_range else scope,
                use_device=excerpt.request.device,
                cpu_memory_usage=cpu_bytes,
                device_memory_usage=device_bytes,
                is_async=is_async,
                is_legacy=is_legacy,
                device_type=_DEVICE_TYPES.get(device, _DEVICE_TYPES["privateuse1"]),
                device_index=int(number or -1),
                device_resource_id=thread.stream,
                flops=flops,
            )
            event.is_user_annotation = is_range  # no argument before torch 2.5
            yield event

    @cached_property
    def _loose_changes(self) -> Column:
        """Allocations and frees outside every event, which torch lists by themselves."""
        return np.flatnonzero(self.tree.change_owners == NONE)

    def _memory_event(self, change: int) -> Any:
        excerpt, changes = self._excerpt, self._excerpt.changes
        time = int(changes.time_ns[change] - excerpt.start_ns) / 1000
        size, on_device = int(changes.bytes[change]), bool(changes.device[change])
        return _types.FunctionEvent(
            id=len(excerpt.spans) + change + 1,
            name=MEMORY_EVENT,
            thread=excerpt.events.processes[0].pid,
            start_us=time,
            end_us=time,
            input_shapes=[],
            stack=[],
            flops=0,
            use_device=excerpt.request.device,
            cpu_memory_usage=0 if on_device else size,
            device_memory_usage=size if on_device else 0,
        )

    def _loose_average(self) -> list[Any]:
        loose, changes = self._loose_changes, self._excerpt.changes
        if not len(loose):
            return []
        event = self._memory_event(int(loose[0]))
        event.count = len(loose)
        event.cpu_memory_usage = int(changes.bytes[loose][changes.device[loose] == 0].sum())
        event.device_memory_usage = int(changes.bytes[loose].sum()) - event.cpu_memory_usage
        return [_average_of(event)]
