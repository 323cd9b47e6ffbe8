"""Steps that are slow now and then."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import (
    STARVED,
    Evidence,
    Finding,
    Location,
    Ranked,
    location_of,
    worst,
)
from tapeline.analysis.scope import loop_scopes
from tapeline.analysis.time.cores import starved_in
from tapeline.analysis.time.costs import TimeCost, costs_of
from tapeline.analysis.time.kinds import own_ns
from tapeline.analysis.time.step_parts import parts_in
from tapeline.analysis.time.timed import Lengths, SamplesByPlace, lengths_like
from tapeline.events import NONE
from tapeline.model.account.entries import PARTS, Part
from tapeline.model.all_steps import AllSteps, are_slow
from tapeline.model.selection import Selection
from tapeline.model.units import MAIN_LOOP, Loop
from tapeline.schema.layout import SampleReason
from tapeline.units import duration, plural

_LEAST_STEPS = 5
_WAITS = (SampleReason.LOCK, SampleReason.AUTOGRAD, SampleReason.NETWORK)  # as in a collective


def recompile(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    if scope.index > MAIN_LOOP:
        return  # it is about the whole process
    again = evidence.skeleton.compilations(only_again=True)
    lengths = again.end_ns - again.start_ns
    count, total = len(again), int(lengths.sum())
    steps = int(evidence.skeleton.all_steps(scope.loop).is_kept.sum()) if scope.loop else 1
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


class _Cause(NamedTuple):
    """Of one slow step."""

    location: Location  # where it lost its time
    part: str | None  # if that is known
    extra_ns: float  # in that part, or else on that line
    is_occasional: bool  # only slow steps go there
    is_claimed: bool  # another finding has it


def slow_step(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    if not scope.series or not scope.loop:
        return
    steps, lengths, unit = _lengths(evidence, scope.loop)
    starved = starved_in(evidence.run, scope.loop, steps)
    is_starved = evidence.is_starved
    if len(steps) > scope.count:  # the few steps in full say little of that
        is_starved = starved.clip(0).sum() >= STARVED * steps.times.ns
    if len(steps) < _LEAST_STEPS or not len(lengths) or is_starved:
        return
    usual = np.median(lengths)
    excess = np.where(are_slow(lengths), lengths - usual, 0)
    excess[starved[: len(excess)] > excess / 4] = 0
    each_ns = excess.sum() / len(steps)
    if not evidence.matters(each_ns, 0.1, len(steps)):
        return
    slowest, count = int(excess.argmax()), int(np.count_nonzero(excess))
    if unit[slowest] == NONE:
        cause = _cause_by_samples(evidence, steps, slowest, count, each_ns)
    else:
        cause = _cause(
            evidence, int(unit[slowest]), int(np.count_nonzero(excess[unit[: len(excess)] != NONE]))
        )
    part = cause.part
    # A wait for other ranks is their doing, and not this line's.
    if cause.is_claimed or part == "comm" or (part == "data" and evidence.workers):
        return
    advice = " Do that work less often, or beside the loop." * (
        cause.is_occasional and part != "data"
    )
    loaders = evidence.skeleton.process.loaders
    restarts = any(one.num_workers and not one.persistent_workers for one in loaders)
    if part == "data" and (restarts or (evidence.data_comes_from_workers and not loaders)):
        advice = " If that is at the start of each epoch, set persistent_workers=True."
    # The same work that is slower once may be the machine's doing.
    if not advice and not evidence.matters(each_ns, 0.25, len(steps)):
        return
    others = f" ({plural(count, 'step')} are slow)" * (count > 1)
    where = {"other": "outside the phases, most "}.get(part or "", f"in {part}, most " * bool(part))
    spent = f" It spent {duration(cause.extra_ns)} more {where}on this line." * bool(
        cause.extra_ns > 0
    )
    message = (
        f"Step {steps.number[slowest]} took {duration(lengths[slowest])}, and a usual one "
        f"{duration(usual)}{others}.{spent}{advice}"
    )
    finding = Finding(FindingCode.SLOW_STEP, *cause.location, int(each_ns), None, message)
    yield excess.sum() / lengths.sum(), finding


def _lengths(evidence: Evidence, loop: Loop) -> Lengths:
    """A host that runs ahead has one long step whenever it waits, although the device's are alike.

    There may be no length for the last steps, if the recording stopped while the device was behind.
    """
    run, scope, device = evidence.run, evidence.scope, evidence.device
    on_device = device.steps if device else None
    if every := lengths_like(run, scope, own_ns(run, scope)):
        if on_device is None or not len(on_device):
            return every
        # The device needs about as long for each as for those in full, and so ends none sooner.
        queued_ns = np.arange(1, len(every.ns) + 1) * min(np.median(on_device), every.ns.mean())
        behind_ns = np.maximum.accumulate((np.cumsum(every.ns) - queued_ns).clip(0))
        return every._replace(ns=np.diff(queued_ns + behind_ns, prepend=0))
    steps = evidence.skeleton.all_steps(loop)
    steps = steps.take(steps.start_ns.searchsorted(scope.extents.start))
    return Lengths(steps, scope.lengths if on_device is None else on_device, np.arange(scope.count))


def _cause_by_samples(
    evidence: Evidence, steps: AllSteps, slowest: int, slow_steps: int, each_ns: float
) -> _Cause:
    run, scope = evidence.run, evidence.scope
    between = int(steps.start_ns[slowest]), int(steps.end_ns[slowest])
    run.gather(scope.process, SamplesByPlace(between), SamplesByPlace())
    stage = scope.series and scope.series.sort.stage
    its, everyones = (
        [
            row
            for row in run.result(one, scope.process)
            if (row.thread, row.stage) == (scope.thread, stage)
        ]
        for one in (SamplesByPlace(between), SamplesByPlace())
    )
    in_it = [(row.place, row.ns * len(steps)) for row in its]
    location = (
        worst([*in_it, *((row.place, -row.ns) for row in everyones)]) if its else (None, None)
    )
    rows = [row for row in its if location_of(row.place) == location]
    here, everywhere = _at(location, rows), _at(location, everyones)
    part = None
    if 2 * sum(row.ns for row in rows if row.part == Part.DATA) > here:
        part = "data"
    elif len(evidence.skeleton.log.calls):
        may_wait = (row.ns for row in rows if row.cause in _WAITS or row.library == "torch")
        part = "comm" if 2 * sum(may_wait) > here else None
    claimed_ns = (_at(location, evidence.costs.time) - _at(location, evidence.left)) / scope.count
    usual_ns = max(0, everywhere - here * slow_steps) / len(steps)
    return _Cause(
        location,
        part,
        here - usual_ns,
        is_occasional=everywhere < 2 * here * slow_steps,
        is_claimed=claimed_ns > usual_ns + each_ns / 2,
    )


def _at(location: Location, rows: list[TimeCost]) -> int:
    return sum(row.ns for row in rows if location_of(row.place) == location)


def _cause(evidence: Evidence, unit: int, slow_steps: int) -> _Cause:
    """`unit` is among the scope's, as are the slow steps."""
    scope, parts = evidence.scope, parts_in(evidence.run, evidence.scope)
    assert scope.series
    extra = {part: parts[part][unit] - np.median(parts[part]) for part in PARTS}
    part = max(extra, key=extra.__getitem__)
    number = evidence.skeleton.units.number[scope.series.units[unit]]
    one_step = evidence.run.only(Selection(str(number), processes=[scope.process]))
    alone = next(
        s for s in loop_scopes(one_step.skeleton(scope.process)) if s.thread == scope.thread
    )
    rows = costs_of(one_step, alone).time
    # Its own time, less the mean of the other steps'.
    in_it = [(row.place, row.ns * scope.count) for row in rows]
    location = worst([*in_it, *((row.place, -row.ns) for row in evidence.costs.time)])
    here, everywhere = _at(location, rows), _at(location, evidence.costs.time)
    calls = [
        sum(t.operators for p, t in c.by_place.items() if location_of(p) == location)
        for c in (costs_of(one_step, alone), evidence.costs)
    ]
    has_more_work = calls[0] * scope.count > 2 * calls[1] or not calls[1]
    is_occasional = has_more_work and everywhere < 2 * here * slow_steps
    is_claimed = everywhere - _at(location, evidence.left) > here / 2
    return _Cause(location, part, float(extra[part]), is_occasional, is_claimed)
