"""How a program's steps are numbered and named, for the recorder and the reader alike.

The recorder applies these rules as the program runs, also while it records nothing, and writes
its counts into the tape. A reader goes by those. It applies the rules itself only to a trace that
has no counts, such as an imported one.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping
from enum import IntEnum
from typing import TypeVar

from tapeline.errors import ArgumentError

MOST_REMEMBERED = 1000  # a program can make a new loss module or optimizer for each step
# Of the points that say whether the time after them is in full, by that.
DETAIL_NAMES = ("only_times", "in_full")
CALL_END_NAME = "call_end"  # of a point where a model call ends, under `every`
_GOLDEN = 0x9E3779B97F4A7C15  # 0.618 of 2**64

Model = TypeVar("Model", bound=Hashable)


class Sign(IntEnum):
    """What steps are counted by. At the first sign of a surer kind, the count starts again."""

    MODEL_CALLS = 1
    BACKWARD_PASSES = 2  # of a loop that updates its parameters by hand
    OPTIMIZER_STEPS = 3
    DECLARED = 4

    @functools.cache
    def count_name(self, loop: int = 0) -> str:
        """Of the points in a tape that say how many steps a loop has finished."""
        return f"{self.name.lower()} {loop}"

    def names(self, count: str) -> bool:
        return count.partition(" ")[0] == self.name.lower()


def parse_steps(text: str) -> slice:
    """One step or a slice of them, as Python writes it."""
    try:
        numbers = [int(part) if part.strip() else None for part in text.split(":")]
    except (ValueError, AttributeError):
        numbers = []
    match numbers:
        case [int(only)]:
            return slice(only, only + 1 or None)
        case [first, last]:
            return slice(first, last)
        case [first, last, stride] if stride != 0:
            return slice(first, last, stride)
    raise ArgumentError(
        f"Cannot read the steps {text!r}. Give one step, or the first and the one after the last, "
        "counted from 0, as in 100:110, 100: or :10."
    )


def is_in_full(step: int, every: int) -> bool:
    """Step 0, which makes the optimizer's state, and one of each block of `every` steps.

    The place in the block moves on by a stride that has no factor in common with `every`, so no
    period of the program's keeps up with it. When it has been everywhere it starts anew from a
    scrambled place, which no longer period can follow. Every rank gets the same answer.
    """
    return not step or step == _chosen_in(step // every, every)


def next_in_full(step: int, every: int) -> int:
    """The first after this one."""
    chosen = _chosen_in(step // every, every)
    return chosen if chosen > step else _chosen_in(step // every + 1, every)


def _chosen_in(block: int, every: int) -> int:
    cycle, turn = divmod(block, every)
    return block * every + (_first_place(cycle, every) + turn * _stride(every)) % every


def _first_place(cycle: int, every: int) -> int:
    """Step 1 comes first, so that even a short run has a whole step past the first."""
    return 1 + (cycle * cycle * _GOLDEN % 2**64 * every >> 64)


@functools.cache
def _stride(every: int) -> int:
    """Near the golden section, which spreads any few places evenly."""
    return next(
        n for n in itertools.count(round(every * _GOLDEN / 2**64)) if math.gcd(n, every) == 1
    )


class Rounds:
    """With several optimizers, as in a GAN, a step ends when the last of them has stepped."""

    def __init__(self) -> None:
        self._finished = 0
        self._last: Hashable = None
        self._first_round: set[Hashable] = set()
        self._this_round: dict[Hashable, None] = {}  # in order

    def count_after(self, optimizer: Hashable) -> float:
        """How many steps are finished, and a half more within a round.

        Rounded up, that says which step this is a part of. A step ends with the last such part,
        which is known only later: the first round can grow, and any can lack its last optimizer.
        """
        if optimizer in self._this_round:
            self._end_round(next(reversed(self._this_round)))
        if self._last in (None, optimizer):
            self._end_round(optimizer)
        elif self._finished == 1 and optimizer not in self._first_round:
            self._last = optimizer
        else:
            if len(self._this_round) < MOST_REMEMBERED:
                self._this_round[optimizer] = None
            return self._finished + 0.5
        if self._finished == 1 and len(self._first_round) < MOST_REMEMBERED:
            self._first_round.add(optimizer)
        return self._finished

    def repeat(self, times: int) -> None:
        """The optimizer that ended the last round has made so many more by itself."""
        self._finished += times

    def _end_round(self, last: Hashable) -> None:
        self._finished += 1
        self._last = last
        self._this_round.clear()


class Loops:
    """Which loop an optimizer's step is of: that of the optimizer, else that of its thread."""

    def __init__(self) -> None:
        self._count = 0
        self._of_optimizer: dict[Hashable, int] = {}
        self._of_thread: dict[int, int] = {}

    def of(self, thread: int, optimizer: Hashable) -> int:
        """They are numbered from 0 as they begin."""
        loop = self._of_optimizer.get(optimizer, self._of_thread.get(thread, self._count))
        self._count = max(self._count, loop + 1)
        for known in (self._of_optimizer, self._of_thread):
            if len(known) > MOST_REMEMBERED:
                known.clear()
        self._of_optimizer[optimizer] = self._of_thread[thread] = loop
        return loop


def leading_model(calls: Mapping[Model, int], busy_ns: Mapping[Model, int]) -> Model:
    """Whose calls are the steps, with no optimizer: the busiest that is called again and again."""
    least = min(2, max(calls.values()))
    return max((one for one in calls if calls[one] >= least), key=lambda one: busy_ns.get(one, 0))
