"""Records one step in `every` in full, and of the others only the times and the samples.

This is no pause. The threads keep their lanes, with all that they have defined, and the sampler
runs on, so a return costs a few microseconds. The frees of known tensors are seen throughout.
"""

from tapeline import _native
from tapeline.record.config import ALL_STEPS, Config, step_range
from tapeline.schema.steps import DETAIL_NAMES, is_in_full, next_in_full


class Detail:
    """Says in the tape where it changes, and at each step that is only timed."""

    def __init__(self, config: Config) -> None:
        self._every = config.every or 1
        self._steps = step_range(config) or ALL_STEPS
        self.is_in_full = True
        self._fetches = 0

    def start_over(self) -> None:
        """For a new file, or none."""
        self.is_in_full, self._fetches = True, 0
        _native.record_in_full(True)

    def count(self, name: str, finished: float) -> None:
        """Writes the count so that it lies within the step in full that it begins or ends."""
        if self._is_chosen(int(finished) - self._steps.start):
            self._turn(True)
            _native.count_steps(name, finished)
        else:
            _native.count_steps(name, finished)
            self._turn(False)

    def timed_until(self, step: int) -> int:
        """The first step from this one on that is in full, or is not recorded."""
        if self.is_in_full or step not in self._steps:
            return step
        first = self._steps.start
        return min(first + next_in_full(step - first, self._every), self._steps.stop)

    def note_fetch(self) -> None:
        """A loader's worker goes by its batches. It is ahead of the loop, and cannot follow it."""
        self._turn(self._is_chosen(self._fetches))
        self._fetches += 1

    def restate(self) -> None:
        """After a pause."""
        self._turn(self.is_in_full)

    def _is_chosen(self, step: int) -> bool:
        return step < 0 or is_in_full(step, self._every)

    def _turn(self, in_full: bool) -> None:
        was_in_full, self.is_in_full = self.is_in_full, in_full
        if not (in_full and was_in_full):
            _native.record_in_full(in_full)
            _native.count_steps(DETAIL_NAMES[in_full], not was_in_full)
