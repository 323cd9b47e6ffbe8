"""An excerpt as each thread's pushes, pops and marks."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tapeline.compat import _torch
from tapeline.compat._config import ProfilerState
from tapeline.compat._excerpt import Excerpt
from tapeline.compat._low_level_event import Details, ProfilerEvent
from tapeline.events import NONE, Column, SpanFlag, nesting

_OnDevice = dict[int, tuple[int, int, int]]  # a span's device, and its start and end there


def lists_of(excerpt: Excerpt, enabler: int) -> list[list[ProfilerEvent]]:
    on_device = _device_times(excerpt)
    first = [ProfilerEvent("mark", "__start_profile", enabler, excerpt.start_ns)]
    if excerpt.request.config.state is ProfilerState.CUDA:
        start_ns = excerpt.start_ns
        first += [
            ProfilerEvent("mark", "__cuda_start_event", enabler, start_ns, (device, start_ns))
            for device in _torch.devices_of(excerpt.request.device or "cuda")
        ]
    lists = defaultdict(list, {enabler: first})
    is_listed = excerpt.is_kept & ~excerpt.on_device
    for thread, run in nesting.runs(excerpt.spans.thread):
        if len(rows := np.flatnonzero(is_listed[run]) + run.start):
            tid = excerpt.events.threads[thread].tid or 0
            lists[tid] += _ranges(excerpt, rows, tid, on_device)
    first.append(ProfilerEvent("mark", "__stop_profile", enabler, excerpt.end_ns))
    return list(lists.values())


def _ranges(
    excerpt: Excerpt, rows: Column, tid: int, on_device: _OnDevice
) -> Iterator[ProfilerEvent]:
    spans, config = excerpt.spans, excerpt.request.config
    start = spans.start_ns[rows]
    end = start + excerpt.dur_ns[rows]
    is_finished = ~spans.has(SpanFlag.UNFINISHED)[rows] & (spans.end_ns(rows) == end)
    columns = (rows, start, end, is_finished, spans.label[rows], spans.stack[rows])
    columns += (excerpt.flops[rows], *_net_bytes(excerpt, rows))  # type: ignore[assignment]
    shapes = functools.cache(excerpt.shapes)
    pops: list[tuple[int, ProfilerEvent]] = []  # the soonest last
    for values in zip(*(column.tolist() for column in columns), strict=True):
        row, start_ns, end_ns, has_pop, index, stack, *amounts = values
        while pops and pops[-1][0] <= start_ns:
            yield pops.pop()[1]
        label, times = excerpt.events.labels[index], on_device.get(row)
        details = Details(
            shapes(label),
            excerpt.stack(stack) if config.with_stack else [],
            excerpt.module(stack) if config.with_modules else None,
            *amounts,
        )
        yield ProfilerEvent("push", label.name, tid, start_ns, times and times[:2], details)
        if has_pop:
            pops.append((end_ns, ProfilerEvent("pop", "", tid, end_ns, times and times[::2])))
            if len(pops) > 1 and pops[-2][0] < end_ns:
                pops.sort(key=lambda pop: -pop[0])
    yield from (event for _, event in reversed(pops))


def _net_bytes(excerpt: Excerpt, rows: Column) -> Iterator[Column]:
    """On the CPU, and on devices."""
    changes = excerpt.changes
    for is_there in (changes.device == 0, changes.device != 0):
        is_there &= (rows[0] <= changes.span) & (changes.span <= rows[-1])
        sums = np.zeros(rows[-1] - rows[0] + 1, np.int64)
        np.add.at(sums, changes.span[is_there] - rows[0], changes.bytes[is_there])
        yield sums[rows - rows[0]]


def _device_times(excerpt: Excerpt) -> _OnDevice:
    """From the start of the first work queued inside a span, to the end of the last."""
    spans, found = excerpt.spans, _OnDevice()
    parents = spans.parent.tolist() if excerpt.request.device else []
    for row, work in zip(*(rows.tolist() for rows in excerpt.launches), strict=True):
        name = excerpt.events.threads[spans.thread[work]].device or ""
        device, start = int(name.partition(":")[2] or 0), int(spans.start_ns[work])
        end = start + int(spans.dur_ns[work])
        while row != NONE:
            # A range that uses several devices is timed on the first.
            known = found.setdefault(row, (device, start, end))
            if known[0] == device:
                found[row] = (device, min(known[1], start), max(known[2], end))
            row = parents[row]
    return found
