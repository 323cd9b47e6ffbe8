"""Which lines and functions took the time."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tapeline.analysis.scope import flop_rate, per_step
from tapeline.analysis.time.costs import Costs, Totals
from tapeline.analysis.time.totals import summed
from tapeline.errors import ArgumentError
from tapeline.model.glossary import Line, Place

_COMPREHENSION = re.compile(r"(\.<locals>)?\.<(genexpr|(list|set|dict)comp)>.*")


class FileLine(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class CodeTime:
    """For a function, `line` and `source` are those of its costliest line."""

    file: str
    line: int
    function: str
    source: str | None
    self_ns: int
    forward_ns: int | None
    backward_ns: int | None
    python_ns: int | None
    wait_ns: int | None
    compile_ns: int | None
    operators: int | None
    flops: int | None
    self_per_step_ns: int | None
    flops_per_s: float | None
    total_ns: int | None
    alloc_bytes: int | None
    device_ns: int | None
    device_forward_ns: int | None
    device_backward_ns: int | None
    device_total_ns: int | None
    device_per_step_ns: int | None
    package: str | None  # if it is not the user's


@dataclass(frozen=True)
class AnnotatedLine:
    file: str
    line: int
    source: str | None
    hits: int | None
    time_ns: int | None
    forward_ns: int | None
    backward_ns: int | None
    flops: int | None
    alloc_bytes: int | None
    device_ns: int | None


def source_line(sources: Mapping[str, str], file: str, line: int) -> str | None:
    lines = sources.get(file, "").split("\n", line)
    return lines[line - 1] if file in sources and 0 < line <= len(lines) else None


def enclosing(function: str) -> str:
    """A comprehension counts as part of the function that it is written in."""
    return _COMPREHENSION.sub("", function)


def _line_of(place: Place, library: bool) -> Line | None:
    """With `library`, costs go to the innermost line in any library, short of torch's own."""
    return place.library_line if library else place.line


def _passed(place: Place, library: bool) -> Iterable[Line]:
    return (line for line in place.through if library or line.is_own)


def time_by_line(costs: Costs, sources: Mapping[str, str], library: bool = False) -> list[CodeTime]:
    """What each line is charged with: its operators, their backward pass, its Python and its waits.

    Device time ranks first.
    """
    rows = _time_by(costs, sources, library, lambda line: (line.file, line.line))
    return [row for row in rows if row.self_ns or row.device_ns]


def time_by_function(
    costs: Costs, sources: Mapping[str, str], library: bool = False
) -> list[CodeTime]:
    """A function that only calls others is still worth its total."""
    return _time_by(costs, sources, library, lambda line: (line.file, enclosing(line.function)))


def _time_by(
    costs: Costs, sources: Mapping[str, str], library: bool, key_of: Callable[[Line], Hashable]
) -> list[CodeTime]:
    charged = summed(
        (line, totals)
        for place, totals in costs.by_place.items()
        if (line := _line_of(place, library))
    )
    own = summed((key_of(line), totals) for line, totals in charged.items())
    of_line = summed(((line.file, line.line), totals) for line, totals in charged.items())
    members: defaultdict[Hashable, set[Line]] = defaultdict(set)
    host_ns: Counter[Hashable] = Counter()  # with what it calls, as is the device's
    device_ns: Counter[Hashable] = Counter()
    for place, totals in costs.by_place.items():
        if not (ns := totals.host_ns) and not totals.device_ns:
            continue
        passed = {line: key_of(line) for line in _passed(place, library)}
        for line, key in passed.items():
            members[key].add(line)
        for key in set(passed.values()):
            host_ns[key] += ns
            device_ns[key] += totals.device_ns

    def heat(line: Line) -> tuple[int, int, int]:
        totals = of_line.get((line.file, line.line), Totals())
        return totals.device_ns, totals.host_ns, -line.line

    def each(amount: int) -> int | None:
        return per_step(amount or None, costs.divisor)

    found = []
    for key, lines in members.items():
        hottest, totals = max(lines, key=heat), own.get(key, Totals())
        found.append(
            CodeTime(
                hottest.file,
                hottest.line,
                min(enclosing(one.function) for one in lines),
                source_line(sources, hottest.file, hottest.line),
                self_ns=each(totals.host_ns) or 0,
                forward_ns=each(totals.forward_ns),
                backward_ns=each(totals.backward_ns),
                python_ns=each(totals.python_ns),
                wait_ns=each(totals.wait_ns),
                compile_ns=each(totals.compile_ns),
                operators=each(totals.operators),
                flops=each(totals.flops),
                self_per_step_ns=per_step(totals.steady_ns or None, costs.steady_steps),
                flops_per_s=flop_rate(totals.flops, totals.flop_ns),
                total_ns=each(host_ns[key]),
                alloc_bytes=totals.alloc_bytes or None,
                device_ns=each(totals.device_ns),
                device_forward_ns=each(totals.device_forward_ns),
                device_backward_ns=each(totals.device_backward_ns),
                device_total_ns=each(device_ns[key]),
                device_per_step_ns=per_step(totals.device_steady_ns or None, costs.steady_steps),
                package=hottest.package,
            )
        )
    return sorted(found, key=_order)


def _order(row: CodeTime) -> tuple[object, ...]:
    times = (-(ns or 0) for ns in (row.device_ns, row.self_ns, row.total_ns))
    return *times, row.file, row.line, row.function


class LineCost(NamedTuple):
    """Of one process."""

    function: str
    hits: int | None
    time_ns: int | None  # that the thread spent at this line or beneath it
    totals: Totals  # that is charged to it


def line_costs(costs: Costs, library: bool = False) -> dict[FileLine, LineCost]:
    functions: defaultdict[FileLine, set[str]] = defaultdict(set)

    def key_of(line: Line) -> FileLine:
        functions[key := FileLine(line.file, line.line)].add(line.function)
        return key

    charged = summed(
        (key_of(line), totals)
        for place, totals in costs.by_place.items()
        if (line := _line_of(place, library))
    )
    by_place: Counter[Place] = Counter()
    for row in costs.time:
        by_place[row.real_place] += row.ns
    time_ns: Counter[FileLine] = Counter()
    for place, ns in by_place.items():
        # A line has one total, even if a comprehension on it is a function of its own.
        time_ns.update(dict.fromkeys(map(key_of, _passed(place, library)), ns))
    hits: Counter[FileLine] = Counter()
    exact_ns: dict[FileLine, int] = {}
    for line, count, ns in _summed_hits(costs):
        hits[key := key_of(line)] += count
        exact_ns[key] = max(exact_ns.get(key, 0), ns)
    return {
        key: LineCost(
            min(names),
            hits.get(key),
            exact_ns.get(key, time_ns.get(key)),
            charged.get(key, Totals()),
        )
        for key, names in sorted(functions.items())
    }


def _summed_hits(costs: Costs) -> list[tuple[Line, int, int]]:
    """Each thread counts on its own."""
    totals = summed((row.line, (row.hits, row.time_ns)) for row in costs.hits)
    return [(line, hits, ns) for line, (hits, ns) in totals.items()]


def annotated_lines(
    processes: Sequence[Costs], sources: Mapping[str, str], file: str | None = None
) -> list[AnnotatedLine]:
    """The lines that have a cost, summed over processes: of all the user's files, or of one file.

    The costliest file comes first. A library's file can be asked for too.
    """
    found = [line_costs(costs) for costs in processes]
    if file is not None:
        in_libraries = [line_costs(costs, library=True) for costs in processes]
        own_files, files = map(_files_by_cost, (found, in_libraries))
        # The user's utils.py is meant, although each library has one too.
        is_own = bool(_matches(own_files, file))
        file = _find_file(own_files if is_own else list(dict.fromkeys(own_files + files)), file)
        found = found if file in own_files else in_libraries
    rows = [(key, row) for one in found for key, row in one.items() if file in (None, key.file)]
    totals = summed((key, row.totals) for key, row in rows)
    hits: Counter[FileLine] = Counter()
    time_ns: Counter[FileLine] = Counter()
    for key, row in rows:
        hits[key] += row.hits or 0
        time_ns[key] += row.time_ns or 0
    files_totals = summed((key.file, row.totals) for key, row in rows)

    def order(key: FileLine) -> tuple[object, ...]:
        return -files_totals[key.file].device_ns, -files_totals[key.file].host_ns, key

    return [
        AnnotatedLine(
            *key,
            source_line(sources, *key),
            hits=hits[key] or None,
            time_ns=time_ns[key] or None,
            forward_ns=totals[key].forward_ns or None,
            backward_ns=totals[key].backward_ns or None,
            flops=totals[key].flops or None,
            alloc_bytes=totals[key].alloc_bytes or None,
            device_ns=totals[key].device_ns or None,
        )
        for key in sorted(totals, key=order)
    ]


def _files_by_cost(processes: Sequence[Mapping[FileLine, LineCost]]) -> list[str]:
    totals = summed((key.file, row.totals) for one in processes for key, row in one.items())
    return sorted(totals, key=lambda file: (-totals[file].device_ns, -totals[file].host_ns, file))


def _matches(files: list[str], wanted: str) -> list[str]:
    tail = os.sep + os.path.normpath(wanted).lstrip(os.sep)
    return (
        [file for file in files if file in (wanted, os.path.abspath(wanted))]
        or [file for file in files if (os.sep + file).endswith(tail)]
        or [file for file in files if (os.sep + file).lower().endswith(tail.lower())]
    )


def _find_file(files: list[str], wanted: str) -> str:
    if len(matches := _matches(files, wanted)) == 1:
        return matches[0]
    if matches:
        listed = " or ".join(matches[:4]) + f", or {len(matches) - 4} more" * (len(matches) > 4)
        raise ArgumentError(f"{wanted} could be {listed}. Give more of the path.")
    names = list(dict.fromkeys(map(os.path.basename, files)))
    known = f"Choose from {', '.join(names[:12])}." if names else "It has no lines at all."
    known += " `tree` shows more, and torch's own files." * (len(names) > 12)
    raise ArgumentError(f"The trace has no cost in a file {wanted}. {known}")
