"""Why a device waits. Each rule is one function, and yields nothing for a healthy program."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tapeline.analysis.device.work import Stalls
from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import (
    Evidence,
    Finding,
    Ranked,
    costliest,
    layer_of,
    location_of,
    worst,
)
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait, has_trait, plain_name
from tapeline.model.glossary import Place
from tapeline.units import duration, place, plural, share

# A longer gap is not the cost of calling one operator, even under a profiler.
_LONGEST_LAUNCH_NS = 1_000_000
_LEAST_NS = 1_000_000  # over all steps


def device_idle(evidence: Evidence) -> Iterator[Ranked]:
    if not (device := evidence.device):
        return
    starved = device.starved
    gaps = starved.take(starved.end - starved.start > _LONGEST_LAUNCH_NS)
    if not _is_worth_saying(evidence, cost := _unclaimed(evidence, gaps.ns), 0.2):
        return
    activities, places = evidence.host_before(gaps)
    doing = ", ".join(
        f"{plain_name(name)} ({duration(ns / device.count)})"
        for name, ns in activities.most_common(3)
        if ns * 10 >= max(activities.values())
    )
    message = (
        f"The device has nothing to do for {duration(gaps.ns / device.count)} {evidence.each_step}"
        f", in pauses of up to {duration((gaps.end - gaps.start).max())}. "
        + f"Meanwhile the host is in {doing}. " * bool(doing)
        + "Shorten that, or do it while the device works."
        + " The trace has no steps, so this may be set-up." * (not device.has_steps)
    )
    yield _finding(evidence, FindingCode.DEVICE_IDLE, places, cost, message)


def launch_bound(evidence: Evidence) -> Iterator[Ranked]:
    if not (device := evidence.device):
        return
    starved = device.starved
    gaps = starved.take(starved.end - starved.start <= _LONGEST_LAUNCH_NS)
    # What a wait for the device brought about has the simpler remedy.
    cost = _unclaimed(evidence, gaps.ns)
    if not _is_worth_saying(evidence, min(cost, gaps.ns - evidence.stalled_idle_ns), 0.25):
        return
    lengths = device.work.dur_ns[device.is_counted]
    message = (
        f"The host launches {plural(round(len(lengths) / device.count), 'kernel')} "
        f"{evidence.each_step}, and the typical one takes {duration(np.median(lengths))}. The "
        f"device waits for the next {share(gaps.ns, device.times.ns)} of the time. Use larger "
        "batches, fused operators, torch.compile or CUDA graphs."
    )
    places = evidence.host_before(gaps).by_place
    yield _finding(evidence, FindingCode.LAUNCH_BOUND, places, cost, message)


def host_sync(evidence: Evidence) -> Iterator[Ranked]:
    if not (device := evidence.device):
        return
    stalls = evidence.stalls.take(~evidence.stalls.is_pageable)
    cost = _unclaimed(evidence, _idle_from(evidence, stalls))
    if not _is_worth_saying(evidence, cost, 0.05):
        return
    waited = stalls.end_ns - stalls.start_ns
    places = evidence.by_place(stalls.site, waited)
    first, *others = costliest(places.items()) or [(None, None)]
    names: Counter[str] = Counter()
    for site, label, ns in Sums({"site": stalls.site, "label": stalls.owner}, ns=waited).rows():
        if location_of(evidence.run.glossary.place(site)) == first:
            names[evidence.events.labels[label].name] += ns
    name = max(names, key=names.__getitem__, default="A call")
    calls = len(np.unique(stalls.owner_ns)) / device.count
    how_often = f" ({plural(round(calls), 'wait')})" * (calls >= 1.5)
    message = (
        f"{plain_name(name)} makes the host wait for the device, for "
        f"{duration(waited.sum() / device.count)} {evidence.each_step}{how_often}, and the device "
        f"then runs out of work. {_advice(name)}"
    )
    if others:
        message += f" The host also waits at {', '.join(place(*one) for one in others[:3])}."
    yield _finding(evidence, FindingCode.HOST_SYNC, places, cost, message)


def _advice(name: str) -> str:
    if "synchronize" in name.lower():
        return "Synchronize only to take a time, and not in every step."
    if has_trait(name, Trait.COPIES):
        return "Copy less often, or with pinned memory and non_blocking=True."
    if has_trait(name, Trait.SHAPED_BY_DATA):
        return "The result's shape depends on the data: use torch.where, or multiply by the mask."
    return "Keep the value on the device, and read it later or less often."


def pageable_copy(evidence: Evidence) -> Iterator[Ranked]:
    if not (device := evidence.device):
        return
    labels, label = evidence.events.labels, device.work.label
    is_copy = labels.have(Trait.PAGEABLE_COPY)[label]
    counted = is_copy & device.is_counted
    stalls = evidence.stalls.take(evidence.stalls.is_pageable)
    waited = stalls.end_ns - stalls.start_ns
    idle_ns = _idle_from(evidence, stalls)
    exposed_ns = device.covered(is_copy).without(device.covered(~is_copy)).ns
    # The host waits through the copy too, and cannot gain more time than it loses.
    cost = min(idle_ns + exposed_ns, max(int(waited.sum()), exposed_ns))
    if not counted.any() or not _is_worth_saying(evidence, cost, 0.05):
        return
    lengths = device.work.dur_ns[counted]
    places = evidence.by_place(device.work.site[counted], lengths)
    places.update(evidence.by_place(stalls.site, waited))
    is_upload = labels.have(Trait.UPLOAD)[label[counted]]
    if lengths[is_upload].sum() >= lengths[~is_upload].sum() or idle_ns > exposed_ns:
        loaders = evidence.skeleton.process.loaders
        way, advice = "from", "Pin it (pin_memory=True in a DataLoader)"
        if loaders and all(one.pin_memory for one in loaders):
            advice = "The DataLoader pins its batches, but not this tensor. Call its pin_memory()"
    else:
        way, advice = "to", "Copy into a pinned tensor"
    held = f", and hold the host up for {duration(waited.sum() / device.count)}" * bool(len(waited))
    message = (
        f"Copies {way} pageable memory take {duration(lengths.sum() / device.count)} "
        f"{evidence.each_step}{held}. {advice}, and pass non_blocking=True."
    )
    yield _finding(evidence, FindingCode.PAGEABLE_COPY, places, cost, message)


def _unclaimed(evidence: Evidence, idle_ns: int) -> int:
    """As much of this idle time as no finding has promised to fill."""
    device = evidence.device
    assert device
    return min(idle_ns, max(0, round(device.starved.ns - evidence.claimed_idle_ns * device.count)))


def _idle_from(evidence: Evidence, stalls: Stalls) -> int:
    """These waits' share of the idle time that all waits cause."""
    whole = int((evidence.stalls.end_ns - evidence.stalls.start_ns).sum())
    return evidence.stalled_idle_ns * int((stalls.end_ns - stalls.start_ns).sum()) // max(whole, 1)


def _is_worth_saying(evidence: Evidence, ns: int, least_share: float) -> bool:
    return ns >= max(_LEAST_NS, least_share * evidence.step_ns * evidence.scope.count)


def _finding(
    evidence: Evidence,
    code: FindingCode,
    places: Counter[Place],
    ns: int,
    message: str,
) -> Ranked:
    device = evidence.device
    assert device
    where = worst(places.items())
    evidence.claimed_idle_ns += ns / device.count
    finding = Finding(code, *where, ns // device.count, None, message, *layer_of(places))
    return ns / max(device.times.ns, 1), finding
