"""Where the host stopped to wait for a device, and how much idleness followed from that."""

import numpy as np

from tapeline.analysis.device.idle import DeviceTimeline
from tapeline.analysis.device.work import Device, Stalls
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, Events
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals, at

_LEAST_BACKLOG_NS = 100_000
_CLOCK_SLACK_NS = 50_000


def stalls_of(events: Events, device: Device, scope: Scope) -> Stalls:
    """On the threads that launch kernels: another thread's wait holds nothing up."""
    work = device.work
    is_kernel = events.labels.are(Kind.KERNEL)[work.label] & (work.launching_thread != NONE)
    feeders = np.unique(np.append(work.launching_thread[is_kernel], scope.thread))
    stalls = device.stalls.take(np.isin(device.stalls.thread, feeders))
    if np.isin(device.calling_threads, feeders).any():
        return stalls.take(stalls.is_call)
    main = work.take(work.stream == np.bincount(work.stream).argmax())
    return stalls.take(
        _has_waited(stalls, DeviceTimeline(main, scope, events.processes[scope.process]))
    )


def _has_waited(stalls: Stalls, main: DeviceTimeline) -> Column:
    """With no runtime calls to go by: those that began behind a queue, and ended as it emptied."""
    start, end = stalls.start_ns, stalls.end_ns
    emptied = main.done_by(start)
    has_waited = (emptied - start >= _LEAST_BACKLOG_NS) & (emptied <= end + _CLOCK_SLACK_NS)
    # Work on the host outlasts a queue too, but does not end with it.
    is_prompt = end - main.done_by(end) <= np.maximum(4 * _CLOCK_SLACK_NS, (end - start) // 4)
    return np.logical_and(has_waited, is_prompt)


def idle_after(stalls: Stalls, timeline: DeviceTimeline) -> int:
    """The idle time that the host would have filled, had it run ahead instead of waiting.

    Each wait would have been a lead of that length, which only later gaps can use up.
    """
    gaps, waits = timeline.starved, Intervals.merged(stalls.start_ns, stalls.end_ns)
    lead = at(np.cumsum(waits.end - waits.start), np.searchsorted(waits.start, gaps.end) - 1)
    unfilled = (np.cumsum(gaps.end - gaps.start) - lead).max(initial=0)
    return gaps.ns - int(unfilled)
