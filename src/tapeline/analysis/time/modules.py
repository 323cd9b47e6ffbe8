"""Which layers took the time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tapeline.analysis.scope import flop_rate, per_step
from tapeline.analysis.time.costs import Costs, Totals
from tapeline.analysis.time.made import Whence
from tapeline.analysis.time.totals import summed
from tapeline.events import Module

_Key = tuple[str, str]  # model, path
_DEEPEST = 64


@dataclass(frozen=True)
class ModuleTime:
    model: str
    module: str
    class_name: str | None
    depth: int
    total_ns: int
    forward_ns: int
    backward_ns: int
    python_ns: int | None  # between its operators, with waits and collections
    compile_ns: int | None
    total_per_step_ns: int | None
    flops: int | None
    flops_per_s: float | None
    alloc_bytes: int | None
    device_ns: int | None
    device_forward_ns: int | None
    device_backward_ns: int | None
    device_per_step_ns: int | None
    # For a model that shares its class with another.
    made_file: str | None
    made_line: int | None
    called_file: str | None
    called_line: int | None


def ranked_ns(rows: Sequence[ModuleTime]) -> Callable[[ModuleTime], int]:
    """The time by which these are compared: the device's, if any of them has some."""
    if any(row.device_ns for row in rows):
        return lambda row: row.device_ns or 0
    return lambda row: row.total_ns


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def paths_down_to(path: str) -> list[str]:
    """The model's own empty path first. What lies too deep counts as its ancestor."""
    parts = path.split(".")[:_DEEPEST] if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def display_name(model: str, path: str, with_model: bool = False) -> str:
    """A bare "0" names nothing."""
    return f"{model}.{path}" if path and (with_model or path[0].isdigit()) else path or model


def full_name(module: Module) -> str:
    return display_name(module.model, module.path, with_model=True)


def totals_of_layers(costs: Costs) -> tuple[dict[_Key, Totals], dict[_Key, Totals]]:
    """Each layer's own, and with its children."""
    own = summed(
        ((place.layer.model, paths_down_to(place.layer.path)[-1]), one)
        for place, one in costs.by_place.items()
        if place.layer
    )
    return own, summed(
        ((model, above), one) for (model, path), one in own.items() for above in paths_down_to(path)
    )


def classes_of(modules: Sequence[Module]) -> dict[_Key, str]:
    return {(one.model, one.path): one.class_name for one in modules if one.class_name}


def layer_figures(total: Totals, costs: Costs) -> dict[str, Any]:
    """The fields that a row for a layer and one for a class of layers both have."""
    steps, divisor = costs.steady_steps, costs.divisor
    forward_ns = (total.forward_ns + total.other_ns) // divisor
    backward_ns, compile_ns = total.backward_ns // divisor, total.compile_ns // divisor
    python_ns = (total.python_ns + total.wait_ns + total.collection_ns) // divisor
    return {
        "total_ns": forward_ns + backward_ns + python_ns + compile_ns,
        "forward_ns": forward_ns,
        "backward_ns": backward_ns,
        "python_ns": python_ns or None,
        "compile_ns": compile_ns or None,
        "total_per_step_ns": per_step(total.steady_ns or None, steps),
        "flops": total.flops // divisor or None,
        "flops_per_s": flop_rate(total.flops, total.flop_ns),
        "alloc_bytes": total.alloc_bytes or None,
        "device_ns": total.device_ns // divisor or None,
        "device_forward_ns": (total.device_ns - total.device_backward_ns) // divisor or None,
        "device_backward_ns": total.device_backward_ns // divisor or None,
        "device_per_step_ns": per_step(total.device_steady_ns or None, steps),
    }


def time_by_module(
    costs: Costs, modules: Sequence[Module], whence: Mapping[str, Whence] | None = None
) -> list[ModuleTime]:
    """Time in each module, children included, as a tree with the slowest branch first.

    `whence` is what `where_made` gives.
    """
    _, totals = totals_of_layers(costs)

    def position(key: _Key) -> list[tuple[int, int, _Key]]:
        above = position((key[0], parent_path(key[1]))) if key[1] else []
        return [*above, (-totals[key].device_ns, -totals[key].host_ns, key)]

    classes, found = classes_of(modules), []
    for model, path in sorted(totals, key=position):
        made, called = whence.get(model, Whence()) if whence and not path else Whence()
        total = totals[model, path]
        total = total._replace(steady_ns=total.own_series_ns or total.steady_ns)
        found.append(
            ModuleTime(
                model,
                path,
                classes.get((model, path)),
                depth=path.count(".") + bool(path),
                **layer_figures(total, costs),
                made_file=made.file if made else None,
                made_line=made.line if made else None,
                called_file=called.file if called else None,
                called_line=called.line if called else None,
            )
        )
    return found
