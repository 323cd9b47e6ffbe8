"""Which classes of layer took the time: all attention against all MLP."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tapeline.analysis.time.costs import Costs, Totals
from tapeline.analysis.time.modules import (
    classes_of,
    display_name,
    layer_figures,
    parent_path,
    paths_down_to,
    totals_of_layers,
)
from tapeline.analysis.time.totals import summed
from tapeline.events import Module

_Key = tuple[str, str]  # model, path
_LISTS = ("ModuleList", "ModuleDict")  # which are never called
_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")
_FEWEST_BLOCKS = 4
_FEWEST_PLAIN_LAYERS = 8  # side by side; fewer can be listed one by one
_SLOWEST_BLOCK = 2  # times the median


@dataclass(frozen=True)
class ClassTime:
    name: str
    count: int  # of its layers that ran
    modules: list[str]  # their paths, with * for an index; the slowest first
    self_ns: int  # in no layer inside them
    total_ns: int
    forward_ns: int
    backward_ns: int
    python_ns: int | None
    compile_ns: int | None
    total_per_step_ns: int | None
    flops: int | None
    flops_per_s: float | None
    alloc_bytes: int | None
    device_ns: int | None
    device_forward_ns: int | None
    device_backward_ns: int | None
    device_per_step_ns: int | None
    device_self_ns: int | None


class _Layers:
    """Those that ran, and whose class is known."""

    def __init__(self, costs: Costs, modules: Sequence[Module]) -> None:
        self._costs, (self.own, totals) = costs, totals_of_layers(costs)
        every = classes_of(modules)
        self.totals = {key: one for key, one in totals.items() if one.host_ns or one.device_ns}
        self.classes = {
            key: every[key] for key in sorted(self.totals) if every.get(key) not in (None, *_LISTS)
        }
        self._on_device = any(one.device_ns for one in totals.values())
        self._has_models = len({model for model, _ in self.totals}) > 1

    def ns(self, totals: Totals) -> int:
        return totals.device_ns if self._on_device else totals.host_ns

    def total_ns(self, keys: Iterable[_Key]) -> int:
        return sum(self.ns(self.totals[key]) for key in keys)

    def around(self, key: _Key) -> list[_Key]:
        """Outermost first."""
        above = ((key[0], path) for path in paths_down_to(key[1])[:-1])
        return [one for one in above if one in self.classes]

    def outermost(self, keys: list[_Key]) -> list[_Key]:
        among = set(keys)
        return [key for key in keys if among.isdisjoint(self.around(key))]

    def by_class(self, keys: Iterable[_Key]) -> list[list[_Key]]:
        found = defaultdict(list)
        for key in keys:
            found[self.classes[key]].append(key)
        return list(found.values())

    def rows(self, groups: Iterable[list[_Key]]) -> list[ClassTime]:
        return sorted(
            map(self._row, groups), key=lambda row: (-(row.device_ns or 0), -row.total_ns, row.name)
        )

    def _row(self, keys: list[_Key]) -> ClassTime:
        (total,) = summed((0, self.totals[key]) for key in self.outermost(keys)).values()
        (own,) = summed((0, self.own.get(key, Totals())) for key in keys).values()
        alike = defaultdict(list)
        for key in keys:
            alike[_INDEX.sub("*", display_name(*key, self._has_models))].append(key)
        paths = {
            pattern if len(same) > 1 else display_name(*same[0], self._has_models): same
            for pattern, same in alike.items()
        }
        own_figures = layer_figures(own, self._costs)
        return ClassTime(
            self.classes[keys[0]],
            len(keys),
            sorted(paths, key=lambda path: (-self.total_ns(paths[path]), path)),
            self_ns=own_figures["total_ns"],
            **layer_figures(total, self._costs),
            device_self_ns=own_figures["device_ns"],
        )


def time_by_class(costs: Costs, modules: Sequence[Module]) -> list[ClassTime]:
    """With children. A layer inside another of its class adds nothing to the total."""
    layers = _Layers(costs, modules)
    return layers.rows(layers.by_class(layers.classes))


def telling_classes(costs: Costs, modules: Sequence[Module]) -> list[ClassTime]:
    """Where most of the time is in many like blocks, rows that say more than those; else none.

    They are the parts of the blocks, and what lies beside the blocks. None is inside another.
    """
    layers = _Layers(costs, modules)
    if not (blocks := _like_blocks(layers)):
        return []
    among = set(blocks)
    holders = among.union(*map(layers.around, blocks))
    parts, beside = list[_Key](), list[_Key]()
    for key in layers.classes:
        if key not in holders and holders.issuperset(around := layers.around(key)):
            (beside if among.isdisjoint(around) else parts).append(key)
    # A block that does much of the work in its own forward method cannot be taken apart.
    is_divided = 3 * layers.total_ns(parts) > 2 * layers.total_ns(blocks)
    inside = layers.by_class(parts) if is_divided else [blocks]
    return layers.rows([*inside, *layers.by_class(beside)])


def _like_blocks(layers: _Layers) -> list[_Key]:
    """Of the classes that have many layers and most of the time, those of the outermost."""
    whole_ns = layers.total_ns(key for key in layers.totals if not key[1])
    parents = {above for key in layers.classes for above in layers.around(key)}
    found = []
    for every in layers.by_class(key for key in layers.classes if key[1]):
        keys = layers.outermost(every)
        is_many = len(keys) >= _FEWEST_BLOCKS
        if parents.isdisjoint(keys):
            siblings = Counter((model, parent_path(path)) for model, path in keys)
            is_many = max(siblings.values()) >= _FEWEST_PLAIN_LAYERS
        if is_many and 2 * layers.total_ns(keys) > whole_ns:
            found.append(keys)
    # A Sequential may be a stage that holds the blocks.
    found = [keys for keys in found if layers.classes[keys[0]] != "Sequential"] or found
    blocks = max(found, key=lambda keys: (keys[0] in parents, layers.total_ns(keys)), default=[])
    # One that stands out is worth its own row. Models are judged apart: one may be frozen.
    times = defaultdict(list)
    for key in blocks:
        times[key[0]].append(layers.total_ns([key]))
    is_even = all(max(ns) <= _SLOWEST_BLOCK * statistics.median(ns) for ns in times.values())
    return blocks if is_even else []
