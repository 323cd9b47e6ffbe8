"""The answer's rows, and what is known of each process before they are grouped."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tapeline.events import Process
from tapeline.model.job.latest import LatestCalls

STILL_NS = 1_000_000_000  # in a healthy job, something is always waiting for less than this
SILENT_NS = 5_000_000_000  # a process gives a sign of life every second


class Code(StrEnum):
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    STUCK = "stuck"
    LATE = "late"
    UNCLEAR = "unclear"
    STOPPED = "stopped"
    DIED = "died"
    WAITING = "waiting"
    IDLE = "idle"
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


@dataclass
class Verdict:
    code: Code
    message: str
    collective: str | None = None  # or send, or recv
    group: str | None = None
    seq: int | None = None
    callers: list[int] = field(default_factory=list)  # ranks, as are the suspects
    suspects: list[int] = field(default_factory=list)
    for_ns: int | None = None


@dataclass
class Inside:
    name: str
    for_ns: int  # the longest among the threads


@dataclass
class Place:
    """Threads of one name in the same place, or one coroutine, or whole processes."""

    state: str  # as a Process has it; at an earlier time, running
    program: str | None
    thread: str | None = None
    processes: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    is_odd: bool = False  # most ranks are elsewhere
    is_idle: bool = False  # not running, in no span, and in none of the user's code
    is_stopped: bool = False  # the process, by a signal or a debugger
    is_coroutine: bool = False  # or a generator; it is on no thread's stack
    is_waiting: bool | None = None
    reason: str | None = None  # a sample's
    library: str | None = None
    holds_gil: bool | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    callers: list[str] = field(default_factory=list)  # the user's other lines, innermost first
    call: str | None = None  # what that line has called, in a library
    collective: str | None = None  # the function of torch.distributed that it is in
    native: list[str] | None = None  # frames beneath the innermost of Python's, innermost first
    module: str | None = None
    inside: list[Inside] = field(default_factory=list)  # open spans, outermost first
    args: dict[str, Any] | None = None  # of those spans
    after: str | None = None  # the span that ended last
    shortest_ns: int | None = None  # how long they have been there
    longest_ns: int | None = None
    verdict: Verdict | None = None

    @property
    def is_whole_process(self) -> bool:
        return self.thread is None and self.longest_ns is None


@dataclass
class Spot:
    """One thread or coroutine."""

    place: Place
    thread: int | None
    is_main: bool
    still_ns: int  # it has been there for this long at least
    is_loading: bool = False  # a batch, in a DataLoader or its worker

    @property
    def is_blocked(self) -> bool:
        return bool(self.place.is_waiting) and self.still_ns >= STILL_NS


@dataclass
class Standing:
    """One process."""

    process: Process
    spots: list[Spot]
    now_ns: int = 0  # until when it is known to have been so
    idle_ns: int = 0  # for how long it is known to have done no work
    is_recorded: bool = True  # else it was looked at, and times are only lower bounds
    has_crashed: bool = False  # unlike a pool's worker, which is ended by a signal when it is done
    may_live: bool = False  # although it counts as dead: its file is a copy, or another host's
    has_losses: bool = False  # so that what its file lacks may still have happened
    calls: LatestCalls | None = None
    problem: str | None = None  # why it could not be looked at, or not wholly

    @property
    def rank(self) -> int | None:
        return None if self.process.is_worker else self.process.rank

    @property
    def is_alive(self) -> bool:
        return self.process.state in ("live", "paused")

    @property
    def has_ended(self) -> bool:
        return self.process.state in ("died", "exited") and not self.is_silent

    @property
    def halt(self) -> str | None:
        return self.process.presence.halt if self.process.presence and self.is_alive else None

    @property
    def silent_ns(self) -> int:
        return self.process.presence.silent_ns if self.process.presence else 0

    @property
    def is_silent(self) -> bool:
        """It shows no sign of life, and its kernel cannot be asked why."""
        if self.process.state == "died":
            return self.may_live
        return self.is_alive and not self.halt and self.silent_ns >= SILENT_NS

    @property
    def is_frozen(self) -> bool:
        """It cannot go on by itself, as far as anyone knows."""
        return bool(self.halt) or self.is_silent or self.has_ended

    def spot_of(self, thread: int | None = None) -> Spot | None:
        """That thread's if it has one, else the main thread's, else any."""
        spots = [spot for spot in self.spots if not spot.place.is_coroutine]
        return min(spots, key=lambda one: (one.thread != thread, not one.is_main), default=None)
