"""The status of a trace that was loaded whole: an imported file, or some chosen steps."""

import numpy as np

from tapeline.analysis.memory.alive import highest, resident
from tapeline.analysis.watch.look import look_at
from tapeline.analysis.watch.pulse import pace_of
from tapeline.analysis.watch.rows import LIVE, Member, Pace, Status
from tapeline.events import NONE
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton


def status_of(run: Run, is_whole_run: bool) -> Status:
    processes = run.events.processes
    look = look_at(run, range(len(processes)), is_whole_run, [True] * len(processes))
    members = [
        Member(
            one.process.process,
            one.process.rank,
            one.process.name,
            one.process.state,
            pace_in(one),
            _resident_bytes(one),
        )
        for one in run.skeletons
    ]
    return Status.of(members, *look)


def pace_in(skeleton: Skeleton) -> Pace | None:
    """By the steps that the analysis found."""
    loop, process = skeleton.main_loop, skeleton.process
    if not loop:
        return None
    every = skeleton.all_steps(loop)
    every = every.take(every.is_kept)
    is_chosen = skeleton.times.index_of(every.start_ns) != NONE
    steps = every.times.take(is_chosen)
    is_now = process.state == LIVE and is_chosen[-1]
    silent_ns = process.end_ns - int(steps.end[-1]) if is_now else None
    return pace_of(steps.end - steps.start, silent_ns, int(every.number[is_chosen][-1]) + 1)


def _resident_bytes(skeleton: Skeleton) -> int | None:
    end_ns = min(skeleton.process.end_ns, int(skeleton.times.end.max(initial=0)))
    return highest(*resident(skeleton, "cpu"), np.array([end_ns, end_ns]))[0]
