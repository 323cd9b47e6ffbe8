"""The steps from before a ring's horizon: how long they took, and why the slowest did."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.analysis.time.costs import Costs, costs_of
from tapeline.analysis.time.lines import source_line
from tapeline.events.identity import life_of
from tapeline.model.all_steps import AllSteps, are_slow
from tapeline.model.run import Run
from tapeline.model.selection import Selection
from tapeline.model.units import Stage

_MOST_SLOW = 5  # each takes a reading of its own


@dataclass(frozen=True)
class EarlierStep:
    """As measured. The line is where it lost the most against a usual step, if that is known."""

    step: int
    after_ns: int  # from the start of its process
    dur_ns: int
    is_kept: bool  # so that `--steps` can show it
    file: str | None = None
    line: int | None = None
    source: str | None = None
    line_ns: int | None = None


@dataclass(frozen=True)
class EarlierSteps:
    """Of one loop."""

    process: int
    count: int
    first: int
    last: int
    median_ns: int  # as measured; a range stands for its steps with their mean
    slow: int  # how many took far longer, but for warm-up and those within a range
    slowest: list[EarlierStep]  # the first few of those


def earlier_steps(run: Run, scope: Scope, in_library: bool) -> EarlierSteps | None:
    """Of the scope's loop, or else of the first that has any. None if steps are selected."""
    for skeleton in [run.skeleton(scope.process)] if scope.loop else run.skeletons:
        process = skeleton.process
        if not process.has_dropped_start or skeleton.has_selection:
            continue
        for loop in [scope.loop] if scope.loop else skeleton.all_loops:
            steps = skeleton.all_steps(loop)
            if len(steps := steps.take(steps.start_ns < process.horizon_ns)):
                usual = costs_of(run, scope) if scope.loop else None
                return _described(run, process.process, loop.thread, steps, usual, in_library)
    return None


def _described(
    run: Run, process: int, thread: int, steps: AllSteps, usual: Costs | None, in_library: bool
) -> EarlierSteps:
    ns = (steps.end_ns - steps.start_ns) // steps.step_count
    order = np.argsort(ns, kind="stable")
    totals = steps.step_count[order].cumsum()
    slow = np.flatnonzero(are_slow(ns) & (steps.step_count == 1) & ~steps.is_warm_up)
    known = run.events.processes[process]

    def explained(row: int) -> EarlierStep:
        number, start_ns = int(steps.number[row]), int(steps.start_ns[row])
        is_kept = bool(steps.is_kept[row])
        times = number, start_ns - life_of(known)[0], int(ns[row]), is_kept
        if not is_kept:
            return EarlierStep(*times)
        one = run.only(Selection(str(number), processes=[process]))
        own = _by_line(costs_of(one).during(set(Stage), thread), in_library)
        beyond = own - _by_line(usual, in_library) if usual else own
        for line, _ in beyond.most_common(1):
            source = source_line(run.events.sources, *line)
            return EarlierStep(*times, *line, source, own[line])
        return EarlierStep(*times)

    return EarlierSteps(
        process=process,
        count=int(totals[-1]),
        first=int(steps.number[0]),
        last=int(steps.number[-1] + steps.step_count[-1] - 1),
        median_ns=int(ns[order[totals.searchsorted(totals[-1] / 2)]]),
        slow=len(slow),
        slowest=list(map(explained, slow[np.argsort(-ns[slow], kind="stable")[:_MOST_SLOW]])),
    )


def _by_line(costs: Costs, in_library: bool) -> Counter[tuple[str, int]]:
    found: Counter[tuple[str, int]] = Counter()
    for row in costs.time:
        line = row.place.library_line if in_library else row.place.line
        if line:
            found[line.file, line.line] += row.ns // costs.divisor
    return found
