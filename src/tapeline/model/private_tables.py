"""The narrow tables behind the public ones. NONE (-1) stands for NULL in their integer columns."""

import numpy as np

from tapeline.events import NONE, Column, Pool, SpanFlag, nesting
from tapeline.events.kinds import HOST_WORK, Kind, sql_list
from tapeline.events.nesting import at
from tapeline.events.traits import Trait
from tapeline.model.sites import starts_process
from tapeline.model.structure import Phase
from tapeline.model.tables import Builder, Tables


def _threads(tables: Tables) -> str:
    rows = ((index, *thread) for index, thread in enumerate(tables.events.threads))
    schema = "thread int, process int, tid bigint, name varchar, device varchar, stream bigint"
    return "from " + tables.from_rows(schema, rows)


def _labels(tables: Tables) -> str:
    schema = (
        "label int, kind varchar, name varchar, shapes varchar, dtypes varchar, args varchar, "
        "category varchar, flops bigint, traits bigint"
    )
    rows = (
        (index, *label[:6], tables.structure.label_flops[index], label.traits.value)
        for index, label in enumerate(tables.events.labels)
    )
    return "from " + tables.from_rows(schema, rows)


def _sites(tables: Tables) -> str:
    """One row for each stack."""
    events = tables.events

    def place(index: int) -> tuple[str | None, int | None, str | None]:
        frame = events.frames[index]
        return (frame.file, frame.line, frame.function) if index else (None, None, None)

    schema = (
        "site int, file varchar, line int, function varchar, "
        "library_file varchar, library_line int, library_function varchar, "
        "model varchar, module varchar, in_import boolean"
    )
    rows = (
        (
            index,
            *place(site.own),
            *place(site.library),
            *(events.modules[site.module][:2] if site.module else (None, None)),
            site.in_import,
        )
        for index, site in enumerate(tables.structure.sites)
    )
    return "from " + tables.from_rows(schema, rows)


def frames_of(tables: Tables, stack: int) -> list[int]:
    """Innermost first."""
    found = []
    while stack:
        found.append(stack)
        frame = tables.events.frames[stack]
        stack = 0 if starts_process(frame) else frame.caller
    return found


def _stacks(tables: Tables) -> str:
    events = tables.events
    texts = [f"{frame.function} ({frame.file}:{frame.line})" for frame in events.frames]
    is_used = np.zeros(len(texts), bool)
    is_used[events.spans.stack] = is_used[events.samples.stack] = True
    rows = (
        (stack, [texts[frame] for frame in reversed(frames_of(tables, stack))])
        for stack in np.flatnonzero(is_used).tolist()
        if stack
    )
    return "from " + tables.from_rows("stack int, frames varchar[]", rows)


def _steady(tables: Tables, process: Column, times: Column) -> Column:
    steady = np.zeros(len(times), bool)
    for number in tables.steps.loops or range(len(tables.events.processes)):
        rows = process == number
        steady[rows] = tables.steps.is_steady(number, times[rows])
    return steady


def _spans(tables: Tables) -> str:
    structure, steps, spans = tables.structure, tables.steps, tables.events.spans
    steady = np.full(len(spans), not steps.loops)
    for process, loop in steps.loops.items():
        rows = structure.rows_of_process.get(process, slice(0, 0))
        steady[rows] = at(~loop.is_warm_up, steps.of_spans[rows])
    columns = tables.from_kept_columns(
        "_spans",
        id=np.arange(len(spans), dtype=np.int32),
        parent=spans.parent,
        thread=spans.thread,
        label=spans.label,
        start_ns=spans.start_ns,
        dur_ns=spans.dur_ns,
        self_ns=spans.self_ns,
        work_ns=structure.work_ns,
        device_ns=structure.launches.device_ns,
        device_total_ns=structure.launches.device_total_ns,
        flop_ns=structure.flop_ns,
        flags=spans.flags,
        stack=spans.stack,
        site=structure.charged_stack,
        step=steps.of_spans,
        step_number=steps.number_of_spans,
        steady=steady,
        phase=steps.phase,
        outermost=structure.is_outermost,
        compiling=structure.is_compiling,
        recursive=structure.is_recursive,
        bears_flops=structure.bears_flops,
    )
    return f"""
        select *, flags & {SpanFlag.UNFINISHED:d} = 0 as finished,
            flags & {SpanFlag.OVERLAPS:d} != 0 as is_async
        from {columns}"""


def _samples(tables: Tables) -> str:
    structure, samples = tables.structure, tables.events.samples
    in_work, step = np.zeros(len(samples), bool), np.full(len(samples), NONE, np.int32)
    in_data = np.zeros(len(samples), bool)
    process = structure.process_of_thread[samples.thread]
    if len(samples):
        for found, is_chosen in (
            (in_work, structure.is_outermost),
            (in_data, structure.opened_phase == Phase.DATA),
        ):
            for thread, intervals in structure.thread_work(is_chosen):
                rows = np.flatnonzero(samples.thread == thread)
                found[rows] |= intervals.index_of(samples.time_ns[rows]) != NONE
    for number, loop in tables.steps.loops.items():
        step[process == number] = loop.steps.index_of(samples.time_ns[process == number])
    # A helper thread that sleeps holds nobody up.
    leads = {loop.thread for loop in tables.steps.loops.values()}
    leads.update(filter(tables.events.is_main, range(len(tables.events.threads))))
    # The driver spins while it waits, which looks like running.
    spins = structure.by_site(lambda site: site.awaits_device, samples.stack)
    sees = np.array(
        list(map(tables.events.sees_operators, range(len(tables.events.threads)))), bool
    )
    return "from " + tables.from_kept_columns(
        "_samples",
        **vars(samples) | {"running": samples.running & ~spins, "cpu_ns": samples.cpu_ns * ~spins},
        process=process,
        step=step,
        steady=_steady(tables, process, samples.time_ns),
        in_work=in_work,
        in_data=in_data,
        sees_operators=sees[samples.thread],
        is_charged=samples.running | in_data | np.isin(samples.thread, list(leads)),
    )


def allocation_sites(tables: Tables, rows: Column | slice = slice(None)) -> Column:
    """Inside an operator, the operator's site, so that the backward pass is charged as it is."""
    structure, allocations = tables.structure, tables.events.allocations
    span, stack = allocations.span[rows], allocations.stack[rows]
    in_backward = at(structure.is_operator, span) & (at(tables.steps.phase, span) == Phase.BACKWARD)
    return (
        np.where(in_backward, at(structure.charged_stack, span), stack)
        if in_backward.any()
        else stack
    )


def allocation_owners(tables: Tables) -> Column:
    """For each span, the innermost one at or around it that does more than allocate."""
    structure, spans = tables.structure, tables.events.spans
    only_allocates = structure.with_trait(Trait.ONLY_ALLOCATES)
    only_allocates &= at(structure.is_operator, spans.parent)
    return nesting.nearest(~only_allocates, spans.parent)


def _allocated(tables: Tables) -> str:
    """Bytes by site, and by the operator that owns them."""
    spans, allocations = tables.events.spans, tables.events.allocations
    if not len(allocations):
        return "from " + tables.from_rows("process int, site int, label int, bytes bigint", [])
    owner = allocation_owners(tables)
    columns = tables.from_columns(
        process=allocations.process,
        site=allocation_sites(tables),
        label=at(spans.label, at(owner, allocations.span, NONE), NONE),
        bytes=allocations.bytes,
        alloc_ns=allocations.alloc_ns,
    )
    totals = tables.stored(f"""
        select process, site, label, sum(bytes)::bigint as bytes
        from {columns} where alloc_ns != {NONE} group by all""")
    tables.release(columns)
    return f"from {totals}"


def _costs(tables: Tables) -> str:
    """Every nanosecond that a thread is known to have spent, once: measured in operators, and
    sampled between them. `site` is where it is charged; `stack` is where the thread really was.
    """
    return "from " + tables.stored(f"""
        with measured as (
            select thread, site, stack, steady, phase, label, bears_flops,
                sum(work_ns) as ns, sum(flop_ns) as flop_ns, count(*) as calls,
                count(*) filter (outermost) as outermost_calls
            from _spans where not compiling group by all
        )
        select thread, site, stack, steady,
            case when kind != {Kind.OPERATOR.sql} then kind
                when phase = {Phase.FORWARD:d} then 'forward'
                when phase = {Phase.BACKWARD:d} then 'backward'
                else 'operators' end as spent_on,
            sum(ns)::bigint as ns,
            sum(outermost_calls) filter (kind = {Kind.OPERATOR.sql})::bigint as operators,
            sum(flops::hugeint * calls) filter (bears_flops) as flops,
            sum(flop_ns) filter (bears_flops)::bigint as flop_ns
        from measured join _labels using (label)
        where kind in {sql_list(HOST_WORK)} group by all
        union all by name
        select thread, stack as site, stack, steady,
            if(running, if(sees_operators, 'python', 'running'), 'waiting') as spent_on,
            sum(weight_ns)::bigint as ns
        from _samples where is_charged and not in_work group by all
        {_traced_python(tables)}""")


def _device_costs(tables: Tables) -> str:
    """Device time by the site, step and phase of its launch. `thread` is the stream."""
    structure, spans = tables.structure, tables.events.spans
    if not structure.launches.any:
        schema = "thread int, site int, steady boolean, phase utinyint, ns bigint"
        return "from " + tables.from_rows(schema, [])
    work = tables.from_columns(
        id=structure.launches.work,
        is_collective=tables.events.labels.have(Trait.COLLECTIVE_KERNEL)[
            spans.label[structure.launches.work]
        ],
    )
    # DDP reduces a bucket of many layers' gradients under whichever happened to fill it.
    return "from " + tables.stored(f"""
        select thread, if(is_collective and phase = {Phase.BACKWARD:d}, 0, site) as site, steady,
            phase, sum(dur_ns)::bigint as ns
        from _spans join {work} using (id) group by 1, 2, 3, 4""")


def _traced_python(tables: Tables) -> str:
    """An imported file has no samples, but may have a span for each function call."""
    events = tables.events
    if not events.is_imported or all(label.kind != Kind.PYTHON for label in events.labels):
        return ""
    spans = tables.widened("_spans", in_work=tables.structure.in_work)
    return f"""union all by name
        select thread, site, stack, steady, 'python' as spent_on, sum(self_ns)::bigint as ns
        from {spans} join _labels using (label)
        where kind = {Kind.PYTHON.sql} and not in_work group by all"""


def _stack_lines(tables: Tables) -> str:
    """The lines outside Python and torch that each stack passes through, each once."""
    frames, sites = tables.events.frames, tables.structure.sites
    lines: Pool[tuple[str, int, str, bool]] = Pool()
    line = np.full(len(frames), NONE, np.int64)
    for index, (frame, site) in enumerate(zip(frames, sites, strict=True)):
        if index and site.library == index:
            line[index] = lines.add((frame.file, frame.line, frame.function, site.own == index))
    caller = np.array([0 if starts_process(frame) else frame.caller for frame in frames])
    used = tables.rows("""
        select stack from _costs union select site from _costs
        union select site from _device_costs""")
    stack = inner = np.array([one for (one,) in used], np.int64)
    pairs = [stack[:0]]
    while len(stack):
        pairs.append((stack << 32 | line[inner])[line[inner] != NONE])
        stack, inner = stack[caller[inner] != 0], caller[inner][caller[inner] != 0]
    found = np.unique(np.concatenate(pairs))
    columns = tables.from_columns(stack=(found >> 32).astype(np.int32), place=found & 0xFFFFFFFF)
    schema = "place bigint, file varchar, line int, function varchar, is_own boolean"
    places = tables.from_rows(schema, ((index, *one) for index, one in enumerate(lines)))
    return f"select * exclude (place) from {columns} join {places} using (place)"


def _line_counts(tables: Tables) -> str:
    counts, frames = tables.events.line_counts, tables.events.frames
    # A count has no caller, so whose generated code is can be told only from other stacks.
    own_files = {frames[site.own].file for site in tables.structure.sites if site.own}
    rows = (
        (process, frames[frame].file, frames[frame].line, frames[frame].function, hits, time_ns)
        for process, frame, hits, time_ns in zip(
            *(c.tolist() for c in vars(counts).values()), strict=True
        )
        if frames[frame].file in own_files
    )
    schema = "process int, file varchar, line int, function varchar, hits bigint, time_ns bigint"
    return "from " + tables.from_rows(schema, rows)


def _lines(library: bool) -> Builder:
    """With `library`, costs go to the innermost line of a model's code, wherever that lives."""
    place = ", ".join(
        f"{'library_' * library}{name} as {name}" for name in ("file", "line", "function")
    )

    def build(tables: Tables) -> str:
        return "from " + tables.stored(f"""
            with parts as (
                select process, {place}, ns as self_ns, spent_on, operators, flops, flop_ns, steady
                from _costs join _threads using (thread) join _sites using (site)
                union all by name
                -- A line has one total, even if a comprehension on it is a function of its own.
                select process, file, line, function, ns as sampled_ns
                from _costs join _threads using (thread) join (
                    select stack, file, line, min(function) as function
                    from _stack_lines where is_own or {library} group by all
                ) using (stack)
                union all by name
                select process, {place}, ns as device_ns
                from _device_costs join _threads using (thread) join _sites using (site)
                union all by name
                select process, {place}, bytes from _allocated join _sites using (site)
                union all by name
                select process, file, line, function, sum(hits) as hits, sum(time_ns) as exact_ns
                from _line_counts group by all
            )
            select process, file, line, min(function) as function,
                sum(hits)::bigint as hits,
                coalesce(max(exact_ns), sum(sampled_ns))::bigint as time_ns,
                sum(self_ns) filter (spent_on = 'forward')::bigint as forward_ns,
                sum(self_ns) filter (spent_on = 'backward')::bigint as backward_ns,
                sum(device_ns)::bigint as device_ns,
                sum(bytes)::bigint as alloc_bytes,
                try_cast(sum(flops) as bigint) as flops,
                sum(self_ns)::bigint as self_ns,
                sum(self_ns) filter (spent_on = 'python')::bigint as python_ns,
                sum(self_ns) filter (spent_on = 'waiting')::bigint as wait_ns,
                sum(self_ns) filter (spent_on = 'compile')::bigint as compile_ns
            from parts where file is not null group by process, file, line""")

    return build


BUILDERS: dict[str, Builder] = {
    "_threads": _threads,
    "_labels": _labels,
    "_sites": _sites,
    "_stacks": _stacks,
    "_spans": _spans,
    "_samples": _samples,
    "_allocated": _allocated,
    "_costs": _costs,
    "_device_costs": _device_costs,
    "_stack_lines": _stack_lines,
    "_line_counts": _line_counts,
    "_lines": _lines(library=False),
    "_library_lines": _lines(library=True),
}
