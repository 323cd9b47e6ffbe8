"""What the comparison of ranks returns. Times are per step, if every working rank has steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str | None
    pid: int | None
    source: str | None
    status: str  # ok, died, live or cut_short
    steps: int  # past warm-up
    step_ns: int
    parts_ns: dict[str, int]
    collectives: int
    wait_ns: int | None  # idle in a collective that another had not reached, or in an exchange
    transfer_ns: int | None  # idle in one that all had reached
    late_ns: int | None  # how much less it waits than its usual peer
    times_last: int
    clock_offset_ns: int | None  # how far its clock was ahead of the first rank's


@dataclass(frozen=True)
class Cause:
    """A line and its function; or, where the trace has no line, an operator or a kernel."""

    file: str | None
    line: int | None
    name: str
    source: str | None
    ns: int
    usual_ns: int  # on its peers


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str | None
    cost_ns: int
    saving_ns: int  # less than that where the others would take over some of its work
    file: str | None
    line: int | None
    phase: str | None
    causes: list[Cause]
    message: str


@dataclass(frozen=True)
class CollectiveTime:
    """The calls of one name, group and line. Bytes and times are the mean of a call on a rank."""

    group_name: str | None
    name: str
    file: str | None
    line: int | None
    ranks: int
    calls: int
    bytes: int | None
    wait_ns: int | None
    transfer_ns: int | None
    late_rank: int | None  # that was waited for the longest


@dataclass(frozen=True)
class RankProblem:
    code: str
    ranks: list[int]
    message: str


@dataclass(frozen=True)
class Ranks:
    world_size: int | None
    missing: list[int]
    per_step: bool
    ranks: list[Rank]
    straggler: Straggler | None
    collectives: list[CollectiveTime]
    health: list[RankProblem]
