"""Steps that are slow now and then."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import (
    Evidence,
    Finding,
    Location,
    Ranked,
    location_of,
    worst,
)
from tapeline.analysis.scope import loop_scopes
from tapeline.analysis.time.cores import starved_of
from tapeline.analysis.time.costs import TimeCost, costs_of
from tapeline.analysis.time.step_parts import parts_in
from tapeline.model.account.entries import PARTS
from tapeline.model.selection import Selection
from tapeline.model.units import MAIN_LOOP
from tapeline.units import duration, plural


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
    if not scope.series or not scope.loop or scope.count < 5 or evidence.is_starved:
        return
    # A host that runs ahead has one long step whenever it waits, although the device's are alike.
    lengths = device.steps if device and device.steps is not None else scope.lengths
    usual = np.median(lengths)
    spread = np.median(np.abs(lengths - usual))
    excess = np.where(
        lengths > usual + max(1.5 * usual, 8 * spread, 20_000_000), lengths - usual, 0
    )
    if (starved := starved_of(evidence.run, scope.loop)) is not None:
        starved = starved[scope.loop.steps.start.searchsorted(scope.extents.start)][: len(excess)]
        excess[starved > excess / 4] = 0
    if not evidence.matters(excess.sum() / scope.count, 0.1):
        return
    slowest, parts = int(excess.argmax()), parts_in(evidence.run, scope)
    extra = {part: parts[part][slowest] - np.median(parts[part]) for part in PARTS}
    part = max(extra, key=extra.__getitem__)
    count = int(np.count_nonzero(excess))
    number = evidence.skeleton.units.number[scope.series.units[slowest]]
    location, is_occasional, is_claimed = _cause(evidence, number, count)
    # A wait for other ranks is their doing, and not this line's.
    if is_claimed or part == "comm" or (part == "data" and evidence.workers):
        return
    advice = " Do that work less often, or beside the loop." * (is_occasional and part != "data")
    loaders = evidence.skeleton.process.loaders
    restarts = any(one.num_workers and not one.persistent_workers for one in loaders)
    if part == "data" and (restarts or (evidence.data_comes_from_workers and not loaders)):
        advice = " If that is at the start of each epoch, set persistent_workers=True."
    # The same work that is slower once may be the machine's doing.
    if not advice and not evidence.matters(excess.sum() / scope.count, 0.25):
        return
    others = f" ({plural(count, 'step')} are slow)" * (count > 1)
    where = "outside the phases" if part == "other" else f"in {part}"
    message = (
        f"Step {number} took {duration(lengths[slowest])}, and a usual one {duration(usual)}"
        f"{others}. It spent {duration(extra[part])} more {where}, most on this line.{advice}"
    )
    yield (
        excess.sum() / lengths.sum(),
        Finding(FindingCode.SLOW_STEP, *location, int(excess.sum() / scope.count), None, message),
    )


def _cause(evidence: Evidence, number: int, slow_steps: int) -> tuple[Location, bool, bool]:
    """Where one step lost its time, whether only slow steps go there, and if a finding has it."""
    scope = evidence.scope
    one_step = evidence.run.only(Selection(str(number), processes=[scope.process]))
    alone = next(
        s for s in loop_scopes(one_step.skeleton(scope.process)) if s.thread == scope.thread
    )
    rows = costs_of(one_step, alone).time
    # Its own time, less the mean of the other steps'.
    in_it = [(row.place, row.ns * scope.count) for row in rows]
    location = worst([*in_it, *((row.place, -row.ns) for row in evidence.costs.time)])

    def there(some: list[TimeCost]) -> int:
        return sum(row.ns for row in some if location_of(row.place) == location)

    here, everywhere = there(rows), there(evidence.costs.time)
    calls = [
        sum(t.operators for p, t in c.by_place.items() if location_of(p) == location)
        for c in (costs_of(one_step, alone), evidence.costs)
    ]
    has_more_work = calls[0] * scope.count > 2 * calls[1] or not calls[1]
    is_occasional = has_more_work and everywhere < 2 * here * slow_steps
    return location, is_occasional, everywhere - there(evidence.left) > here / 2
