"""One run's time, step by step, in pieces that another run can be matched against."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from tapeline.trace.events import Column
from tapeline.trace.structure import Phase


class View(Flag):
    """The tables in which a piece counts. Each table holds a moment at most once."""

    STEP = auto()  # the step and its phases
    CODE = auto()  # modules and lines
    OPERATOR = auto()


class Piece(NamedTuple):
    views: View
    phase: str
    model: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    name: str | None = None  # None for what lies between operators


def phase_name(phase: int) -> str:
    return Phase(phase).name.lower() if phase else "other"


class Pace(NamedTuple):
    """What a slower processor would do to some time. It would leave the rest, a sleep, alone."""

    slowed: float  # the share that it would slow
    unsure: float  # the share that it might


COMPUTING, UNSURE = Pace(1, 0), Pace(0, 1)


class Work(NamedTuple):
    calls_per_step: float
    inputs: int | None  # a hash of the shapes and dtypes

    def is_same(self, other: "Work") -> bool:
        is_known = None not in (self.inputs, other.inputs)
        return self[0] == other[0] and (not is_known or self.inputs == other.inputs)


class Series(NamedTuple):
    piece: Piece
    ns: Column  # per step, for each column
    pace: Pace
    work: Work | None = None  # for an operator or kernel that only computes


@dataclass(frozen=True)
class Timings:
    """A column is a step, or in a long run several steps in a row."""

    steps: Column  # in each column
    series: list[Series]
    sample_ns: float = 0  # what one sample adds to the average step
    device_share: float = 0  # of the step, in which a device worked

    def mean(self, ns: Column) -> Column:
        return ns @ self.steps / self.steps.sum()
