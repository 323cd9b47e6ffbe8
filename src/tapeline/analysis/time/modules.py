"""Which layers took the time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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


@dataclass
class _Totals:
    """Of one module and its children. The queries name their columns after these."""

    forward_ns: int = 0
    backward_ns: int = 0
    python_ns: int = 0
    steady_ns: int = 0
    flops: int = 0
    flop_ns: int = 0
    alloc_bytes: int = 0
    device_ns: int = 0
    device_backward_ns: int = 0
    device_steady_ns: int = 0

    @property
    def host_ns(self) -> tuple[int, int, int]:
        return self.forward_ns, self.backward_ns, self.python_ns

    def add(self, row: Mapping[str, int | None]) -> None:
        for name, value in row.items():
            vars(self)[name] += value or 0


def _queries(scope: Scope | None) -> Iterator[str]:
    yield f"""
        select model, module,
            sum(ns) filter (spent_on in ('forward', 'operators', 'running')) as forward_ns,
            sum(ns) filter (spent_on = 'backward') as backward_ns,
            sum(ns) filter (spent_on in ('python', 'waiting')) as python_ns,
            sum(ns) filter (steady) as steady_ns, sum(flops) as flops, sum(flop_ns) as flop_ns
        from _costs join _threads using (thread) join _sites using (site)
        where model is not null and spent_on not in ('compile', 'gc')
            and {within(scope)} group by all"""
    yield f"""
        select model, module, sum(ns) as device_ns,
            sum(ns) filter (phase = {Phase.BACKWARD:d}) as device_backward_ns,
            sum(ns) filter (steady) as device_steady_ns
        from _device_costs join _threads using (thread) join _sites using (site)
        where model is not null and {within(scope)} group by all"""
    if not scope:
        yield """
            select model, module, sum(bytes) as alloc_bytes
            from _allocated join _sites using (site) where model is not null group by all"""


def time_by_module(tables: Tables, scope: Scope | None = None) -> list[ModuleTime]:
    """Time in each module, children included, as a tree with the slowest branch first.

    Over the whole run, or for the average step of a scope.
    """
    totals: dict[_Key, _Totals] = defaultdict(_Totals)
    for query in _queries(scope):
        for row in tables.named_rows(query):
            model, path = row.pop("model"), row.pop("module")
            for above in paths_down_to(path):
                totals[model, above].add(row)

    def position(key: _Key) -> list[tuple[int, int, _Key]]:
        above = position((key[0], parent_path(key[1]))) if key[1] else []
        return [*above, (-totals[key].device_ns, -sum(totals[key].host_ns), key)]

    classes = {
        module[:2]: module.class_name for module in tables.events.modules if module.class_name
    }
    steps, divisor = (scope.count,) * 2 if scope else (steady_step_count(tables), 1)
    found = []
    for model, path in sorted(totals, key=position):
        total = totals[model, path]
        found.append(
            ModuleTime(
                model,
                path,
                classes.get((model, path)),
                depth=path.count(".") + bool(path),
                total_ns=sum(ns // divisor for ns in total.host_ns),
                forward_ns=total.forward_ns // divisor,
                backward_ns=total.backward_ns // divisor,
                python_ns=total.python_ns // divisor or None,
                total_per_step_ns=per_step(total.steady_ns, steps),
                flops=total.flops // divisor or None,
                flops_per_s=flop_rate(total.flops, total.flop_ns),
                alloc_bytes=total.alloc_bytes or None,
                device_ns=total.device_ns // divisor or None,
                device_forward_ns=(total.device_ns - total.device_backward_ns) // divisor or None,
                device_backward_ns=total.device_backward_ns // divisor or None,
                device_per_step_ns=per_step(total.device_steady_ns or None, steps),
            )
        )
    return found
