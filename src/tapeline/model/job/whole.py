"""A loaded trace as a job: its processes on one clock, and its collectives matched."""

import numpy as np

from tapeline import progress
from tapeline.events import NONE, Events, Health, Process
from tapeline.events.identity import life_of, move
from tapeline.model.job.calls import CallFinder, Log
from tapeline.model.job.gaps import gaps_of
from tapeline.model.job.matching import Match, match
from tapeline.model.structure import Structure


def ranks_in(events: Events) -> list[Process]:
    return [process for process in events.processes if process.rank is not None]


def logs_in(structure: Structure) -> list[Log]:
    """Of every process that has a rank or a collective."""
    finder = CallFinder(structure)
    logs = (finder.log_of(process) for process in structure.events.processes)
    return [log for log in logs if log.process.rank is not None or len(log.calls)]


def align(events: Events) -> None:
    """Moves each host onto the first rank's clock, and notes what the job lacks. Do it once."""
    ranks = ranks_in(events)
    # One rank's JSON file is all that torch's profiler ever writes, and lacks nothing.
    if not ranks or (len(ranks) == 1 and events.is_imported):
        return
    matches = []
    if len(ranks) > 1:
        progress.announce("matching collectives")
        matches = match([log for log in logs_in(Structure(events)) if log.process.rank is not None])
    for gap in gaps_of(ranks, matches):
        events.health.append(Health(None, gap.code, 1, gap.message))
    if any(one.clock.offset_ns for one in matches):
        _shift(events, _shifts(events.processes, matches))


def _shifts(processes: list[Process], matches: list[Match]) -> list[int]:
    """A worker goes with its rank, and any other process with its host. Time 0 stays the start."""
    offsets = {one.log.process.process: one.clock.offset_ns for one in matches if one.is_aligned}
    of_host = {processes[number].host: offsets[number] for number in reversed(offsets)}
    of_pid = {(processes[n].host, processes[n].pid): offset for n, offset in offsets.items()}
    of_host.pop(None, None)
    ahead = [
        offsets.get(one.process, of_pid.get((one.host, one.parent_pid), of_host.get(one.host, 0)))
        for one in processes
    ]
    for process, offset in zip(processes, ahead, strict=True):
        process.clock_offset_ns = offset
    first = min(life_of(one)[0] - offset for one, offset in zip(processes, ahead, strict=True))
    return [-offset - first for offset in ahead]


def _shift(events: Events, shifts: list[int]) -> None:
    for process, shift in zip(events.processes, shifts, strict=True):
        move(process, shift)
    of_process = np.array(shifts)
    of_thread = of_process[[thread.process for thread in events.threads]]
    # Columns that are read later come from the reader's clocks.
    read = vars(events)
    read.pop("latest_spans", None)
    events.shift_clocks(shifts)
    events.spans.start_ns += of_thread[events.spans.thread]
    for points in (read[name] for name in ("points", "samples") if name in read):
        points.time_ns += of_thread[points.thread]
    if "flows" in read:
        flows = events.flows
        flows.queued_ns += of_thread[events.spans.thread[flows.source]] * (flows.queued_ns != 0)
    if "allocations" in read:
        moved = of_process[events.allocations.process]
        events.allocations.alloc_ns += moved * (events.allocations.alloc_ns != NONE)
        if "outcomes" in read:
            events.outcomes.free_ns += moved * (events.outcomes.free_ns != NONE)
