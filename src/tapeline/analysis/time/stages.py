"""The whole run, in stages that add up to it."""

from dataclasses import dataclass, replace

from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.in_library import in_library
from tapeline.analysis.time.lines import CodeTime, time_by_line
from tapeline.analysis.time.startup import Startup, startup_of
from tapeline.analysis.time.timed import SamplesByPlace
from tapeline.events.nesting import Intervals
from tapeline.model.landmarks import Landmark
from tapeline.model.purposes import Purpose
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton, watched
from tapeline.model.units import Stage

_IN_ORDER = (
    *(Stage.STARTUP, Stage.TRAIN, Stage.INFERENCE, Stage.GENERATION),
    *(Stage.EVALUATION, Stage.CHECKPOINT, Stage.OTHER),
)
_WITHIN = {Stage.STARTUP: Stage.FIRST_CALL, Stage.OTHER: Stage.BETWEEN}
_LINES = 3
_SLIVER = 0.1  # of the time in which the program does anything but start
_LEAST_REST_NS = 250_000_000


@dataclass(frozen=True)
class StageTime:
    """As measured, on the main process."""

    kind: str
    total_ns: int
    lines: list[CodeTime]  # the costliest few, over the whole stage
    startup: Startup | None


def run_times(run: Run, main: Skeleton) -> Intervals:
    """All that is recorded or timed, and selected."""
    processes = [run.events.processes[one] for one in run.processes]
    if any(one.gaps for one in processes) or len(processes) < len(run.events.processes):
        times = Intervals.all_of(map(watched, processes))
    else:
        times = Intervals.of(0, max(process.end_ns for process in processes))
    return times.both(main.times)


def time_by_stage(run: Run, main: Skeleton) -> list[StageTime]:
    """In the order in which programs have them. Those that took no time are left out."""
    whole, costs = run_times(run, main), run.result(CostsByPlace(), main.process.process)
    if main.process.timed_gaps:
        sampled = run.result(SamplesByPlace(), main.process.process)
        costs = replace(costs, time=costs.time + sampled)
    found = []
    for stage in _IN_ORDER:
        is_startup = stage == Stage.STARTUP
        members = (stage, _WITHIN.get(stage, stage))
        if ns := sum(main.stages.times(one).both(whole).ns for one in set(members)):
            during = costs.during(members, main.lead)
            lines = time_by_line(during, run.events.sources, bool(in_library(during)))
            startup = startup_of(run, main, whole) if is_startup else None
            found.append(StageTime(stage.name.lower(), ns, lines[:_LINES], startup))
    return found


def steps_are_a_sliver(skeleton: Skeleton) -> bool:
    """As in a test suite. Starting up says nothing of that, but for its long operators."""
    if not skeleton.loops:
        return False
    whole = watched(skeleton.process).both(skeleton.times)
    starting = skeleton.visits(skeleton.main_thread)[Purpose.IMPORTS].likely
    starting = starting.union(skeleton.compilations().intervals)
    in_steps = Intervals.all_of(loop.all_times for loop in skeleton.loops)
    rest = skeleton.stages.times(Stage.OTHER).union(skeleton.stages.times(Stage.BETWEEN))
    rest_ns = rest.both(whole).without(starting).ns
    set_up = skeleton.stages.times(Stage.STARTUP).both(whole).without(starting)
    rest_ns += skeleton.landmarks.times(Landmark.LONG_OPERATOR, skeleton.lead).both(set_up).ns
    return rest_ns > max(_LEAST_REST_NS, in_steps.both(whole).ns / _SLIVER)
