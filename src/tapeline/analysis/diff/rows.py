"""What a comparison of two runs returns."""

from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass(frozen=True)
class Part:
    """A phase, module, line, operator or kernel, or the whole. Only a line has the other fields."""

    name: str
    file: str | None = None  # with `line`, None for a line that only the first run has
    line: int | None = None
    before_file: str | None = None  # with `before_line`, None for a new line
    before_line: int | None = None
    source: str | None = None


@dataclass(frozen=True, kw_only=True)
class TimeChange(Part):
    """Per step or item, less the waits for a core that other programs caused."""

    before_ns: int
    after_ns: int
    change_ns: int
    low_ns: int | None  # with `high_ns`, None when there are too few steps
    high_ns: int | None
    verdict: str  # slower, faster, noise or unknown


@dataclass(frozen=True, kw_only=True)
class MemoryChange(Part):
    """Of what was alive at the peak."""

    before_bytes: int
    after_bytes: int
    change_bytes: int
    low_bytes: int
    high_bytes: int
    verdict: str  # larger, smaller or noise


Change = TypeVar("Change", TimeChange, MemoryChange)


@dataclass(frozen=True)
class Breakdown(Generic[Change]):
    """Each list has what is beyond noise first, and then the largest change first.

    A module's row includes its children, and is left out if one child has nearly all its change.
    """

    total: Change
    phases: list[Change]
    modules: list[Change]
    lines: list[Change]
    operators: list[Change]


@dataclass(frozen=True)
class Side:
    path: str
    process: int
    rank: int | None
    host: str | None
    steps: int  # those compared; 0 when the trace has none, and is taken whole
    warm_up: int
    core_wait_ns: int | None  # per step, left out: the time in which others had the loop's core
    paced_by: str  # host or device: whose steps these are
    items: float | None  # in a step
    counted: str | None  # what an item is


@dataclass(frozen=True)
class Gate:
    percent: float
    failed: bool  # unless it passed, so also when it could not judge
    verdict: str  # passed, failed or unknown
    message: str  # for unknown, the cause and the remedy


@dataclass(frozen=True)
class Caveat:
    code: str
    message: str


@dataclass(frozen=True)
class Diff:
    before: Side
    after: Side
    per: str  # step; or item, where the steps hold different amounts of work
    time: Breakdown[TimeChange]
    beside: list[TimeChange]  # evaluation, generation and checkpoints, spread over the steps
    device: Breakdown[TimeChange] | None  # its operators are kernels, copies and fills
    memory: Breakdown[MemoryChange] | None
    gate: Gate | None
    warnings: list[Caveat]
