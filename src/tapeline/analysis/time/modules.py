"""Which layers took the time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tapeline.analysis.scope import Scope, flop_rate, per_step, steady_step_count, within
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables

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
    python_ns: int | None  # between its operators, waits included
    total_per_step_ns: int | None
    flops: int | None
    flops_per_s: float | None
    alloc_bytes: int | None
    device_ns: int | None
    device_forward_ns: int | None
    device_backward_ns: int | None
    device_per_step_ns: int | None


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


def time_by_module(tables: Tables, scope: Scope | None = None) -> list[ModuleTime]:
    """Time in each module, children included, as a tree with the slowest branch first.

    Over the whole run, or for the average step of a scope.
    """
    rows = tables.rows(f"""
        select model, module, sum(ns) filter (spent_on in ('forward', 'operators', 'running')),
            sum(ns) filter (spent_on = 'backward'),
            sum(ns) filter (spent_on in ('python', 'waiting')), sum(ns) filter (steady),
            sum(flops), sum(flop_ns), 0, 0, 0, 0
        from _costs join _threads using (thread) join _sites using (site)
        where model is not null and spent_on not in ('compile', 'gc')
            and {within(scope)} group by all""")
    rows += tables.rows(f"""
        select model, module, 0, 0, 0, 0, 0, 0, 0, sum(ns),
            sum(ns) filter (phase = {Phase.BACKWARD:d}), sum(ns) filter (steady)
        from _device_costs join _threads using (thread) join _sites using (site)
        where model is not null and {within(scope)} group by all""")
    if not scope:
        rows += tables.rows("""
            select model, module, 0, 0, 0, 0, 0, 0, sum(bytes), 0, 0, 0
            from _allocated join _sites using (site) where model is not null group by all""")
    totals: dict[_Key, list[int]] = defaultdict(lambda: [0] * 10)
    for model, path, *values in rows:
        for above in paths_down_to(path):
            key = (model, above)
            totals[key] = [
                total + (value or 0) for total, value in zip(totals[key], values, strict=True)
            ]

    def position(key: _Key) -> list[tuple[int, int, _Key]]:
        above = position((key[0], parent_path(key[1]))) if key[1] else []
        return [*above, (-totals[key][7], -sum(totals[key][:3]), key)]

    classes = {
        module[:2]: module.class_name for module in tables.events.modules if module.class_name
    }
    steps, divisor = (scope.count,) * 2 if scope else (steady_step_count(tables), 1)
    found = []
    for model, path in sorted(totals, key=position):
        forward, backward, python, steady, flops, flop_ns, size = totals[model, path][:7]
        device, device_backward, device_steady = totals[model, path][7:]
        found.append(
            ModuleTime(
                model,
                path,
                classes.get((model, path)),
                depth=path.count(".") + bool(path),
                total_ns=sum(ns // divisor for ns in (forward, backward, python)),
                forward_ns=forward // divisor,
                backward_ns=backward // divisor,
                python_ns=python // divisor or None,
                total_per_step_ns=per_step(steady, steps),
                flops=flops // divisor or None,
                flops_per_s=flop_rate(flops, flop_ns),
                alloc_bytes=size or None,
                device_ns=device // divisor or None,
                device_forward_ns=(device - device_backward) // divisor or None,
                device_backward_ns=device_backward // divisor or None,
                device_per_step_ns=per_step(device_steady or None, steps),
            )
        )
    return found
