"""What a ring has kept of the steps that it dropped."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tapeline.events import Columns, Flags, Int32s, Int64s
from tapeline.events.nesting import Intervals
from tapeline.schema.steps import Sign


@dataclass
class DroppedSteps(Columns):
    """By loop, and then in order. A row is a step, or a range of steps that follow one another."""

    loop: Int32s
    number: Int64s  # of its first step
    step_count: Int64s
    start_ns: Int64s
    end_ns: Int64s
    has_compiled: Flags
    is_slowest: Flags  # so that the ring tried to keep its events
    is_kept: Flags  # and did

    @property
    def times(self) -> Intervals:
        """Of one loop's."""
        return Intervals(self.start_ns, self.end_ns)


@dataclass
class StepEdges(Columns):
    """Where each loop's next few steps begin, after those that have a row."""

    loop: Int32s
    number: Int64s
    thread: Int32s
    time_ns: Int64s
    paused_ns: Int64s  # when the recording was next paused, or ended


class History(NamedTuple):
    """Of one process."""

    sign: Sign  # that the steps were counted by
    steps: DroppedSteps
    edges: StepEdges

    def moved(self, ns: int) -> Self:
        steps, edges = self.steps, self.edges
        return self._replace(
            steps=replace(steps, start_ns=steps.start_ns + ns, end_ns=steps.end_ns + ns),
            edges=replace(edges, time_ns=edges.time_ns + ns, paused_ns=edges.paused_ns + ns),
        )
