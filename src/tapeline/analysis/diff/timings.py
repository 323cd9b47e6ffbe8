"""One run's time, step by step, in pieces that another run can be matched against."""

from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import NamedTuple, Self

from tapeline.events import Column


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

    @property
    def is_sampled(self) -> bool:
        return self.views == View.CODE


class Series(NamedTuple):
    piece: Piece
    ns: Column  # per step, for each column
    running: float  # the share of that in which the thread wanted a core


@dataclass(frozen=True)
class Timings:
    """A column is a step, or in a long run several steps in a row."""

    steps: Column  # in each column
    series: list[Series]
    sample_ns: float = 0  # what one sample adds to the average step
    core_wait_share: float = 0  # of the step, before that was taken out

    def divided(self, by: float) -> Self:
        series = [one._replace(ns=one.ns / by) for one in self.series]
        return replace(self, series=series, sample_ns=self.sample_ns / by)

    def mean(self, ns: Column) -> Column:
        return ns @ self.steps / self.steps.sum()
