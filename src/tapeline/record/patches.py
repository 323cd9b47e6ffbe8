"""Wraps the few functions of torch that report nothing by themselves, and unwraps them again."""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from tapeline.record import imports
from tapeline.record.heap import with_subclasses

Wrap = Callable[[Any], Callable[..., Any]]

_INHERITED = object()


class Patches:
    """Wrappers that are all taken off together."""

    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []
        self._era = 0

    def wrap(self, owner: object, name: str, wrap: Wrap) -> None:
        original = getattr(owner, name)
        self.put(owner, name, functools.wraps(original)(wrap(original)))

    def wrap_in_subclasses(self, base: type, wraps: Mapping[str, Wrap]) -> None:
        """In each subclass that defines one of these methods, also one that is made later."""
        era, earlier = self._era, vars(base).get("__init_subclass__")

        def wrap_own(kind: type) -> None:
            for name, wrap in wraps.items():
                if isinstance(vars(kind).get(name), FunctionType):
                    self.wrap(kind, name, wrap)

        def on_subclass(kind: type, /, **keywords: Any) -> None:
            inherited = earlier.__get__(None, kind) if earlier else _after(base, kind)
            inherited(**keywords)
            if self._era == era:
                wrap_own(kind)

        for kind in with_subclasses(base) - {base}:
            wrap_own(kind)
        self.put(base, "__init_subclass__", classmethod(on_subclass))

    def put(self, owner: object, name: str, wrapper: object) -> None:
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), wrapper))
        setattr(owner, name, wrapper)

    @property
    def are_outermost(self) -> bool:
        return all(vars(owner).get(name) is wrapper for owner, name, _, wrapper in self._made)

    def undo(self) -> None:
        self._era += 1
        while self._made:
            owner, name, original, wrapper = self._made.pop()
            # If someone has wrapped ours in turn, it stays. It does nothing while off.
            if vars(owner).get(name) is not wrapper:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _after(base: Any, kind: Any) -> Any:
    return super(base, kind).__init_subclass__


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
