"""Which lines and functions took the time."""

import os
from dataclasses import dataclass
from typing import Any

from tapeline.analysis.scope import Scope, flop_rate, per_step, steady_step_count, within
from tapeline.errors import ArgumentError
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables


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


def source_line(tables: Tables, file: str, line: int) -> str | None:
    lines = tables.events.sources.get(file, "").split("\n", line)
    return lines[line - 1] if file in tables.events.sources and 0 < line <= len(lines) else None


def time_by_line(
    tables: Tables, scope: Scope | None = None, library: bool = False
) -> list[CodeTime]:
    """What each line is charged with: its operators, their backward pass, its Python and its waits.

    Over the whole run, or for the average step of a scope. Device time ranks first.
    """
    return _time_by(tables, "line", scope, library)


def time_by_function(tables: Tables, library: bool = False) -> list[CodeTime]:
    return _time_by(tables, "function", None, library)


def _time_by(tables: Tables, key: str, scope: Scope | None, library: bool) -> list[CodeTime]:
    prefix = "library_" * library
    places = f"""(
        select site, {prefix}file as file, {prefix}line as line,
            {_enclosing(f"{prefix}function")} as function
        from _sites where {prefix}file is not null)"""
    spent = ", ".join(
        f"sum(ns) filter (spent_on = '{what}')"
        for what in ("forward", "backward", "python", "waiting", "compile")
    )
    # Per-step figures have no use for allocations, which would have to be read for them.
    allocated = "(select 0 as site, null::bigint as bytes)" if scope else "_allocated"
    rows = tables.rows(f"""
        with costs as (
            select * from (
                select * from _costs
                union all by name
                select thread, site, steady, phase, ns as device_ns from _device_costs
            ) join (select thread, process from _threads) using (thread) where {within(scope)}
        ),
        own as (
            select file, {key} as place, arg_max(line, (line_device_ns, line_ns, -line)) as hottest,
                sum(ns) as self_ns, [{spent}, sum(operators), sum(flops)] as details,
                sum(ns) filter (steady) as steady_ns, sum(flop_ns) as flop_ns,
                sum(device_ns) as device_time, sum(device_ns) filter (steady) as device_steady_ns,
                sum(device_ns) filter (phase = {Phase.FORWARD:d}) as device_forward_ns,
                sum(device_ns) filter (phase = {Phase.BACKWARD:d}) as device_backward_ns
            from (
                select *, coalesce(sum(ns) over (partition by file, line), 0) as line_ns,
                    coalesce(sum(device_ns) over (partition by file, line), 0) as line_device_ns
                from costs join {places} using (site)
            ) group by file, {key}
        ), with_callees as (
            select file, place, min(first_line) as first_line, min(name) as name,
                sum(ns) as total_ns, sum(device_ns) as device_total_ns
            from costs join (
                select site, file, {key} as place, min(line) as first_line, min(function) as name
                from (
                    select stack as site, file, line, {_enclosing("function")} as function
                    from _stack_lines where is_own or {library}
                ) group by all
            ) using (site) group by all
        ), allocated as (
            select file, {key} as place, sum(bytes) as bytes
            from {allocated} join {places} using (site) group by all
        )
        select file, coalesce(hottest, first_line) as line, name, coalesce(self_ns, 0) as self_time,
            details, steady_ns, flop_ns, total_ns, bytes, device_steady_ns,
            device_time, device_forward_ns, device_backward_ns, device_total_ns
        from with_callees left join own using (file, place) left join allocated using (file, place)
        -- A function that only calls others is still worth its total.
        where coalesce(self_ns, device_time) is not null or {key == "function"}
        order by device_time desc nulls last, self_time desc, total_ns desc, file, line""")

    steps, divisor = (scope.count,) * 2 if scope else (steady_step_count(tables), 1)
    found = []
    for file, line, function, self_ns, details, steady_ns, flop_ns, total_ns, *rest in rows:
        size, device_steady_ns, *device = rest
        sums = [self_ns, *(details or [None] * 7)]
        values: list[Any] = [per_step(value, divisor) for value in sums]
        values += [per_step(steady_ns, steps), flop_rate(sums[-1], flop_ns)]
        values += [per_step(total_ns, divisor), size]
        values += [*(per_step(ns, divisor) for ns in device), per_step(device_steady_ns, steps)]
        found.append(CodeTime(file, line, function, source_line(tables, file, line), *values))
    return found


def _enclosing(function: str) -> str:
    """A comprehension counts as part of the function that it is written in."""
    return rf"regexp_replace({function}, '(\.<locals>)?\.<(genexpr|(list|set|dict)comp)>.*', '')"


def annotated_lines(tables: Tables, file: str | None = None) -> list[AnnotatedLine]:
    """The lines that have a cost, summed over processes: of all the user's files, or of one file.

    The costliest file comes first. A library's file can be asked for if a model's code is in it.
    """
    table, chosen = "_lines", None
    if file is not None:
        table, chosen = _find_file(tables, file)
    rows = tables.rows(
        f"""
        select file, line, sum(hits), sum(time_ns), sum(forward_ns), sum(backward_ns), sum(flops),
            sum(alloc_bytes), sum(device_ns)
        from {table} where $chosen::varchar is null or file = $chosen group by file, line
        order by sum(sum(device_ns)) over (partition by file) desc nulls last,
            sum(sum(self_ns)) over (partition by file) desc nulls last, file, line""",
        chosen=chosen,
    )
    return [AnnotatedLine(f, n, source_line(tables, f, n), *values) for f, n, *values in rows]


def _find_file(tables: Tables, wanted: str) -> tuple[str, str]:
    tables_by_file = {
        file: table
        for table in ("_library_lines", "_lines")
        for (file,) in tables.rows(f"select distinct file from {table} order by file")
    }
    tail = os.sep + os.path.normpath(wanted).lstrip(os.sep)
    for matches in (
        [file for file in tables_by_file if file in (wanted, os.path.abspath(wanted))],
        [file for file in tables_by_file if (os.sep + file).endswith(tail)],
        [file for file in tables_by_file if (os.sep + file).lower().endswith(tail.lower())],
    ):
        if len(matches) == 1:
            return tables_by_file[matches[0]], matches[0]
        if matches:
            raise ArgumentError(f"{wanted} could be {' or '.join(matches)}. Give more of the path.")
    names = sorted({os.path.basename(file) for file in tables_by_file})
    known = f"Choose from {', '.join(names[:12])}." if names else "It has no lines at all."
    raise ArgumentError(f"The trace has no cost in a file {wanted}. {known}")
