"""The tables that users query. `docs/tables.md` describes each column."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.device import device_time_table
from tapeline.analysis.findings import findings_table
from tapeline.events import NONE, Events
from tapeline.events.kinds import FLOW_KINDS, FlowKind, Kind
from tapeline.model import private_tables
from tapeline.model.job.matching import match
from tapeline.model.job.waits import waits_of
from tapeline.model.job.whole import logs_in
from tapeline.model.steps import PARTS
from tapeline.model.structure import Phase
from tapeline.model.tables import Builder, Tables
from tapeline.schema.layout import Role


def _processes(tables: Tables) -> str:
    schema = (
        "process int, pid bigint, rank int, host varchar, name varchar, source varchar, "
        "epoch_ns bigint, complete boolean, start_ns bigint, end_ns bigint"
    )
    names = [column.split()[0] for column in schema.split(",")]
    rows = ([getattr(process, name) for name in names] for process in tables.events.processes)
    return "from " + tables.from_rows(schema, rows)


def _spans(_: Tables) -> str:
    phases = [phase.name.lower() for phase in Phase if phase]
    return f"""
        select id::bigint as id, nullif(parent, {NONE})::bigint as parent_id,
            process, tid, _threads.name as thread, kind, category, _labels.name,
            start_ns, dur_ns, self_ns, finished,
            nullif(step_number, {NONE}) as step, {phases}[phase] as phase,
            model, module, file, line, function,
            shapes::json as shapes, dtypes::json as dtypes, if(bears_flops, flops, null) as flops,
            device, stream, args::json as args,
            frames as stack, library_file, library_line
        from _spans left join _threads using (thread) left join _labels using (label)
            left join _sites using (site) left join _stacks using (stack)"""


def _points(kind: Kind, last_column: str) -> Builder:
    def build(tables: Tables) -> str:
        return f"""
            select process, tid, _labels.name, time_ns, {last_column}
            from {tables.from_columns(**vars(tables.events.points))}
                join _threads using (thread) join _labels using (label)
            where kind = {kind.sql} order by time_ns"""

    return build


def _flows(tables: Tables) -> str:
    links = {kind: tables.events.flows.of_kind(kind) for kind in FLOW_KINDS}
    links |= {
        FlowKind.BACKWARD: tables.structure.backward_links,
        FlowKind.BATCH: tables.batch_links,
    }
    return " union all ".join(
        f"""select source::bigint as from_id, target::bigint as to_id, '{kind}' as kind
        from {tables.from_columns(source=source, target=target)}"""
        for kind, (source, target) in links.items()
    )


def _samples(_: Tables) -> str:
    return """
        select _samples.process, tid, time_ns, weight_ns,
            if(running, 'running', 'waiting') as state,
            file, line, function, frames as stack,
            if(in_work or sees_operators, in_work, null) as in_operator
        from _samples join _threads using (thread) join _sites on site = _samples.stack
            left join _stacks using (stack)"""


def _allocations(tables: Tables) -> str:
    allocations, outcomes = tables.events.allocations, tables.events.outcomes
    columns = tables.from_columns(
        **vars(allocations),
        site=private_tables.allocation_sites(tables),
        free_ns=outcomes.free_ns,
        holder=outcomes.module,
        role=tables.roles,
    )
    devices = tables.from_rows("device int, name varchar", enumerate(tables.events.devices))
    holders = tables.from_rows(
        "holder int, holder_model varchar, holder_module varchar",
        ((index, *module[:2]) for index, module in enumerate(tables.events.modules) if index),
    )
    return f"""
        select process, devices.name as device, bytes,
            nullif(alloc_ns, {NONE}) as alloc_ns, nullif(free_ns, {NONE}) as free_ns,
            nullif(span, {NONE})::bigint as span_id, file, line,
            coalesce(holder_model, model) as model, coalesce(holder_module, module) as module,
            {[role.name.lower() for role in Role]}[role + 1] as role
        from {columns} left join _sites using (site) left join {holders} using (holder)
            left join {devices} as devices using (device)"""


def _steps(tables: Tables) -> str:
    def rows() -> Iterator[tuple[int, ...]]:
        for loop in tables.steps.loops.values():
            start, end = loop.steps
            parts = tables.steps.parts(loop)
            columns = (loop.numbers, start, end - start, *(parts[p] for p in _STEP_PARTS))
            for row in zip(*(c.tolist() for c in (*columns, loop.is_warm_up)), strict=True):
                yield loop.process, *row

    times = ", ".join(f"{name}_ns bigint" for name in ("start", "dur", *_STEP_PARTS))
    return "from " + tables.from_rows(f"process int, step int, {times}, warm_up boolean", rows())


def _collectives(tables: Tables) -> str:
    logs = logs_in(tables.structure)
    ranked = match([log for log in logs if log.process.rank is not None])
    # A process that has no rank has nobody to be compared with.
    jobs = [ranked, *(match([log]) for log in logs if log.process.rank is None)]
    kinds: list[tuple[object, ...]] = []
    parts = [np.zeros((7, 0), np.int64)]
    for matches in jobs:
        for one, waits in zip(matches, waits_of(matches), strict=True):
            log, calls = one.log, one.log.calls
            times = (calls.start_ns, calls.end_ns - calls.start_ns, waits.wait_ns)
            parts.append(
                np.stack([calls.kind + len(kinds), waits.seq, *times, waits.late_rank, calls.span])
            )
            for kind in log.kinds:
                whose = (len(kinds), log.process.process, log.process.rank)
                kinds.append((*whose, kind.group, kind.name, kind.bytes))
    names = ("kind", "seq", "start_ns", "dur_ns", "wait_ns", "late_rank", "span_id")
    columns = tables.from_columns(**dict(zip(names, np.concatenate(parts, 1), strict=True)))
    schema = "kind bigint, process int, rank int, group_name varchar, name varchar, bytes bigint"
    return f"""
        select process, rank, group_name, nullif(seq, {NONE}) as seq, name, bytes, start_ns, dur_ns,
            nullif(wait_ns, {NONE}) as wait_ns, nullif(late_rank, {NONE})::int as late_rank, span_id
        from {columns} join {tables.from_rows(schema, kinds)} using (kind)
        order by process, start_ns"""


def _health(tables: Tables) -> str:
    schema = "process int, code varchar, count bigint, message varchar"
    return "from " + tables.from_rows(schema, tables.events.health)


_STEP_PARTS = (*PARTS, "compile")

_BUILDERS: dict[str, Builder] = {
    "processes": _processes,
    "spans": _spans,
    "marks": _points(Kind.MARK, "args::json as args"),
    "counters": _points(Kind.COUNTER, "value"),
    "flows": _flows,
    "samples": _samples,
    "allocations": _allocations,
    "lines": lambda _: "from _lines",
    "steps": _steps,
    "collectives": _collectives,
    "health": _health,
    "device_time": device_time_table,
    "findings": findings_table,
    **private_tables.BUILDERS,
}


def tables_of(events: Events) -> Tables:
    return Tables(events, _BUILDERS)
