"""The query that builds each public table."""

from collections.abc import Iterable, Iterator

import numpy as np

from tapeline.analysis.device import device_times
from tapeline.analysis.findings import findings_of
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.lines import line_costs
from tapeline.events import NONE, SpanFlag
from tapeline.events.kinds import Kind
from tapeline.model.blocks import Blocks
from tapeline.model.job.calls import CollectiveSpan, collective_spans, log_of
from tapeline.model.job.matching import match
from tapeline.model.job.waits import waits_of
from tapeline.model.structure import Phase
from tapeline.schema.layout import Role
from tapeline.tables import private, samples, steps
from tapeline.tables.catalog import CATALOG, schema_of
from tapeline.tables.database import Database, Table


def _from_records(database: Database, table: str, records: Iterable[object]) -> str:
    """Each record has an attribute for each of the table's columns."""
    rows = ([getattr(one, field.name) for field in CATALOG[table].fields] for one in records)
    return "from " + database.from_rows(schema_of(table), rows)


def _processes(database: Database) -> str:
    return _from_records(database, "processes", database.events.processes)


def _spans(database: Database) -> str:
    whole, spans = database.whole, database.events.spans
    columns = database.from_columns(
        id=np.arange(len(spans), dtype=np.int32),
        **{name: column for name, column in vars(spans).items() if name != "link"},
        site=whole.structure.charged_stack,
        step_number=whole.step_number,
        phase=whole.phase,
        bears_flops=whole.structure.bears_flops,
    )
    phases = [phase.name.lower() for phase in Phase if phase]
    return f"""
        select id::bigint as id, nullif(parent, {NONE})::bigint as parent_id,
            process, tid, _threads.name as thread, kind, category, _labels.name,
            start_ns, dur_ns, self_ns, flags & {SpanFlag.UNFINISHED:d} = 0 as finished,
            nullif(step_number, {NONE}) as step, {phases}[phase] as phase,
            model, module, file, line, function,
            shapes::json as shapes, dtypes::json as dtypes, if(bears_flops, flops, null) as flops,
            device, stream, args::json as args,
            frames as stack, library_file, library_line
        from {columns} left join _threads using (thread) left join _labels using (label)
            left join _sites using (site) left join _stacks using (stack)"""


def _points(kind: Kind, last_column: str) -> Table:
    def build(database: Database) -> str:
        return f"""
            select process, tid, _labels.name, time_ns, {last_column}
            from {database.from_columns(**vars(database.events.points))}
                join _threads using (thread) join _labels using (label)
            where kind = '{kind}' order by time_ns"""

    return Table(build, ("_threads", "_labels"))


def _flows(database: Database) -> str:
    return " union all ".join(
        f"""select source::bigint as from_id, target::bigint as to_id, '{kind}' as kind
        from {database.from_columns(source=source, target=target)}"""
        for kind, (source, target) in database.whole.links.items()
    )


def _allocations(database: Database) -> str:
    blocks = Blocks.joined(list(database.whole.blocks.values()))
    columns = database.from_columns(
        **vars(database.events.allocations),
        site=blocks.site,
        free_ns=blocks.freed_ns,
        holder=blocks.module,
        role=blocks.role,
    )
    devices = database.from_rows("device int, name varchar", enumerate(database.events.devices))
    holders = database.from_rows(
        "holder int, holder_model varchar, holder_module varchar",
        ((index, *module.name) for index, module in enumerate(database.events.modules)),
    )
    return f"""
        select process, devices.name as device, bytes,
            nullif(alloc_ns, {NONE}) as alloc_ns, nullif(free_ns, {NONE}) as free_ns,
            nullif(span, {NONE})::bigint as span_id, file, line,
            holder_model as model, holder_module as module,
            {[role.name.lower() for role in Role]}[role + 1] as role
        from {columns} left join _sites using (site) left join {holders} using (holder)
            left join {devices} as devices using (device)"""


def _collectives(database: Database) -> str:
    # From the whole run, so that each call's span is a row of `spans`.
    spans_of: dict[int, list[CollectiveSpan]] = {
        one.process: [] for one in database.events.processes
    }
    for span in collective_spans(database.whole.structure):
        spans_of[database.events.threads[span.thread].process].append(span)
    logs = [
        log_of(database.events, one, spans_of[one.process]) for one in database.events.processes
    ]
    ranked = match([log for log in logs if log.process.rank is not None])
    # A process that has no rank has nobody to be compared with.
    jobs = [ranked, *(match([log]) for log in logs if log.process.rank is None and len(log.calls))]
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
    columns = database.from_columns(**dict(zip(names, np.concatenate(parts, 1), strict=True)))
    schema = "kind bigint, process int, rank int, group_name varchar, name varchar, bytes bigint"
    return f"""
        select process, rank, group_name, nullif(seq, {NONE}) as seq, name, bytes, start_ns, dur_ns,
            nullif(wait_ns, {NONE}) as wait_ns, nullif(late_rank, {NONE})::int as late_rank, span_id
        from {columns} join {database.from_rows(schema, kinds)} using (kind)
        order by process, start_ns"""


def _health(database: Database) -> str:
    return _from_records(database, "health", database.events.health)


def _lines(database: Database) -> str:
    amounts = ("forward_ns", "backward_ns", "device_ns", "alloc_bytes", "flops")
    amounts += ("self_ns", "python_ns", "wait_ns", "compile_ns")  # type: ignore[assignment]

    def rows() -> Iterator[tuple[object, ...]]:
        for process, costs in zip(
            database.run.processes,
            database.run.results(CostsByPlace(as_measured=True)),
            strict=True,
        ):
            for (file, line), row in line_costs(costs).items():
                named = row.totals._asdict() | {"self_ns": row.totals.host_ns}
                known = (named[name] if 0 < named[name] < 2**63 else None for name in amounts)
                yield process, file, line, row.function, row.hits, row.time_ns, *known

    return "from " + database.from_rows(schema_of("lines"), rows())


def _device_time(database: Database) -> str:
    """From each device's first work to the end of its last."""
    return _from_records(database, "device_time", device_times(database.run))


def _findings(database: Database) -> str:
    return _from_records(database, "findings", findings_of(database.run))


TABLES = {
    "processes": Table(_processes),
    "spans": Table(_spans, needs=("_threads", "_labels", "_sites", "_stacks")),
    "marks": _points(Kind.MARK, "args::json as args"),
    "counters": _points(Kind.COUNTER, "value"),
    "flows": Table(_flows),
    "samples": samples.TABLE,
    "allocations": Table(_allocations, needs=("_sites",)),
    "lines": Table(_lines),
    "steps": steps.TABLE,
    "collectives": Table(_collectives),
    "health": Table(_health),
    "device_time": Table(_device_time),
    "findings": Table(_findings),
    **private.TABLES,
}
