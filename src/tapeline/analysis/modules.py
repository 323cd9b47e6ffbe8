"""Which layers took the time."""

from collections import defaultdict
from dataclasses import dataclass

from tapeline.analysis.scope import Scope, flop_rate, per_step, steady_step_count, within
from tapeline.trace.tables import Tables

_Key = tuple[str, str]  # model, path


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


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def display_name(model: str, path: str, with_model: bool = False) -> str:
    """A bare "0" names nothing."""
    return f"{model}.{path}" if path and (with_model or path[0].isdigit()) else path or model


def time_by_module(tables: Tables, scope: Scope | None = None) -> list[ModuleTime]:
    """Time in each module, children included, as a tree with the slowest branch first.

    Over the whole run, or for the average step of a scope.
    """
    rows = tables.rows(f"""
        select model, module, sum(ns) filter (spent_on in ('forward', 'operators')),
            sum(ns) filter (spent_on = 'backward'),
            sum(ns) filter (spent_on in ('python', 'waiting')), sum(ns) filter (steady),
            sum(flops), sum(flop_ns), 0
        from _costs join _threads using (thread) join _sites using (site)
        where model is not null and spent_on not in ('compile', 'gc')
            and {within(scope)} group by all""")
    if not scope:
        rows += tables.rows("""
            select model, module, 0, 0, 0, 0, 0, 0, sum(bytes)
            from _allocated join _sites using (site) where model is not null group by all""")
    totals: dict[_Key, list[int]] = defaultdict(lambda: [0] * 7)
    for model, path, *values in rows:
        parts = path.split(".") if path else []
        for depth in range(len(parts) + 1):
            key = (model, ".".join(parts[:depth]))
            totals[key] = [
                total + (value or 0) for total, value in zip(totals[key], values, strict=True)
            ]

    def position(key: _Key) -> list[tuple[int, _Key]]:
        above = position((key[0], parent_path(key[1]))) if key[1] else []
        return [*above, (-sum(totals[key][:3]), key)]

    classes = {
        module[:2]: module.class_name for module in tables.events.modules if module.class_name
    }
    steps, divisor = (scope.count,) * 2 if scope else (steady_step_count(tables), 1)
    found = []
    for model, path in sorted(totals, key=position):
        forward, backward, python, steady, flops, flop_ns, size = totals[model, path]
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
            )
        )
    return found
