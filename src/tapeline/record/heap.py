"""Finds the program's objects of some classes, such as the tensors from before a recording."""

import gc
from collections.abc import Iterable
from typing import Any

from tapeline import _native


def with_subclasses(base: type) -> set[type]:
    children: list[type] = type.__subclasses__(base)
    return {base}.union(*map(with_subclasses, children))


def objects_of(kinds: Iterable[type]) -> list[Any]:
    """By exact type: isinstance() would wake every lazy proxy on the heap."""
    wanted = tuple(kinds)
    if (found := _native.objects_of_types(wanted, gc.get_threshold()[0])) is not None:
        return found
    addresses = set(map(id, wanted))
    return [item for item in gc.get_objects() if id(type(item)) in addresses]
