"""Stacks as a tree, in which what only passes a call on is folded away."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tapeline.analysis.time.lines import enclosing
from tapeline.events import Frame
from tapeline.model import packages
from tapeline.model.run import Run
from tapeline.model.sites import starts_process


class Name(NamedTuple):
    """What tells a node from its siblings."""

    kind: str
    name: str
    file: str | None = None
    line: int | None = None  # a library's function is one node, whichever line it is at
    package: str | None = None
    phase: str | None = None
    library: str | None = None


@dataclass(eq=False)
class Node:
    """Its times include its children's once `add_up` has run."""

    name: Name
    parent: "Node | None" = None
    children: dict[Name, "Node"] = field(default_factory=dict)
    ns: int = 0
    device_ns: int = 0
    steady_ns: int = 0
    lines: Counter[int] = field(default_factory=Counter)  # the time at each
    is_recursive: bool = False

    def child(self, name: Name) -> "Node":
        if name not in self.children:
            self.children[name] = Node(name, self)
        return self.children[name]

    def add_up(self) -> None:
        nodes = [self]
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            if node.parent:
                node.parent.ns += node.ns
                node.parent.device_ns += node.device_ns
                node.parent.steady_ns += node.steady_ns


class _Position(NamedTuple):
    node: Node
    line: int = 0
    outer: "_Position | None" = None


class CallTree:
    """The stacks of one thread, or of several that are alike."""

    def __init__(self, run: Run, root: Name, folds: bool) -> None:
        self.root = Node(root)
        self._place = run.glossary.place
        self._frames, self._sites, self._folds = run.events.frames, run.glossary.sites, folds
        self._modules, self._is_imported = run.events.modules, run.events.is_imported
        self._positions = {0: _Position(self.root)}
        self._weights: Counter[int] = Counter()

    def node_of(self, stack: int, weight: int) -> Node:
        """`weight` counts towards which line of each function is its costliest."""
        self._weights[stack] += weight
        new, outer = [], stack
        while outer not in self._positions:
            new.append(outer)
            outer = 0 if starts_process(self._frames[outer]) else self._frames[outer].caller
        position = self._positions[outer]
        for index in reversed(new):
            position = self._positions[index] = self._entered(position, index)
        return self._positions[stack].node

    def finish(self) -> None:
        for stack, weight in self._weights.items():
            for position in _outwards(self._positions[stack]):
                position.node.lines[position.line] += weight
        self.root.add_up()

    def _entered(self, outer: _Position, index: int) -> _Position:
        frame = self._frames[index]
        if not (name := self._name(frame, index, outer.node.name)):
            return outer
        if name.kind == "import" and _is_deep_import(outer):
            return outer
        # Imported names lack their class, and two lambdas or two cells have one name.
        is_vague = self._is_imported or name.name.endswith(">")
        if self._folds and (again := _earlier_call(outer, name, is_vague)):
            again.node.is_recursive |= again.node.name == name
            # The user's function has a node for each line, so this one is a sibling.
            outer = again.outer or outer
        return _Position(outer.node.child(name), frame.line, outer)

    def _name(self, frame: Frame, index: int, outer: Name) -> Name | None:
        """None for a frame that is folded into its caller."""
        site, package = self._sites[index], packages.package_of(frame)
        function = enclosing(frame.function) if self._folds else frame.function
        if function == "forward" and (layer := self._modules[frame.module].class_name):
            function = f"{layer}.forward"
        is_comprehension = not function.endswith(frame.function) and outer.name == function
        if site.own == index:
            return None if is_comprehension else Name("line", function, frame.file, frame.line)
        if not self._folds:
            return Name("function", function, frame.file, frame.line, package)
        if packages.is_plumbing(frame) or packages.is_wrapper(frame):
            return None
        if self._place(index).in_import and function == "<module>":
            is_new = package not in (outer.package, packages.STANDARD_LIBRARY)
            if is_new or outer.kind != "import":
                path = packages.home_of(frame.file, frame.origin).path
                module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                return Name("import", f"import {module}", package=package)
        if outer.kind == "import" or is_comprehension:
            return None
        line = frame.line if self._is_imported else None
        return Name("function", function, frame.file, line, package)


def _outwards(position: _Position | None) -> Iterator[_Position]:
    while position and position.outer:
        yield position
        position = position.outer


def _is_deep_import(outer: _Position) -> bool:
    """What an import costs is plain from the package, and from the packages that it imports."""
    return outer.node.name.kind == "import" == (outer.outer or outer).node.name.kind


def _earlier_call(outer: _Position, name: Name, is_vague: bool) -> _Position | None:
    """Of the same function. One that has gone through another package since is a dispatcher."""
    for position in _outwards(outer):
        earlier = position.node.name
        if earlier == name or (not is_vague and earlier._replace(line=name.line) == name):
            return position
        if earlier.package != name.package:
            break
    return None
