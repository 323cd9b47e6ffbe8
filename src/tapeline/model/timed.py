"""Steps of which only the times are known.

A loop has them beside its steps in full. They lie in gaps of the process, so they are no units and
the account has nothing of them: whatever divides by steps, or adds up operators, leaves them out
without knowing of them. What is about every step asks `Skeleton.all_steps`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tapeline.events import Column, Columns, Int64s
from tapeline.events.nesting import Intervals, ranges


@dataclass
class TimedSteps(Columns):
    """Of one loop, in order. A row is a step, or a range of steps that follow one another."""

    number: Int64s  # of its first step
    step_count: Int64s
    start_ns: Int64s
    end_ns: Int64s

    @property
    def times(self) -> Intervals:
        return Intervals(self.start_ns, self.end_ns)

    @property
    def numbers(self) -> Column:
        """Of every step, also within the ranges."""
        return ranges(self.number, self.step_count)[1]

    def with_any_of(self, numbers: range) -> Self:
        numbers = numbers if numbers.step > 0 else numbers[::-1]
        first = np.maximum(self.number, numbers.start)
        first += (numbers.start - first) % numbers.step
        return self.take(first < np.minimum(self.number + self.step_count, numbers.stop))
