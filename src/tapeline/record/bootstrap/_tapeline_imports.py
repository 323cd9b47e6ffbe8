"""Keeps tapeline's imports and the program's apart, where both use a name such as `types`.

What tapeline loads at start-up is taken out of `sys.modules` again, so the program's imports search
its own path. If that leads to the same file, the program gets the module that is loaded already:
`threading` must not exist twice. tapeline's later imports pass the program's modules by.

This runs before anything else, and so imports only what the interpreter has loaded.
"""

import builtins
import os
import sys
from _frozen_importlib_external import PathFinder
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

_STANDARD_PATH = [
    entry
    for entry in sys.path
    if entry == os.path.dirname(os.__file__)
    or os.path.basename(entry) in ("lib-dynload", "DLLs")
    or os.path.basename(entry) == f"python{sys.version_info[0]}{sys.version_info[1]}.zip"
]

# By top-level name: a standard module with its submodules, as `sys.modules` had them.
_withheld: "dict[str, dict[str, Any]]" = {}
# For each thread that is importing for tapeline: the top-level names that it has loaded.
_loaded_by: dict[int, list[str]] = {}


def start(load: "Callable[[], object]") -> None:
    """Call `load`, and leave no sign of the standard modules that it imports."""
    sys.meta_path.insert(0, _Finder)
    _with_standard_library(load, withhold=lambda name: True)


def _with_standard_library(load: "Callable[[], Any]", withhold: "Callable[[str], bool]") -> "Any":
    programs = _take_out([name for name in sys.stdlib_module_names if _is_programs(name)])
    loaded = _loaded_by[get_ident()] = []
    try:
        return load()
    finally:
        del _loaded_by[get_ident()]
        _withheld.update(_take_out(name for name in loaded if name in programs or withhold(name)))
        for family in programs.values():
            sys.modules.update(family)


def _take_out(names: "Iterable[str]") -> "dict[str, dict[str, Any]]":
    families: dict[str, dict[str, Any]] = {name: {} for name in names if name in sys.modules}
    for name in list(sys.modules) if families else ():
        if (top := name.partition(".")[0]) in families:
            families[top][name] = sys.modules.pop(name)
    return families


def _is_programs(name: str) -> bool:
    try:
        # Asking a lazy module in the ordinary way would load it.
        return _is_elsewhere(object.__getattribute__(sys.modules[name], "__spec__"))
    except (KeyError, AttributeError):
        return False


def _is_elsewhere(spec: "ModuleSpec | None") -> bool:
    if not spec or not spec.has_location or not spec.origin:
        return False
    folder = os.path.dirname(spec.origin)
    is_package = spec.submodule_search_locations is not None
    return (os.path.dirname(folder) if is_package else folder) not in _STANDARD_PATH


def _import_for_tapeline(name: str, *rest: "Any", **named: "Any") -> "Any":
    def load() -> "Any":
        return builtins.__import__(name, *rest, **named)

    top = name.partition(".")[0]
    is_ready = name in sys.modules and not _is_programs(top)
    if is_ready or top not in sys.stdlib_module_names or get_ident() in _loaded_by:
        return load()
    return _with_standard_library(load, lambda name: _is_elsewhere(PathFinder.find_spec(name)))


_TAPELINES_BUILTINS = {**vars(builtins), "__import__": _import_for_tapeline}


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None", target: "Any" = None
    ) -> "ModuleSpec | None":
        if name.partition(".")[0] == "tapeline":
            # Those before this one have had their turn, and may be asking in theirs.
            later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
            specs = (
                one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec")
            )
            spec = next(filter(None, specs), None)
            return spec and _TapelineLoader.of(spec)
        loaded = _loaded_by.get(get_ident())
        if loaded is not None and name in sys.stdlib_module_names and not _is_built_in(name):
            loaded.append(name)
            spec = PathFinder.find_spec(name, _STANDARD_PATH)
        elif name in _withheld:
            spec = PathFinder.find_spec(name)
        else:
            return None
        if spec and name in _withheld and spec.origin == _withheld[name][name].__spec__.origin:
            return _ReturningLoader.of(spec)
        return spec


def _is_built_in(name: str) -> bool:
    """No file can take the place of these."""
    return name in sys.builtin_module_names or sys.modules["_imp"].is_frozen(name)


class _Loader:
    """Stands in for a spec's loader until the module is loaded."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._real: Any = spec.loader

    @classmethod
    def of(cls, spec: "ModuleSpec") -> "ModuleSpec":
        if spec.loader:
            spec.loader = cls(spec)  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._real, name)


class _TapelineLoader(_Loader):
    def exec_module(self, module: "Any") -> None:
        module.__loader__ = self._spec.loader = self._real
        module.__builtins__ = _TAPELINES_BUILTINS
        self._real.exec_module(module)


class _ReturningLoader(_Loader):
    def create_module(self, spec: "ModuleSpec") -> "Any":
        if spec.name not in _withheld:
            return self._real.create_module(spec)
        return _withheld[spec.name][spec.name]

    def exec_module(self, module: "Any") -> None:
        self._spec.loader, name = self._real, self._spec.name
        if module is not _withheld.get(name, {}).get(name):
            return self._real.exec_module(module)
        family = _withheld.pop(name)
        sys.modules.update(family)
        # Loading it would have imported these, and some look for themselves in `sys.modules`.
        used = {id(value) for member in family.values() for value in list(vars(member).values())}
        for other, members in list(_withheld.items()):
            if id(members[other]) in used:
                builtins.__import__(other)
