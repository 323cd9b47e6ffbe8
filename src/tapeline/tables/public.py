"""The query that builds each public table."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from tapeline.analysis.device import device_times
from tapeline.analysis.findings import findings_of
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.lines import line_costs
from tapeline.events import NONE, Column, SpanFlag
from tapeline.events.kinds import FLOW_KINDS, Kind
from tapeline.events.nesting import Intervals, at
from tapeline.model.blocks import blocks_of
from tapeline.model.job.calls import CollectiveSpan, Log, collective_spans, log_of
from tapeline.model.job.matching import match
from tapeline.model.job.waits import waits_of
from tapeline.model.links import Linker, Links
from tapeline.model.selected import Selected, Shown, reaches
from tapeline.model.selection import FOREVER
from tapeline.model.sheets import Sheet, sheets
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.schema.layout import Role
from tapeline.tables import private, samples, steps
from tapeline.tables.catalog import CATALOG, schema_of
from tapeline.tables.database import Database, Table
from tapeline.tables.spilling import Batch


def _from_records(database: Database, table: str, records: Iterable[object]) -> str:
    """Each record has an attribute for each of the table's columns."""
    rows = ([getattr(one, field.name) for field in CATALOG[table].fields] for one in records)
    return "from " + database.from_rows(schema_of(table), rows)


def _processes(database: Database) -> str:
    return _from_records(database, "processes", database.events.processes)


def _spans(database: Database) -> str:
    def batch(sheet: Sheet) -> Batch:
        columns = vars(sheet.spans.take(sheet.ends_here & sheet.spans.is_chosen))
        unused = ("parent", "link", "is_in_work", "is_chosen")
        return {name: column for name, column in columns.items() if name not in unused}

    columns = database.from_batches(
        map(batch, sheets(database.selected, "building the table spans"))
    )
    phases = [phase.name.lower() for phase in Phase if phase]
    return f"""
        select id, nullif(parent_id, {NONE}) as parent_id,
            process, tid, _threads.name as thread, kind, category, _labels.name,
            start_ns, dur_ns, self_ns, flags & {SpanFlag.UNFINISHED:d} = 0 as finished,
            nullif(step, {NONE}) as step, {phases}[phase] as phase,
            model, module, file, line, function,
            shapes::json as shapes, dtypes::json as dtypes, if(bears_flops, flops, null) as flops,
            device, stream, args::json as args,
            frames as stack, library_file, library_line
        from {columns} left join _threads using (thread) left join _labels using (label)
            left join _sites using (site)
            left join {private.stacks_in(database, columns)} using (stack)"""


def _points(kind: Kind, last_column: str) -> Table:
    def build(database: Database) -> str:
        return f"""
            select process, tid, _labels.name, time_ns, {last_column}
            from {database.from_columns(**vars(database.events.points))}
                join _threads using (thread) join _labels using (label)
            where kind = '{kind}' order by time_ns"""

    return Table(build, ("_threads", "_labels"))


def _flows(database: Database) -> str:
    selected = database.selected

    def found() -> Iterator[Links]:
        linker = Linker(selected)
        yield from selected.each(
            lambda shown: linker.links_in(shown, shown.is_selected), "building the table flows"
        )
        yield linker.remaining()

    columns = database.from_batches(
        {"from_id": source.id, "to_id": target.id, "kind": kind} for kind, source, target in found()
    )
    kinds = list(map(str, FLOW_KINDS))
    return f"select from_id, to_id, {kinds}[kind + 1] as kind from {columns}"


def _allocated(selected: Selected, shown: Shown) -> Batch:
    """Of those that were made in the window, those that were alive in the selection."""
    events = shown.structure.events
    made, phase = events.allocations, shown.window.phase
    blocks = blocks_of(shown.structure, phase, shown.skeleton, made, events.outcomes)
    found = vars(made) | {
        "span": at(shown.id, made.span, NONE),
        "site": blocks.site,
        "free_ns": blocks.freed_ns,
        "holder": blocks.module,
        "role": blocks.role,
    }
    lives = Intervals(
        np.where(made.alloc_ns == NONE, -FOREVER, made.alloc_ns),
        np.where(blocks.freed_ns == NONE, FOREVER, blocks.freed_ns),
    )
    is_kept = reaches(selected.times[shown.process], lives) | selected.is_everything
    return {name: column[is_kept] for name, column in found.items()}


def _allocations(database: Database) -> str:
    selected = database.selected
    columns = database.from_batches(
        selected.each(partial(_allocated, selected), "building the table allocations")
    )
    devices = database.from_rows("device int, name varchar", enumerate(database.events.devices))
    holders = database.from_rows(
        "holder int, holder_model varchar, holder_module varchar",
        ((index, *module.name) for index, module in enumerate(database.events.modules)),
    )
    return f"""
        select process, devices.name as device, bytes,
            nullif(alloc_ns, {NONE}) as alloc_ns, nullif(free_ns, {NONE}) as free_ns,
            nullif(span, {NONE}) as span_id, file, line,
            holder_model as model, holder_module as module,
            {[role.name.lower() for role in Role]}[role + 1] as role
        from {columns} left join _sites using (site) left join {holders} using (holder)
            left join {devices} as devices using (device)"""


def _log_with_ids(selected: Selected, skeleton: Skeleton) -> tuple[Log, Column, Column]:
    """And for each call, its span's id and whether that is selected."""
    found: list[CollectiveSpan] = []
    is_selected: dict[int, bool] = {}
    process, has_any = skeleton.process.process, len(skeleton.log.calls)
    activity = "building the table collectives"
    for shown in selected.windows(process, activity) if has_any else ():
        for span in collective_spans(shown.structure, shown.is_new):
            found.append(span._replace(row=int(shown.id[span.row])))
            is_selected[found[-1].row] = shown.is_selected[span.row]
        del shown  # before the next is read
    # A call holds a row, which has fewer bits than an id.
    ids, rows = np.unique(np.array([span.row for span in found], np.int64), return_inverse=True)
    found = [span._replace(row=row) for span, row in zip(found, rows.tolist(), strict=True)]
    log = log_of(selected.events, selected.events.processes[process], found)
    ids = ids[log.calls.span]
    return log, ids, np.array([is_selected[one] for one in ids.tolist()], bool)


def _collectives(database: Database) -> str:
    selected = database.selected
    read = [_log_with_ids(selected, one) for one in selected.run.skeletons]
    logs = [log for log, _, _ in read]
    ranked = match([log for log in logs if log.process.rank is not None])
    # A process that has no rank has nobody to be compared with.
    jobs = [ranked, *(match([log]) for log in logs if log.process.rank is None and len(log.calls))]
    kinds: list[tuple[object, ...]] = []
    parts = [np.zeros((7, 0), np.int64)]
    for matches in jobs:
        for one, waits in zip(matches, waits_of(matches), strict=True):
            log, calls = one.log, one.log.calls
            times = (calls.start_ns, calls.end_ns - calls.start_ns, waits.wait_ns)
            _, ids, is_selected = read[log.process.process]
            rows = np.stack([calls.kind + len(kinds), waits.seq, *times, waits.late_rank, ids])
            parts.append(rows if selected.selection.steps is None else rows[:, is_selected])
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
    "spans": Table(_spans, needs=("_threads", "_labels", "_sites")),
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
