"""What the account of time is made of."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tapeline.events import Column, Columns, Int32s, Int64s, Uint8s


class Part(IntEnum):
    """What a stretch of a step was for. Those that are phases too have the same numbers."""

    OTHER = 0
    DATA = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4
    COMM = 5
    COMPILE = 6  # shown within OTHER


# As they are shown.
PARTS = ("data", "forward", "backward", "optimizer", "comm", "other")


def part_name(part: int) -> str:
    return "other" if part == Part.COMPILE else Part(part).name.lower()


class Reason(IntEnum):
    """Why the time passed."""

    # Measured. These share a thread's life among them.
    OPERATOR = 0
    COMPILE = 1
    GARBAGE_COLLECTION = 2
    BETWEEN = 3  # the time between those, where samples or traced calls can explain it
    UNSEEN = 4  # and where they cannot
    # What explains BETWEEN, and takes its place in a tally.
    PYTHON = 5
    RUNNING = 6  # on a thread whose operators were not recorded, so perhaps in one
    WAITING = 7
    IDLE = 8  # a helper's wait, which holds nobody up
    TRACED = 9  # a Python call, in a file that has no samples
    # A second view, mostly of BETWEEN: the own time of ranges and of calls into a runtime.
    RANGE = 10


def is_work(reason: Column) -> Column:
    return np.less_equal(reason, Reason.GARBAGE_COLLECTION)


def is_measured(reason: Column) -> Column:
    return np.less_equal(reason, Reason.UNSEEN)


def explains(reason: Column) -> Column:
    return np.logical_and(reason >= Reason.PYTHON, reason <= Reason.TRACED)


def is_sample(reason: Column) -> Column:
    return np.logical_and(reason >= Reason.PYTHON, reason <= Reason.IDLE)


@dataclass
class Entries(Columns):
    """Stretches of threads' time, each with one unit, part and reason; and samples."""

    thread: Int32s
    unit: Int32s
    stage: Uint8s
    part: Uint8s
    reason: Uint8s
    span: Int32s  # the innermost; NONE for a sample, and between spans
    sample: Int32s
    stack: Int32s  # where the thread really was
    site: Int32s  # where that is charged
    ns: Int64s  # this unit's share of it
    elapsed_ns: Int64s  # as far as it was what the unit was doing or waiting for
    recording_ns: Int64s  # of `ns`. As a mean cost, it can exceed that of a single entry
    elapsed_recording_ns: Int64s

    def without_recording(self) -> "Entries":
        """Sums of these mean something, though one of them may be negative."""
        return self.read_only(
            ns=self.ns - self.recording_ns, elapsed_ns=self.elapsed_ns - self.elapsed_recording_ns
        )
