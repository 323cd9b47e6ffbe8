"""Why a step is slow. Each rule is one function, and yields nothing for a healthy program."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Evidence, Finding, Ranked
from tapeline.analysis.scope import within
from tapeline.analysis.time.modules import display_name, parent_path, ranked_ns, time_by_module
from tapeline.events import NONE
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.model.steps import PARTS
from tapeline.model.structure import Phase
from tapeline.units import duration, plural, share

# Python's part of calling an operator through a module, which no rewrite of the line removes.
_CALL_NS = 10_000
_TINY_OPERATOR_NS = 10_000
# Below this, sampled time is too uncertain to blame a line.
_LEAST_SAMPLED_NS = 50_000_000


def data_wait(evidence: Evidence) -> Iterator[Ranked]:
    scope, wait = evidence.scope, evidence.data_ns
    # Rare long waits, as at the start of an epoch, are slow_step's. But many workers that are too
    # slow deliver in bursts, so those need not make the median step wait.
    is_usual = np.median(evidence.data_by_step) >= 0.1 * scope.step_ns or evidence.workers
    cost = round(evidence.exposed(wait))
    if cost < max(0.2 * scope.step_ns, 1_000_000) or not is_usual:
        return
    place, _ = evidence.costliest(
        f"""select stack as site, weight_ns as ns from _samples
        where in_data and not in_work and process in (select unnest($processes))
        union all
        select site, work_ns from _spans join _threads using (thread) join _labels using (label)
        where phase = {Phase.DATA:d} and kind = {Kind.OPERATOR.sql}
            and process in (select unnest($processes))""",
        processes=evidence.workers or [scope.process],
    )
    message = f"The loop waits {duration(wait)} {evidence.each_step} for its batch"
    if evidence.workers:
        message += ", and the DataLoader's workers spend their time mostly on this line. "
        message += "Make it cheaper, or raise num_workers."
    elif evidence.data_comes_from_workers:
        message += ", although the workers have it ready. Send fewer or smaller tensors per batch."
    else:
        message += (
            ", which it makes itself, mostly on this line. Make it cheaper, or set num_workers."
        )
    yield cost / scope.step_ns, Finding(FindingCode.DATA_WAIT, *place, cost, None, message)


def python_bound(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    operators = {(row.file, row.line): row.operators or 0 for row in evidence.lines}
    by_function = defaultdict(list)
    for file, line, function, ns in evidence.tables.rows(f"""
        select file, line, split_part(function, '.<locals>.<', 1), sum(weight_ns)
        from _samples join _sites on site = stack
        where thread = {scope.thread} and steady and running and file is not null
            and sees_operators and not (in_work or in_data or in_import) group by all"""):
        if (excess := ns / scope.count - operators.get((file, line), 0) * _CALL_NS) > 0:
            by_function[file, function].append((excess, line))
    for (file, function), lines in by_function.items():
        spent = sum(ns for ns, _ in lines)
        cost = evidence.exposed(spent)
        if cost >= 0.2 * evidence.busy_ns and spent * scope.count >= _LEAST_SAMPLED_NS:
            yield evidence.compute_finding(
                FindingCode.PYTHON_BOUND,
                (file, max(lines)[1]),
                cost,
                f"{function} runs Python for {duration(spent)} {evidence.each_step}, outside any "
                "operator. Do this with tensor operations, or move it out of the loop.",
            )


def hot_module(evidence: Evidence) -> Iterator[Ranked]:
    modules = time_by_module(evidence.tables, evidence.scope)
    if not modules or not evidence.tables.events.sees_operators(evidence.scope.thread):
        return  # samples alone cannot tell a slow layer from a large one
    # On the host, a layer that waits for the device would take the blame for all before it.
    time_of = ranked_ns(modules)
    on_device = any(row.device_ns for row in modules)
    families = defaultdict(list)
    for row in modules:
        families[row.model, parent_path(row.module), row.depth, row.class_name].append(row)
    parents = {(row.model, parent_path(row.module)) for row in modules}
    named: list[str] = []
    for row in modules:
        family = families[row.model, parent_path(row.module), row.depth, row.class_name]
        # Repeats of one block should cost alike. An input layer or a head need not.
        is_repeat = row.module[-1:].isdigit() or (row.model, row.module) in parents
        if len(family) < 3 or not is_repeat or f"{row.model}:{row.module}".startswith(tuple(named)):
            continue
        peers = [peer for peer in family if peer is not row]
        usual = statistics.median(map(time_of, peers))
        work = sorted(peer.flops or 0 for peer in peers)
        if work[len(work) // 2] > 2 * work[(len(work) - 1) // 4]:
            continue
        if time_of(row) < 3 * usual or time_of(row) - usual < 0.2 * evidence.busy_ns:
            continue
        named.append(f"{row.model}:{row.module}.")
        place, _ = evidence.costliest(
            f"""select site, ns from {"_device_costs" if on_device else "_costs"}
                join _threads using (thread) join _sites using (site)
            where {within(evidence.scope)} and model = $model
                and starts_with(module || '.', $module || '.')""",
            model=row.model,
            module=row.module,
        )
        yield evidence.compute_finding(
            FindingCode.HOT_MODULE,
            place,
            time_of(row) - usual,
            f"{display_name(row.model, row.module)} takes {duration(time_of(row))} "
            f"{'on the device ' * on_device}{evidence.each_step}, and a typical sibling "
            f"{duration(usual)}. Check its size with `tapeline top --by shape`.",
            (row.model, row.module),
        )


def tiny_ops(evidence: Evidence) -> Iterator[Ranked]:
    by_function = defaultdict(list)
    for row in evidence.lines:
        in_operators = (row.forward_ns or 0) + (row.backward_ns or 0)
        calls = row.operators or 0
        if calls >= 200 and 0 < in_operators < calls * _TINY_OPERATOR_NS:
            cost = in_operators + min(row.python_ns or 0, calls * _CALL_NS)
            by_function[row.file, row.function].append((cost, row.line, calls))
    for (file, function), lines in by_function.items():
        spent, calls = sum(line[0] for line in lines), sum(line[2] for line in lines)
        if (saved := evidence.exposed(spent)) >= 0.25 * evidence.busy_ns:
            yield evidence.compute_finding(
                FindingCode.TINY_OPS,
                (file, max(lines)[1]),
                saved,
                f"{function} runs {calls:,} operators {evidence.each_step}, at "
                f"{duration(spent / calls)} each, which is mostly the cost of calling them. "
                "Batch them into larger operations, or use torch.compile.",
            )


def gc_pause(evidence: Evidence) -> Iterator[Ranked]:
    pauses = f"""select site, ns from _costs join _threads using (thread) join _sites using (site)
        where {within(evidence.scope)} and spent_on = 'gc' and not in_import"""
    ((total,),) = evidence.tables.rows(f"select coalesce(sum(ns), 0) from ({pauses})")
    spent = total / evidence.scope.count
    cost = evidence.exposed(spent)
    if cost >= 0.1 * evidence.busy_ns and total >= 20_000_000:
        yield evidence.compute_finding(
            FindingCode.GC_PAUSE,
            evidence.costliest(pauses)[0],
            cost,
            f"Python's garbage collector takes {duration(spent)} {evidence.each_step}, mostly "
            "here. Call gc.freeze() after set-up, collect less often, or make fewer objects.",
        )


def recompile(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    again = f"""select site, dur_ns as ns from _spans join _threads using (thread)
        join _labels using (label)
        where process = {scope.process} and kind = {Kind.COMPILE.sql}
            and _labels.name = 'recompile'"""
    ((count, total),) = evidence.tables.rows(
        f"select count(*), coalesce(sum(ns), 0) from ({again})"
    )
    steps = len(scope.loop.steps.start) if scope.loop else 1
    if count and total >= 0.05 * scope.step_ns * steps:
        message = (
            f"torch.compile compiled again {plural(count, 'time')}, for {duration(total)} in all. "
            "TORCH_LOGS=recompiles says what changed; for shapes, pass dynamic=True."
        )
        cost = total // steps
        finding = Finding(FindingCode.RECOMPILE, *evidence.costliest(again)[0], cost, None, message)
        yield cost / (cost + scope.step_ns), finding


def slow_step(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    if not scope.loop or scope.count < 5:
        return
    is_steady = ~scope.loop.is_warm_up
    # A host that runs ahead has one long step whenever it waits, although the device's are alike.
    start, end = (evidence.device and evidence.device.steps) or scope.loop.steps
    lengths = (end - start) * is_steady
    usual = np.median(lengths[is_steady])
    spread = np.median(np.abs(lengths[is_steady] - usual))
    slow = np.flatnonzero(lengths > usual + max(1.5 * usual, 8 * spread, 20_000_000))
    excess = (lengths[slow] - usual).sum()
    if not len(slow) or excess < 0.05 * lengths.sum():
        return
    worst = int(lengths.argmax())
    parts = evidence.tables.steps.parts(scope.loop)
    extra = {part: parts[part][worst] - np.median(parts[part][is_steady]) for part in PARTS}
    part = max(extra, key=extra.__getitem__)
    if part == "data" and evidence.workers:
        return  # data_wait has it
    place, _ = evidence.costliest(f"""
        select site, if(step = {worst}, ns, -ns / {scope.count - 1}) as ns from (
            select site, step, work_ns as ns from _spans join _labels using (label)
            where thread = {scope.thread} and steady
                and kind in ({Kind.OPERATOR.sql}, {Kind.GARBAGE_COLLECTION.sql})
            union all select stack, step, weight_ns from _samples
            where thread = {scope.thread} and steady and not in_work)""")
    advice = "Do that work less often, or beside the loop."
    if part == "data" and evidence.data_comes_from_workers:
        advice = "If that is at the start of each epoch, set persistent_workers=True."
    others = f" ({plural(len(slow), 'step')} are slow)" if len(slow) > 1 else ""
    where = "outside the phases" if part == "other" else f"in {part}"
    message = (
        f"Step {scope.loop.numbers[worst]} took {duration(lengths[worst])}, "
        f"and a usual one {duration(usual)}{others}. "
        f"It spent {duration(extra[part])} more {where}, most on this line. {advice}"
    )
    yield (
        excess / lengths.sum(),
        Finding(FindingCode.SLOW_STEP, *place, int(excess / scope.count), None, message),
    )


def oversubscribed(evidence: Evidence) -> Iterator[Ranked]:
    tables, scope = evidence.tables, evidence.scope
    main = tables.events.processes[scope.process]
    busy = 0.0
    for process in tables.events.processes:
        counts = tables.structure.points_of(Kind.BUSY_THREADS, process.process)
        values = counts.value[scope.times.index_of(counts.time_ns) != NONE]
        if process.host == main.host and len(values):
            # A process that lived for part of the time counts for that part.
            lived = scope.times.within(
                Intervals(np.array([process.start_ns]), np.array([process.end_ns]))
            )
            busy += values.clip(0, 1e6).mean() * lived[0] / (scope.step_ns * scope.count)
    ((queued,),) = tables.rows(f"""
        select coalesce(sum(if(running, weight_ns, 0) - cpu_ns), 0)
        from _samples where thread = {scope.thread} and steady""")
    cost = evidence.exposed(queued / scope.count)
    if main.cores and busy > main.cores + 0.5 and cost >= 0.2 * scope.step_ns:
        place, _ = evidence.costliest(f"""select stack as site, weight_ns - cpu_ns as ns
            from _samples where thread = {scope.thread} and steady and running""")
        message = (
            f"About {busy:.0f} threads are busy on {plural(main.cores, 'core')}, and the loop "
            f"waits for a core {share(queued / scope.count, scope.step_ns)} of the time. "
            "Lower torch.set_num_threads(), OMP_NUM_THREADS or num_workers."
        )
        yield (
            cost / scope.step_ns,
            Finding(FindingCode.OVERSUBSCRIBED, *place, round(cost), None, message),
        )
