"""What each thread is inside now, or was when its process died."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tapeline.events import Column, Events, Process, SpanFlag, Spans
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals, rows_by
from tapeline.model.sites import Site, sites_of
from tapeline.schema.layout import Origin

# The sampler writes down a waiting thread ten times a second, so one that is silent has ended.
_SILENT_NS = 1_000_000_000
_MOST_SPANS = 50


@dataclass
class Inside:
    name: str
    for_ns: int  # the longest among the threads


@dataclass
class Place:
    """Threads of one name, in the same place. With no `thread`, whole processes."""

    state: (
        str  # of the processes: live, paused, died, exited or stopped; at an earlier time, running
    )
    program: str | None
    thread: str | None = None
    processes: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    is_odd: bool = False  # most ranks are elsewhere
    is_idle: bool = False  # in no span, and in none of the user's code
    is_waiting: bool | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    call: str | None = None  # what that line has called, in a library
    module: str | None = None
    inside: list[Inside] = field(default_factory=list)  # open spans, outermost first
    after: str | None = None  # the span that ended last
    shortest_ns: int | None = None  # how long they have been there
    longest_ns: int | None = None


def begun(events: Events, times: Sequence[Intervals]) -> list[int]:
    """The processes that had begun by the last of their times."""
    pairs = zip(events.processes, times, strict=True)
    return [one.process for one, mine in pairs if (mine.end > one.start_ns).any()]


def as_they_were(events: Events, times: Sequence[Intervals]) -> Events:
    """With each process cut off at the last of its times, in which it was still running."""
    past, last_ns = Events(), np.array([int(one.end.max(initial=0)) - 1 for one in times])
    past.share_lists_of(events)
    past.processes = [
        replace(one, state="running", end_ns=ns) if one.start_ns <= ns < one.end_ns else one
        for one, ns in zip(events.processes, last_ns.tolist(), strict=True)
    ]
    of_thread = last_ns[[thread.process for thread in events.threads]]
    spans: Spans = events.spans.take(events.spans.start_ns <= of_thread[events.spans.thread])
    is_open = spans.end_ns(slice(None)) > of_thread[spans.thread]
    past.latest_spans = spans.read_only(flags=spans.flags | is_open * np.uint8(SpanFlag.UNFINISHED))
    past.samples = events.samples.take(events.samples.time_ns <= of_thread[events.samples.thread])
    return past


def places(events: Events, processes: Sequence[int]) -> list[Place]:
    """The odd ones first, then main threads, then the others."""
    sites = sites_of(events)
    spans_of = rows_by(events.latest_spans.thread)
    samples_of = rows_by(events.samples.thread)
    threads_of: dict[int, list[int]] = defaultdict(list)
    for thread in sorted({*spans_of, *samples_of}):
        if events.threads[thread].device is None:
            threads_of[events.threads[thread].process].append(thread)

    groups: dict[object, Place] = {}
    for process in (events.processes[number] for number in processes):
        found = [
            place
            for thread in threads_of[process.process]
            for place in _place_of(events, sites, thread, spans_of[thread], samples_of[thread])
        ]
        if process.state in ("paused", "exited") or not found:
            found = [Place(process.state, process.name)]
        for place in found:
            _join(groups, place, process)
    _mark_odd(list(groups.values()))
    return sorted(
        groups.values(),
        key=lambda p: (not p.is_odd, not p.ranks, p.file is None, len(p.processes), p.ranks),
    )


def _place_of(
    events: Events, sites: list[Site], thread: int, span_rows: Column, sample_rows: Column
) -> Iterator[Place]:
    process = events.processes[events.threads[thread].process]
    resumed_ns = max(
        (end for _, end in process.gaps if process.start_ns < end < process.end_ns), default=0
    )
    spans, samples = events.latest_spans.take(span_rows), events.samples.take(sample_rows)
    is_open, ends = spans.has(SpanFlag.UNFINISHED), spans.end_ns(slice(None))
    opened = np.flatnonzero(is_open & (spans.start_ns >= resumed_ns))
    is_sampled = len(samples) > 0 and samples.time_ns[-1] > process.end_ns - _SILENT_NS
    last = int(np.where(is_open, -1, ends).argmax()) if not is_open.all() else None
    is_main = events.is_main(thread) and not events.is_imported
    if not (len(opened) or is_sampled or (is_main and last is not None)):
        return
    if process.state == "stopped" and not len(opened):
        return

    now_ns = _now_ns(process)
    place = Place(process.state, process.name, events.threads[thread].name)
    place.inside = [
        Inside(events.labels[spans.label[row]].name, now_ns - int(spans.start_ns[row]))
        for row in opened[-_MOST_SPANS:]
    ]
    # The newest sign of where it is: a span's start or end, or a sample.
    since, stack = -1, 0
    if last is not None:
        since, stack = int(ends[last]), spans.stack[last]
        place.after = events.labels[spans.label[last]].name
    is_in_operator = (
        len(opened) > 0 and events.labels[spans.label[opened[-1]]].kind == Kind.OPERATOR
    )
    if len(opened) and (is_in_operator or spans.start_ns[opened[-1]] > since):
        since, stack, place.after = int(spans.start_ns[opened[-1]]), spans.stack[opened[-1]], None
    if is_sampled and samples.time_ns[-1] > since:
        place.is_waiting = not samples.running[-1]
        if not (is_in_operator and stack):
            stack = samples.stack[-1]
            elsewhere = np.flatnonzero(samples.stack != stack)
            first = elsewhere[-1] + 1 if len(elsewhere) else 0
            since = max(since, int(samples.time_ns[first] - samples.weight_ns[first]))
    place.shortest_ns = place.longest_ns = max(0, now_ns - since)
    _describe_stack(events, sites, int(stack), place)
    place.is_idle = not place.inside and place.file is None
    yield place


def _now_ns(process: Process) -> int:
    # Without the sampler, nothing is written while it hangs. With it, the reader's clock is not
    # needed, and may be another host's.
    if process.state != "live" or (process.config or {}).get("sample") or not process.epoch_ns:
        return process.end_ns
    return max(process.end_ns, time.time_ns() - process.epoch_ns)


def _describe_stack(events: Events, sites: list[Site], stack: int, place: Place) -> None:
    site = sites[stack]
    if site.module:
        module = events.modules[site.module]
        place.module = module.path or module.model
    if not site.own:
        return
    own = events.frames[site.own]
    place.file, place.line, place.function = own.file, own.line, own.function
    lines = events.sources.get(own.file, "").split("\n")
    place.source = "".join(lines[own.line - 1 : own.line]).strip() or None
    frame = events.frames[stack]
    if frame.origin != Origin.USER:
        place.call = f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})"


def _join(groups: dict[object, Place], place: Place, process: Process) -> None:
    rank = None if process.is_worker else process.rank
    if place.is_idle:
        place = Place(place.state, None, "", is_idle=True)
    # Threads and workers of one pool differ only by a number, and hosts by their folders.
    who = re.sub(r"\d+", "", f"{place.program} {place.thread}"), rank is None
    where = os.path.basename(place.file or ""), place.line, place.call, place.module
    group = groups.setdefault((place.state, who, where, *(x.name for x in place.inside)), place)
    if process.process not in group.processes[-1:]:
        group.processes.append(process.process)
    if rank is not None and rank not in group.ranks:
        group.ranks = sorted([*group.ranks, rank])
    if group.program != place.program:
        group.program = re.sub(r"[ -]*\d+$", "", place.program or "")
    if group.after != place.after:
        group.after = None
    if group.is_waiting != place.is_waiting:
        group.is_waiting = None
    if group.longest_ns is not None and place.longest_ns is not None:
        group.shortest_ns = min(group.shortest_ns or 0, place.longest_ns)
        group.longest_ns = max(group.longest_ns, place.longest_ns)
    for mine, theirs in zip(group.inside, place.inside, strict=True):
        mine.for_ns = max(mine.for_ns, theirs.for_ns)


def _mark_odd(groups: list[Place]) -> None:
    main = [group for group in groups if group.ranks and group.thread in (None, "MainThread")]
    sizes = [len(group.ranks) for group in main]
    for group in main:
        group.is_odd = len(group.ranks) < max(sizes) > sum(sizes) / 2
