"""Steps of which only the times are known.

A loop has them beside its steps in full. They lie in gaps of the process, so they are no units and
the account has nothing of them: whatever divides by steps, or adds up operators, leaves them out
without knowing of them. What is about every step asks `Skeleton.all_steps`.
"""

from dataclasses import dataclass

from tapeline.events import Columns, Int64s
from tapeline.events.nesting import Intervals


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
