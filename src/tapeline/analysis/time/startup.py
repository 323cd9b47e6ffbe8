"""What a program does before it is warm: imports, loading weights, compiling and the first call."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tapeline.events import Events, Process
from tapeline.events.nesting import EVER, NO_INTERVALS, Intervals
from tapeline.model.account.entries import Part, Reason
from tapeline.model.account.tally import Tally
from tapeline.model.glossary import Glossary, Line
from tapeline.model.packages import STANDARD_LIBRARY, package_of
from tapeline.model.purposes import Purpose
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Stage
from tapeline.model.window import Need, Window

IMPORTS, WEIGHTS, COMPILE, FIRST_CALL, SETUP = KINDS = (
    "imports",
    "weights",
    "compile",
    "first_call",
    "setup",
)


@dataclass(frozen=True)
class StartupPart:
    kind: str
    package: str | None  # that is imported
    process: int
    total_ns: int
    file: str | None  # with `line`, the user's that has the most of it
    line: int | None


@dataclass(frozen=True)
class Startup:
    """Each list has the longest first."""

    parts: list[StartupPart]  # of the main process and those that started it; they add up
    beside: list[StartupPart]  # what the other processes spent on imports, weights and compiling


_Spent = Counter[tuple[str, str | None, Line | None]]


@dataclass(frozen=True)
class StartupCosts(Reduction[Tally, _Spent]):
    """Of a process's own start-up, or else of all until it started another."""

    child_ns: int | None = None
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Tally:
        skeleton, stages = window.skeleton, window.skeleton.stages
        times = {skeleton.main_thread: stages.times(Stage.STARTUP)}
        first_call = stages.times(Stage.FIRST_CALL)
        times[skeleton.lead] = times.get(skeleton.lead, NO_INTERVALS).union(first_call)
        if self.child_ns is not None:
            times = {skeleton.main_thread: Intervals.of(-EVER, self.child_ns)}
        entries = window.account_during(lambda thread: times.get(thread, NO_INTERVALS))
        return Tally.of(entries, window.units, {"stack": entries.stack})

    def finish(self, partial: Tally, skeleton: Skeleton) -> _Spent:
        glossary, are, found = skeleton.glossary, skeleton.glossary.purposes.are, _Spent()
        imports, loads = are(Purpose.IMPORTS), are(Purpose.LOADS_WEIGHTS)
        for row in partial.filled().by("stage", "part", "reason", "stack").rows():
            package, line = None, glossary.place(row.stack).line
            if row.reason == Reason.RANGE:
                continue
            if row.part == Part.COMPILE:
                kind = COMPILE
            elif imports[row.stack]:
                kind, package = IMPORTS, _imported(skeleton.events, glossary, row.stack)
            elif loads[row.stack]:
                kind = WEIGHTS
            else:
                is_first_call = row.stage == Stage.FIRST_CALL and self.child_ns is None
                kind = FIRST_CALL if is_first_call else SETUP
            found[kind, package, line] += row.ns
        return found


def _imported(events: Events, glossary: Glossary, stack: int) -> str | None:
    """The innermost package being imported, which answers for the standard modules it needs."""
    frames = [events.frames[one] for one in glossary.frames_of(stack)]
    outermost = max(
        depth for depth, frame in enumerate(frames) if frame.function == "_find_and_load"
    )
    names = [package_of(frame) for frame in frames[:outermost] if frame.function == "<module>"]
    return next(
        (name for name in names if name and name != STANDARD_LIBRARY), names[0] if names else None
    )


def startup_costs(run: Run, main: Process) -> dict[int, StartupCosts]:
    """What to ask each process."""
    asked, child = dict.fromkeys(run.processes, StartupCosts()), main
    for parent in _launchers(run, main):
        asked[parent.process], child = StartupCosts(child.start_ns), parent
    return asked


def _launchers(run: Run, process: Process) -> Iterator[Process]:
    """Its parent, and so on."""
    by_pid = {
        (one.host, one.pid): one for one in map(run.events.processes.__getitem__, run.processes)
    }
    while (
        parent := by_pid.get((process.host, process.parent_pid))
    ) and parent.start_ns < process.start_ns:
        yield (process := parent)


def startup_of(run: Run, main: Skeleton, whole: Intervals) -> Startup:
    times = main.stages.times(Stage.STARTUP).union(main.stages.times(Stage.FIRST_CALL)).both(whole)
    asked, parts, until_ns = startup_costs(run, main.process), list[StartupPart](), EVER
    chain = [main.process, *_launchers(run, main.process)]
    for process in chain:
        since_ns = -EVER if process is chain[-1] else process.start_ns
        spent = run.result(asked.pop(process.process), process.process).copy()
        spent[SETUP, None, None] += times.between(since_ns, until_ns).ns - spent.total()
        parts += _parts(process.process, spent)
        until_ns = since_ns
    beside = [
        part
        for process, question in asked.items()
        for part in _parts(process, run.result(question, process))
        if part.kind in (IMPORTS, WEIGHTS, COMPILE)
    ]
    return Startup(*(sorted(some, key=lambda part: -part.total_ns) for some in (parts, beside)))


def _parts(process: int, spent: _Spent) -> Iterator[StartupPart]:
    totals: Counter[tuple[str, str | None]] = Counter()
    lines: dict[tuple[str, str | None], Line] = {}
    for (kind, package, line), ns in sorted(spent.items(), key=lambda one: (-one[1], str(one[0]))):
        totals[kind, package] += ns
        if line:
            lines.setdefault((kind, package), line)
    for key, ns in totals.items():
        line = lines.get(key)
        if ns > 0:
            yield StartupPart(
                *key, process, ns, line.file if line else None, line.line if line else None
            )
