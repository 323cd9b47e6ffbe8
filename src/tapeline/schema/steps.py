"""How a program's steps are numbered and named, for the recorder and the reader alike.

The recorder applies these rules as the program runs, and the reader to what was recorded. So a
step has one number, whether or not the steps before it were recorded.
"""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from tapeline.errors import ArgumentError

MOST_REMEMBERED = 1000  # a program can make a new loss module or optimizer for each step

Model = TypeVar("Model", bound=Hashable)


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


class Rounds:
    """With several optimizers, as in a GAN, a step ends when the last of them has stepped."""

    def __init__(self, last: Hashable = None) -> None:
        """`last` is the optimizer that ends steps, for a count that starts in the middle."""
        self.finished = 0 if last is None else 2
        self._last = last
        self._first_round: set[Hashable] = set()
        self._this_round: set[Hashable] = set()

    def ends(self, optimizer: Hashable) -> bool:
        """Whether a step ends here. `finished` rises by 1; by 0 if the first step has only grown
        longer; and by 2 if this optimizer's last step turns out to have ended one too.
        """
        if self._last in (None, optimizer):
            self.finished += 1
        elif optimizer in self._this_round:
            self.finished += 2  # it has taken over from the last
        elif self.finished > 1 or optimizer in self._first_round:
            if len(self._this_round) < MOST_REMEMBERED:
                self._this_round.add(optimizer)
            return False
        if self.finished == 1 and len(self._first_round) < MOST_REMEMBERED:
            self._first_round.add(optimizer)
        self._last = optimizer
        self._this_round.clear()
        return True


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
