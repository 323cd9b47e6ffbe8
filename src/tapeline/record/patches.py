"""Wraps the few functions of torch that report nothing by themselves, and unwraps them again."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapeline.record import imports

_INHERITED = object()


class Patches:
    """Wrappers that are all taken off together."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def wrap(self, owner: object, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original))
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), wrapper))
        setattr(owner, name, wrapper)

    def undo(self) -> None:
        while self._made:
            owner, name, original, wrapper = self._made.pop()
            # If someone has wrapped ours in turn, it stays. It does nothing while off.
            if vars(owner).get(name) is not wrapper:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class ModulePatches:
    """A hook that patches one module, whenever the program imports it."""

    def __init__(self, module: str, patch: Callable[[Patches, ModuleType], None]) -> None:
        self._module, self._patches = module, Patches()
        self._patch = functools.partial(patch, self._patches)

    def install(self) -> None:
        imports.when_imported(self._module, self._patch)

    def remove(self) -> None:
        imports.cancel(self._module, self._patch)
        self._patches.undo()
