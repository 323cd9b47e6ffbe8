"""Which operators, and which threads, took the time."""

import json
from dataclasses import dataclass
from typing import Any

from tapeline.analysis.scope import flop_rate, per_step, steady_step_count
from tapeline.events.kinds import DEVICE_WORK, Kind, sql_list
from tapeline.events.traits import Trait
from tapeline.model.tables import Tables

# torch's profiler puts one span of this category around its whole recording.
_IS_WORK = f"not {Trait.WHOLE_PROFILE.sql}"
_DEVICE_SUMS = """, sum(device_ns) as device_ns,
    sum(device_total_ns) filter (not recursive) as device_total_ns,
    sum(device_ns) filter (steady) as device_steady_ns"""
_NO_DEVICE_SUMS = ", 0 as device_ns, 0 as device_total_ns, 0 as device_steady_ns"


@dataclass(frozen=True)
class OperatorTime:
    name: str
    kind: str
    calls: int
    self_ns: int
    total_ns: int
    self_per_step_ns: int | None
    flops: int | None
    flops_per_s: float | None
    alloc_bytes: int | None
    device_ns: int | None  # of the work that it launched itself
    device_total_ns: int | None
    device_per_step_ns: int | None


@dataclass(frozen=True)
class ShapeTime(OperatorTime):
    shapes: list[Any] | None
    dtypes: list[Any] | None


@dataclass(frozen=True)
class ThreadTime:
    process: int
    process_name: str | None
    rank: int | None
    tid: int | None
    thread: str | None
    spans: int
    busy_ns: int
    operator_ns: int
    python_ns: int | None
    wait_ns: int | None
    device: str | None  # if it is a stream
    device_ns: int | None  # of the work that it launched, or that ran on it


def _by_label(tables: Tables, extra_keys: str) -> list[Any]:
    steps = steady_step_count(tables)
    # Device work counts for what launched it. Only that with no launch has a row of its own.
    is_listed = "true"
    if tables.structure.launches.any:
        is_listed = (
            "(device_ns > 0 or thread in (select thread from _threads where device is null))"
        )
    rows = tables.rows(f"""
        with times as (
            select label, count(*) as calls, sum(self_ns) as self_ns, sum(work_ns) as work_ns,
                sum(dur_ns) filter (not recursive) as total_ns,
                sum(self_ns) filter (steady) as steady_ns,
                count(*) filter (bears_flops) as flop_calls,
                sum(flop_ns) filter (bears_flops) as flop_ns
                {_DEVICE_SUMS if tables.structure.launches.any else _NO_DEVICE_SUMS}
            from _spans where not compiling and {is_listed} group by label
        ), allocated as (select label, sum(bytes) as bytes from _allocated group by label)
        -- What was traced while compiling is left out, and its time is the compilation's.
        select name, kind, sum(calls),
            sum(if(kind = {Kind.COMPILE.sql}, work_ns, self_ns) * on_host) as self_time,
            coalesce(sum(total_ns * on_host), 0), sum(steady_ns * on_host),
            sum(flops::hugeint * nullif(flop_calls, 0)), sum(flop_ns), sum(bytes),
            nullif(sum(device_ns), 0) as device_time,
            nullif(sum(device_total_ns), 0) as device_total, nullif(sum(device_steady_ns), 0)
            {extra_keys}
        from times join (select *, (kind not in {sql_list(DEVICE_WORK)})::int as on_host
            from _labels)
            using (label) left join allocated using (label)
        where {_IS_WORK} and not {Trait.BATCH_HANDOVER.sql}
        group by name, kind {extra_keys}
        order by device_time desc nulls last, self_time desc, name {extra_keys}""")
    found = []
    for row in rows:
        steady_ns, flops, flop_ns, size, device_ns, device_total_ns, device_steady_ns = row[5:12]
        host = (*row[:5], per_step(steady_ns, steps), flops, flop_rate(flops, flop_ns), size)
        found.append(
            (*host, device_ns, device_total_ns, per_step(device_steady_ns, steps), *row[12:])
        )
    return found


def time_by_operator(tables: Tables) -> list[OperatorTime]:
    """Spans by name, with the most device time first, and then the most time of their own."""
    return [OperatorTime(*row) for row in _by_label(tables, "")]


def time_by_shape(tables: Tables) -> list[ShapeTime]:
    """Spans by name and input shapes, in the same order."""
    return [
        ShapeTime(*row, json.loads(shapes or "null"), json.loads(dtypes or "null"))  # type: ignore[call-arg]
        for *row, shapes, dtypes in _by_label(tables, ", shapes, dtypes")
        if row[1] not in ("gc", "compile")
    ]


def time_by_thread(tables: Tables) -> list[ThreadTime]:
    """How long each thread was inside spans, running Python and waiting; busiest first."""
    rows = tables.rows(f"""
        with measured as (
            select thread, count(*) as spans, sum(self_ns) as busy_ns,
                sum(dur_ns) filter (outermost and kind = {Kind.OPERATOR.sql}) as operator_ns,
                nullif(sum(if(kind in {sql_list(DEVICE_WORK)}, dur_ns, device_ns)), 0) as device_ns
            from _spans join _labels using (label)
            where {_IS_WORK} and not {Trait.DRAWN_OVER_STREAM.sql} group by thread
        ), sampled as (
            select thread,
                sum(if(running and not in_work, weight_ns, 0)) filter (sees_operators) as python_ns,
                sum(if(running or in_work, 0, weight_ns)) as wait_ns
            from _samples group by thread
        )
        select process, processes.name, rank, tid, _threads.name, coalesce(spans, 0),
            coalesce(busy_ns, 0) as busy, coalesce(operator_ns, 0), python_ns, wait_ns,
            device, device_ns
        from measured full join sampled using (thread)
            join _threads using (thread) join processes using (process)
        order by device_ns desc nulls last, busy desc, python_ns desc nulls last, process, tid""")
    return [ThreadTime(*row) for row in rows]
