"""Adding up named tuples of numbers."""

import operator
from collections.abc import Hashable, Iterable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Numbers = TypeVar("Numbers", bound=tuple[int, ...])


def summed(pairs: Iterable[tuple[Key, Numbers]]) -> dict[Key, Numbers]:
    """Field by field, for each key."""
    found: dict[Key, Numbers] = {}
    for key, numbers in pairs:
        if (earlier := found.get(key)) is not None:
            numbers = tuple.__new__(type(numbers), map(operator.add, earlier, numbers))
        found[key] = numbers
    return found
