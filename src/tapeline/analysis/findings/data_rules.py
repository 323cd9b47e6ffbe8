"""A loop that waits for its batches, for the disk, or for a checkpoint to be saved."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Evidence, Finding, Ranked, worst, worst_of
from tapeline.analysis.scope import Scope
from tapeline.analysis.time.costs import CostsByPlace
from tapeline.analysis.time.timed import SamplesByPlace, steps_like
from tapeline.events import NONE
from tapeline.events.sums import Sums
from tapeline.model.account.entries import Part
from tapeline.model.glossary import Place
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.units import MAIN_LOOP, Stage
from tapeline.model.window import Need, Window
from tapeline.schema.layout import SampleReason
from tapeline.units import duration, plural

_LEAST_SAMPLED_NS = 50_000_000  # below this, sampled time is too uncertain to blame a line
FILE_CALLS = ("posix", "io")  # the standard library's ways to the kernel
_READ_LESS = "Read it into memory once, read larger pieces in order, or use a faster disk."


@dataclass(frozen=True)
class _DiskWaits(Reduction[Sums, Counter[Place]]):
    """Inside operators too, as when one touches a mapped file. Of a scope, or of all threads."""

    scope: Scope | None
    needs = Need.NOTHING

    def reduce(self, window: Window) -> Sums:
        samples = window.samples
        is_chosen = (samples.reason == SampleReason.DISK) & window.includes(samples.time_ns)
        if scope := self.scope:
            is_chosen &= samples.thread == scope.thread
            is_chosen &= scope.times.index_of(samples.time_ns) != NONE
        samples = samples.take(is_chosen)
        return Sums({"place": window.glossary.place_of_site[samples.stack]}, ns=samples.weight_ns)

    def finish(self, partial: Sums, skeleton: Skeleton) -> Counter[Place]:
        places = ((skeleton.glossary.places[index], ns) for index, ns in partial.rows())
        return Counter({where: ns for where, ns in places if not where.in_import})


def disk_questions(scope: Scope) -> list[Reduction[Sums, Counter[Place]]]:
    return [_DiskWaits(scope)]


def disk_wait(evidence: Evidence) -> Iterator[Ranked]:
    waits = evidence.run.result(_DiskWaits(evidence.scope), evidence.scope.process)
    waits = waits.copy()
    for row in evidence.left:
        if row.cause == SampleReason.LIBRARY and row.library in FILE_CALLS and not row.in_torch:
            waits[row.place] += row.ns
    spent = waits.total() / evidence.scope.count
    if waits.total() >= _LEAST_SAMPLED_NS and evidence.matters(
        cost := evidence.exposed(spent), 0.2
    ):
        # Starting and ending each read takes time on the same lines.
        lines = {where.line for where, ns in waits.items() if ns > waits.total() / 10}
        rows = [row for row in evidence.left if row.place.line in lines and row.is_sample]
        cost = max(cost, evidence.exposed(evidence.each(rows)))
        message = f"This line reads, writes or waits for files for {duration(max(cost, spent))} "
        message += f"{evidence.each_step}. "
        message += "Keep what it reads in memory, write less often, or use a faster disk."
        yield evidence.host_finding(
            FindingCode.DISK_WAIT, worst(waits.items()), rows, cost, message
        )


def data_wait(evidence: Evidence) -> Iterator[Ranked]:
    scope, rows = evidence.scope, [row for row in evidence.left if row.part == Part.DATA]
    all_ns = evidence.each(row for row in evidence.costs.time if row.part == Part.DATA)
    wait = evidence.data_ns * (evidence.each(rows) / all_ns if all_ns else evidence.had_core)
    # Rare long waits, as at the start of an epoch, are slow_step's. But many workers that are too
    # slow deliver in bursts, so those need not make the median step wait.
    is_usual = np.median(evidence.data_by_step) >= 0.1 * scope.step_ns or evidence.workers
    fetchers = [evidence.run.result(CostsByPlace(), one) for one in evidence.workers]
    fetching = [row for one in fetchers for row in one.time if Phase.DATA in (row.part, row.phase)]
    by_cause: Counter[int] = Counter()
    for row in fetching:
        by_cause[row.cause] += row.ns
    if evidence.is_starved and fetching:
        wait -= (
            (wait + evidence.busy_ns) * by_cause[SampleReason.STARVED] / max(1, by_cause.total())
        )
    cost = round(evidence.exposed(wait))
    least_ns = max((0.2 + 0.1 * evidence.is_starved) * evidence.had_core * scope.step_ns, 1_000_000)
    if cost * min(1, 2 * evidence.weight) < least_ns or not is_usual:
        return
    code, fetching = FindingCode.DATA_WAIT, fetching or rows
    message = f"The loop waits {duration(evidence.data_ns)} {evidence.each_step} for its batch"
    if by_cause[SampleReason.DISK] > by_cause.total() / 2:
        code, fetching = (
            FindingCode.DISK_WAIT,
            [r for r in fetching if r.cause == SampleReason.DISK],
        )
        message += f", and the workers wait for the disk on this line. {_READ_LESS}"
    else:
        message += _why_no_batch(evidence)
    location = worst((row.place, row.ns) for row in fetching)
    evidence.claim(rows)
    evidence.claimed_idle_ns += cost
    yield cost / scope.step_ns, Finding(code, *location, cost, None, message)


def _why_no_batch(evidence: Evidence) -> str:
    process = evidence.skeleton.process
    counts = {one.num_workers for one in process.loaders}
    has_spare_cores = not process.cores or max(counts, default=0) + 1 < process.cores
    if evidence.workers:
        more = ", or raise num_workers" * has_spare_cores
        said = ", and the DataLoader's workers spend their time mostly on this line."
        return f"{said} Make it cheaper{more}."
    if evidence.data_comes_from_workers:
        return ", although the workers have it ready. Send fewer or smaller tensors per batch."
    if counts and 0 not in counts:
        return " from the DataLoader's workers. The trace does not say what they do."
    more = ", or set num_workers" * (process.cores != 1)
    return f", which it makes itself, mostly on this line. Make it cheaper{more}."


def checkpoint(evidence: Evidence) -> Iterator[Ranked]:
    scope, units = evidence.scope, evidence.skeleton.units
    if not scope.loop or scope.index != MAIN_LOOP:
        return
    # One at the end of training is not to be done without.
    saves = np.flatnonzero(units.asides.stage == Stage.CHECKPOINT) + units.step_count
    timed, is_in_step = steps_like(evidence.run, scope), units.step_of(saves) != NONE
    if timed:
        is_in_step |= timed.times.index_of(units.start_ns[saves]) != NONE
    saves = saves[is_in_step]
    saves = saves[evidence.skeleton.times.index_of(units.start_ns[saves]) != NONE]
    total, whole = int(units.own_ns[saves].sum()), timed.times.ns if timed else scope.loop.steady.ns
    if total < max(0.1 * whole, _LEAST_SAMPLED_NS):
        return
    costs = evidence.run.result(CostsByPlace(), scope.process)
    if timed:
        costs = replace(
            costs, time=costs.time + evidence.run.result(SamplesByPlace(), scope.process)
        )
    message = (
        f"Saving checkpoints stops training {plural(len(saves), 'time')}, for "
        f"{duration(total / len(saves))} each. Save less often, or in the background, as "
        "torch.distributed.checkpoint.async_save does."
    )
    place = worst_of(
        costs, lambda row: row.stage == Stage.CHECKPOINT and row.thread == scope.thread
    )
    cost = total // (len(timed) if timed else int(scope.loop.is_counted.sum()))
    yield (
        total / (timed.own_ns.sum() if timed else scope.times.ns),
        Finding(FindingCode.CHECKPOINT, *place, cost, None, message),
    )
