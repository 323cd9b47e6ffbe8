"""What one refresh of `watch` shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.problems import Problem
from tapeline.analysis.ranks.rows import Rank
from tapeline.analysis.time.kinds import KindTime
from tapeline.analysis.time.lines import CodeTime
from tapeline.analysis.time.modules import ModuleTime

WAITING, LIVE, PAUSED, DIED = "waiting", "live", "paused", "died"
STATES = (WAITING, LIVE, PAUSED, "exited", "stopped", DIED)
RUNNING = (LIVE, PAUSED)


@dataclass(frozen=True)
class Pace:
    """From the end of each step to the next, as measured."""

    unit: str  # step; or call, where the recorder sees only the calls of models
    count: int | None  # since the program began
    timed: int | None  # how many of those were seen whole
    timed_ns: int | None
    usual_ns: int | None  # the median of the latest
    latest_ns: list[int]
    silent_ns: int | None  # since the last, while it records
    is_stalled: bool
    still_calls: bool  # a model, although it is stalled


@dataclass(frozen=True)
class Member:
    """A rank, another process that has steps, or the one that the stretch is about."""

    process: int
    rank: int | None
    name: str | None
    state: str
    pace: Pace | None
    resident_bytes: int | None


@dataclass(frozen=True)
class RecentStep:
    """Without what recording cost."""

    step: int | None
    dur_ns: int
    parts_ns: dict[str, int]


@dataclass(frozen=True)
class Tensors:
    process: int
    device: str
    bytes: int  # at the end of the stretch
    peak_bytes: int  # within it


@dataclass(frozen=True)
class Stretch:
    """The part of the run that was last analysed in full. Its figures are the summary's."""

    process: int
    dur_ns: int
    age_ns: int  # since its end, while the job records
    is_whole_run: bool
    first_step: int | None
    last_step: int | None
    step: KindTime | None
    per_step: bool  # lines, modules and findings are of that step; else of the whole stretch
    recent_steps: list[RecentStep]
    lines: list[CodeTime]
    modules: list[ModuleTime]
    tensors: list[Tensors]
    ranks: list[Rank]


@dataclass(frozen=True)
class Status:
    """`members` has the main process first."""

    state: str
    processes: int  # that run
    members: list[Member]
    stretch: Stretch | None
    findings: list[Finding]
    health: list[Problem]

    @classmethod
    def of(
        cls,
        every: Sequence[Member],
        stretch: Stretch,
        findings: list[Finding],
        health: list[Problem],
    ) -> Self:
        """From a row for each process, of which the launchers' and workers' are left out."""
        main = next(one for one in every if one.process == stretch.process)
        others = [one for one in every if one is not main and (one.pace or one.rank is not None)]
        others.sort(key=lambda one: (one.rank is None, one.rank, one.process))
        running = [one.state for one in every if one.state in RUNNING]
        members = [main, *others]
        has_died = any(one.state == DIED for one in members)
        state = min(running, key=RUNNING.index, default=DIED if has_died else main.state)
        return cls(state, len(running), members, stretch, findings, health)

    @property
    def stalled(self) -> list[Member]:
        return [one for one in self.members if one.pace and one.pace.is_stalled]

    @property
    def most_telling(self) -> list[Member]:
        """The members, with those first that have died, have stalled or hold the others up."""
        late = {one.rank for one in self.findings if one.code == FindingCode.STRAGGLER}

        def order(one: Member) -> tuple[object, ...]:
            is_stalled = bool(one.pace and one.pace.is_stalled)
            return (
                one.state != DIED,
                not is_stalled,
                one.rank not in late,
                one.rank is None,
                one.rank,
            )

        return sorted(self.members, key=order)


NOTHING_YET = Status(WAITING, 0, [], None, [], [])
