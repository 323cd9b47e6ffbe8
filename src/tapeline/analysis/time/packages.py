"""Whose code took the time: the user's, each package's, torch's operators, native libraries."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tapeline.analysis.scope import per_step, steady_step_count
from tapeline.analysis.time.paths import CostsByPath, PathCost, with_traced_waits
from tapeline.analysis.time.totals import summed
from tapeline.events.kinds import HOST_WORK, Kind
from tapeline.model.account.entries import Reason
from tapeline.model.packages import STANDARD_LIBRARY, is_plumbing, package_of
from tapeline.model.run import Run
from tapeline.model.sites import starts_process
from tapeline.model.units import MAIN_LOOP

OWN, OPERATORS = "your code", "torch operators"
_OF_WORK: dict[str, str] = {
    Kind.OPERATOR: OPERATORS,
    Kind.COMPILE: "torch.compile",
    Kind.GARBAGE_COLLECTION: "garbage collection",
}
_KINDS = {
    OWN: "own",
    STANDARD_LIBRARY: "standard",
    **{name: str(kind) for kind, name in _OF_WORK.items()},
}
# Python's own ways to the kernel and to files, which nobody knows by these names.
_BUILT_IN = ("posix", "io", "builtins")


@dataclass(frozen=True)
class PackageTime:
    """Each moment is in the total of one row."""

    name: str
    kind: str  # own, package, standard, native, op, compile or gc
    total_ns: int
    python_ns: int | None
    native_ns: int | None
    wait_ns: int | None
    import_ns: int | None  # as much of the total as was spent importing
    total_per_step_ns: int | None
    with_calls_ns: int | None  # while any of its frames was on the stack
    device_ns: int | None  # of the work that was launched meanwhile


class _Totals(NamedTuple):
    ns: int = 0
    python_ns: int = 0
    native_ns: int = 0
    wait_ns: int = 0
    import_ns: int = 0
    steady_ns: int = 0


class _Stack(NamedTuple):
    innermost: str | None = None
    every: frozenset[str] = frozenset()


def time_by_package(run: Run) -> list[PackageTime]:
    """Of all threads and processes over the whole run, the longest first."""
    stacks, results = _stacks(run), run.results(CostsByPath.of(run))
    parts: list[tuple[str, _Totals]] = []
    with_calls: Counter[str] = Counter()
    device: Counter[str] = Counter()
    for cost in with_traced_waits(run, (cost for one in results for cost in one.host)):
        stack = stacks[cost.site]
        if cost.state == Reason.IDLE or not (name := _payer(cost, stack)):
            continue
        is_native = cost.reason in ("library", "autograd") and not cost.waits
        is_python = cost.state in (Reason.PYTHON, Reason.TRACED) and not (is_native or cost.waits)
        totals = _Totals(
            cost.ns,
            python_ns=cost.ns * is_python,
            native_ns=cost.ns * is_native,
            wait_ns=cost.ns * cost.waits,
            import_ns=cost.ns * run.glossary.place(cost.site).in_import,
            steady_ns=cost.elapsed_ns * (cost.loop == MAIN_LOOP),
        )
        parts.append((name, totals))
        for one in stack.every | {name}:
            with_calls[one] += cost.ns
    for cost in (cost for one in results for cost in one.device):
        launcher = _payer(cost, _Stack())
        for one in stacks[cost.site].every.union([launcher] if launcher else []):
            device[one] += cost.ns
    sums, has_frames = summed(parts), frozenset().union(*{stack.every for stack in stacks})
    steps = sum(map(steady_step_count, run.skeletons))
    found = []
    for name in with_calls + device:
        totals = sums.get(name, _Totals())
        found.append(
            PackageTime(
                name,
                _KINDS.get(name, "package" if name in has_frames else "native"),
                totals.ns,
                python_ns=totals.python_ns or None,
                native_ns=totals.native_ns or None,
                wait_ns=totals.wait_ns or None,
                import_ns=totals.import_ns or None,
                total_per_step_ns=per_step(totals.steady_ns or None, steps),
                with_calls_ns=with_calls[name] if name in has_frames else None,
                device_ns=device[name] or None,
            )
        )
    return sorted(found, key=lambda row: (-row.total_ns, -(row.with_calls_ns or 0), row.name))


def _payer(cost: PathCost, stack: _Stack) -> str | None:
    if not cost.state:
        return next((_OF_WORK[kind] for kind, _ in cost.path if kind in HOST_WORK), None)
    return cost.library if cost.library and cost.library not in _BUILT_IN else stack.innermost


def _stacks(run: Run) -> list[_Stack]:
    """One for each frame. Generated code, and Python's plumbing, work for their caller."""
    found = [_Stack()]
    for index, frame in enumerate(run.events.frames[1:], 1):
        outer = _Stack() if starts_process(frame) else found[frame.caller]
        package = OWN if run.glossary.sites[index].own == index else package_of(frame)
        if package == STANDARD_LIBRARY and is_plumbing(frame):
            found.append(outer if outer.innermost else _Stack(package))
        elif package and package != outer.innermost:
            found.append(_Stack(package, outer.every | {package}))
        else:
            found.append(outer)
    return found
