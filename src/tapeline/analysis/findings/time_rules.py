"""Why a step is slow. Each rule is one function, and yields nothing for a healthy program."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Evidence, Finding, Ranked, worst, worst_of
from tapeline.analysis.scope import Scope, loop_scopes
from tapeline.analysis.time.costs import Costs, CostsByPlace, TimeCost, costs_of
from tapeline.analysis.time.lines import enclosing
from tapeline.analysis.time.modules import display_name, parent_path, ranked_ns, time_by_module
from tapeline.analysis.time.step_parts import parts_in
from tapeline.events import NONE
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.events.sums import Sums
from tapeline.model.account.entries import PARTS, Part, Reason
from tapeline.model.glossary import Place
from tapeline.model.run import Reduction
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.units import MAIN_LOOP, Stage
from tapeline.model.window import Need, Window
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
    fetchers = (
        evidence.run.result(CostsByPlace(), one) for one in evidence.workers or [scope.process]
    )
    place = worst_of(
        Costs.together(list(fetchers)), lambda row: row.part == Part.DATA or row.phase == Phase.DATA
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
    spent_at: Counter[tuple[str, int, str]] = Counter()
    for row in evidence.costs.time:
        is_loops = row.thread == scope.thread and row.part != Part.DATA and not row.place.in_import
        if is_loops and row.reason == Reason.PYTHON and (at := row.place.line):
            spent_at[at.file, at.line, enclosing(at.function)] += row.ns
    by_function = defaultdict(list)
    for (file, line, function), ns in spent_at.items():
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
    # Compiling and collecting have findings of their own, wherever they happen to fall.
    costs = evidence.costs.where(
        lambda row: row.reason not in (Reason.COMPILE, Reason.GARBAGE_COLLECTION)
    )
    modules = time_by_module(costs, evidence.events.modules)
    if not modules or not evidence.events.sees_operators(evidence.scope.thread):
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
        place = worst(
            (where, totals.device_ns if on_device else totals.host_ns)
            for where, totals in costs.by_place.items()
            if where.layer and f"{where.layer.model}:{where.layer.path}.".startswith(named[-1])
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
    def is_pause(row: TimeCost) -> bool:
        return row.reason == Reason.GARBAGE_COLLECTION and not row.place.in_import

    total = sum(row.ns for row in evidence.costs.time if is_pause(row))
    spent = total / evidence.scope.count
    cost = evidence.exposed(spent)
    if cost >= 0.1 * evidence.busy_ns and total >= 20_000_000:
        yield evidence.compute_finding(
            FindingCode.GC_PAUSE,
            worst_of(evidence.costs, is_pause),
            cost,
            f"Python's garbage collector takes {duration(spent)} {evidence.each_step}, mostly "
            "here. Call gc.freeze() after set-up, collect less often, or make fewer objects.",
        )


def recompile(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    if scope.index > MAIN_LOOP:
        return  # it is about the whole process
    again = evidence.skeleton.compilations(only_again=True)
    lengths = again.end_ns - again.start_ns
    count, total = len(again), int(lengths.sum())
    steps = len(scope.loop.steps.start) if scope.loop else 1
    if count and total >= 0.05 * scope.step_ns * steps:
        message = (
            f"torch.compile compiled again {plural(count, 'time')}, for {duration(total)} in all. "
            "TORCH_LOGS=recompiles says what changed; for shapes, pass dynamic=True."
        )
        cost = total // steps
        finding = Finding(
            FindingCode.RECOMPILE,
            *worst(evidence.by_place(again.stack, lengths).items()),
            cost,
            None,
            message,
        )
        yield cost / (cost + scope.step_ns), finding


def slow_step(evidence: Evidence) -> Iterator[Ranked]:
    scope, device = evidence.scope, evidence.device
    if not scope.series or not scope.loop or scope.count < 5:
        return
    # A host that runs ahead has one long step whenever it waits, although the device's are alike.
    lengths = device.steps if device and device.steps is not None else scope.lengths
    usual = np.median(lengths)
    spread = np.median(np.abs(lengths - usual))
    slow = np.flatnonzero(lengths > usual + max(1.5 * usual, 8 * spread, 20_000_000))
    excess = (lengths[slow] - usual).sum()
    if not len(slow) or excess < 0.05 * lengths.sum():
        return
    slowest = int(lengths.argmax())
    parts = parts_in(evidence.run, scope)
    extra = {part: parts[part][slowest] - np.median(parts[part]) for part in PARTS}
    part = max(extra, key=extra.__getitem__)
    if part == "data" and evidence.workers:
        return  # data_wait has it
    number = evidence.skeleton.units.number[scope.series.units[slowest]]
    one_step = evidence.run.only(Selection(str(number), processes=[scope.process]))
    alone = next(
        one for one in loop_scopes(one_step.skeleton(scope.process)) if one.thread == scope.thread
    )
    in_it = [(row.place, row.ns) for row in costs_of(one_step, alone).time]
    # Its own time, less the mean of the other steps'.
    others_ns = [(row.place, -row.ns) for row in evidence.costs.time]
    place = worst([*((where, ns * scope.count) for where, ns in in_it), *others_ns])
    advice = "Do that work less often, or beside the loop."
    if part == "data" and evidence.data_comes_from_workers:
        advice = "If that is at the start of each epoch, set persistent_workers=True."
    others = f" ({plural(len(slow), 'step')} are slow)" if len(slow) > 1 else ""
    where = "outside the phases" if part == "other" else f"in {part}"
    message = (
        f"Step {number} took {duration(lengths[slowest])}, "
        f"and a usual one {duration(usual)}{others}. "
        f"It spent {duration(extra[part])} more {where}, most on this line. {advice}"
    )
    yield (
        excess / lengths.sum(),
        Finding(FindingCode.SLOW_STEP, *place, int(excess / scope.count), None, message),
    )


def checkpoint(evidence: Evidence) -> Iterator[Ranked]:
    scope, units = evidence.scope, evidence.skeleton.units
    if not scope.loop or scope.index != MAIN_LOOP:
        return
    # One at the end of training is not to be done without.
    saves = np.flatnonzero(units.asides.stage == Stage.CHECKPOINT) + units.step_count
    saves = saves[units.step_of(saves) != NONE]
    saves = saves[evidence.skeleton.times.index_of(units.start_ns[saves]) != NONE]
    total, whole = int(units.own_ns[saves].sum()), scope.loop.steady.ns
    if total < max(0.05 * whole, _LEAST_SAMPLED_NS):
        return
    costs = evidence.run.result(CostsByPlace(), scope.process)
    message = (
        f"Saving checkpoints stops training {plural(len(saves), 'time')}, for "
        f"{duration(total / len(saves))} each. Save less often, or in the background, as "
        "torch.distributed.checkpoint.async_save does."
    )
    place = worst_of(
        costs, lambda row: row.stage == Stage.CHECKPOINT and row.thread == scope.thread
    )
    cost = total // int(scope.loop.is_counted.sum())
    yield total / scope.times.ns, Finding(FindingCode.CHECKPOINT, *place, cost, None, message)


@dataclass(frozen=True)
class _WaitsForCore(Reduction[Sums, Counter[Place]]):
    """The time in which the loop's thread was ready and did not run, in an operator or not."""

    scope: Scope
    needs = Need.NOTHING

    def reduce(self, window: Window) -> Sums:
        samples, structure = window.samples, window.structure
        # What ran during a wait's sample makes up for waits in the samples before it.
        samples = samples.read_only(weight_ns=samples.weight_ns * samples.running)
        is_mine = (samples.thread == self.scope.thread) & (structure.is_running == samples.running)
        samples = samples.take(is_mine & (self.scope.times.index_of(samples.time_ns) != NONE))
        place = window.glossary.place_of_site[samples.stack]
        return Sums({"place": place}, ns=samples.weight_ns - samples.cpu_ns)

    def finish(self, partial: Sums, skeleton: Skeleton) -> Counter[Place]:
        return Counter({skeleton.glossary.places[place]: ns for place, ns in partial.rows()})


def oversubscribed(evidence: Evidence) -> Iterator[Ranked]:
    run, scope, main = evidence.run, evidence.scope, evidence.skeleton.process
    busy = 0.0
    for skeleton in run.skeletons:
        process, counts = skeleton.process, skeleton.points(Kind.BUSY_THREADS)
        values = counts.value[scope.times.index_of(counts.time_ns) != NONE]
        if process.host == main.host and len(values):
            # A process that lived for part of the time counts for that part.
            lived = scope.times.within(Intervals.of(process.start_ns, process.end_ns))
            busy += values.clip(0, 1e6).mean() * lived[0] / (scope.step_ns * scope.count)
    if not main.cores or busy <= main.cores + 0.5:
        return
    waits = run.result(_WaitsForCore(scope), scope.process)
    queued = waits.total()
    if (cost := evidence.exposed(queued / scope.count)) >= 0.2 * scope.step_ns:
        place = worst(waits.items())
        message = (
            f"About {busy:.0f} threads are busy on {plural(main.cores, 'core')}, and the loop "
            f"waits for a core {share(queued / scope.count, scope.step_ns)} of the time. "
            "Lower torch.set_num_threads(), OMP_NUM_THREADS or num_workers."
        )
        yield (
            cost / scope.step_ns,
            Finding(FindingCode.OVERSUBSCRIBED, *place, round(cost), None, message),
        )
