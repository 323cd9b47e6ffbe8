"""Which steps, time and processes of a run are meant."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal

import numpy as np

from tapeline.errors import ArgumentError
from tapeline.events import Column
from tapeline.events.nesting import NO_INTERVALS, Intervals
from tapeline.model.timed import TimedSteps
from tapeline.model.units import Steps
from tapeline.schema.steps import parse_steps

FOREVER = 1 << 61
_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9}
_MOMENT = re.compile(rf"(\d+\.?\d*|\.\d+)\s*({'|'.join(_UNITS)})|0", re.ASCII)


class Selection:
    """As the user words them: steps like "10:20", and a time like "1.5s:2s". None is all."""

    def __init__(
        self,
        steps: str | None = None,
        time: str | None = None,
        processes: Collection[int] | None = None,
    ) -> None:
        self.steps, self.time, self.processes = steps, time, processes
        self._steps = slice(None) if steps is None else parse_steps(steps)
        self.time_range = Intervals.of(*(-FOREVER, FOREVER) if time is None else _parse_time(time))
        self.is_everything = steps is None and time is None and processes is None

    def among(self, processes: Sequence[int]) -> list[int]:
        return [one for one in processes if self.processes is None or one in self.processes]

    def steps_of(self, loop: Steps) -> Column:
        """Whether each is chosen. The slice is of the program's steps up to the last recorded."""
        chosen = range(loop.last_number + 1)[self._steps]
        return np.array([number in chosen for number in loop.numbers.tolist()], bool)

    def timed_of(self, loop: Steps) -> TimedSteps:
        """Of those that were only timed. A range is chosen if any of its steps is."""
        return loop.timed.with_any_of(range(loop.last_number + 1)[self._steps])

    def times(self, loops: Sequence[Steps], processes: int) -> list[Intervals]:
        """By process. One with no steps, such as a loader's worker, follows those that have."""
        found = [self.time_range] * processes
        if self.steps is not None:
            own: dict[int, Intervals] = {}
            for loop in loops:
                chosen_times = loop.steps.take(self.steps_of(loop)), self.timed_of(loop).times
                steps = Intervals.all_of(chosen_times).both(self.time_range)
                own[loop.process] = steps.union(own.get(loop.process, NO_INTERVALS))
            shared = Intervals.all_of(own.values())
            found = [own.get(process, shared) for process in range(processes)]
        chosen = set(self.among(range(processes)))
        return [times if one in chosen else NO_INTERVALS for one, times in enumerate(found)]


def _parse_time(text: str) -> tuple[int, int]:
    problem = ArgumentError(
        f"Cannot read the time {text!r}. Give a range like '1.5s:2s', in ns, us, ms or s."
    )

    def moment(part: str, default: int) -> int:
        if not part:
            return default
        if not (found := _MOMENT.fullmatch(part)):
            raise problem
        return min(int(Decimal(found[1]) * _UNITS[found[2]]), FOREVER - 1) if found[1] else 0

    if not isinstance(text, str) or text.count(":") != 1:
        raise problem
    first, last = (part.strip() for part in text.split(":"))
    start, end = moment(first, -FOREVER), moment(last, FOREVER)
    if start >= end:
        raise ArgumentError(f"The time {text!r} is empty. Make it end after it starts.")
    return start, end
