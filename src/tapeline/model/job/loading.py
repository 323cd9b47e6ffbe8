"""A loaded trace as a job: its processes on one clock, and its collectives matched."""

from collections.abc import Callable, Sequence

from tapeline import progress
from tapeline.events import Events, Health, Process
from tapeline.events.identity import life_of
from tapeline.events.view import View
from tapeline.model.coverage import coverage_of, with_coverage
from tapeline.model.job.gaps import gaps_of
from tapeline.model.job.matching import Match, match
from tapeline.model.run import Run, Spread
from tapeline.model.selection import Selection


def ranks_in(events: Events) -> list[Process]:
    return [process for process in events.processes if process.rank is not None]


def as_one_job(
    events: Events,
    cuts: Callable[[int], Sequence[int]] | None = None,
    spread: Spread = lambda *_: (),
) -> Run:
    """With each host on the first rank's clock, and with what the job lacks in its health."""
    run, ranks, matches = Run(View(events), cuts, spread), ranks_in(events), []
    if len(ranks) > 1:
        ranked = run.only(Selection(processes={process.process for process in ranks}))
        logs = [skeleton.log for skeleton in ranked.skeletons]
        progress.announce("matching collectives")
        matches = match(logs)
    if any(one.clock.offset_ns for one in matches):
        run = Run(_aligned(events, matches), cuts, spread)
    job = run.events
    # One rank's JSON file is all that torch's profiler ever writes, and lacks nothing.
    if len(ranks) > events.is_imported:
        job.health += [Health(None, gap.code, 1, gap.message) for gap in gaps_of(ranks, matches)]
    job.health = with_coverage(job.health, coverage_of(job.processes))
    return run


def _aligned(events: Events, matches: list[Match]) -> View:
    """A worker goes with its rank, and any other process with its host. Time 0 stays the start."""
    processes = events.processes
    offsets = {one.log.process.process: one.clock.offset_ns for one in matches if one.is_aligned}
    of_host = {processes[number].host: offsets[number] for number in reversed(offsets)}
    of_pid = {(processes[n].host, processes[n].pid): offset for n, offset in offsets.items()}
    of_host.pop(None, None)
    ahead = [
        offsets.get(one.process, of_pid.get((one.host, one.parent_pid), of_host.get(one.host, 0)))
        for one in processes
    ]
    first = min(life_of(one)[0] - offset for one, offset in zip(processes, ahead, strict=True))
    view = View(events, [-offset - first for offset in ahead])
    for process, offset in zip(view.processes, ahead, strict=True):
        process.clock_offset_ns = offset
    return view
