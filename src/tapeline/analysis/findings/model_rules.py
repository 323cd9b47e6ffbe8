"""A model or an optimizer that does its work in a slow way."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Evidence, Ranked, worst
from tapeline.analysis.time.modules import (
    classes_of,
    display_name,
    parent_path,
    ranked_ns,
    time_by_module,
)
from tapeline.events import NONE
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait, optimizer_class, short_name
from tapeline.model.account.entries import Part, Reason
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.window import Need, Window
from tapeline.units import duration

# Optimizers that have a fused step: an operator of the step that goes tensor by tensor, one of the
# step that takes lists, and the share of the former's time that fusing saves on a CPU.
_FUSABLE = {
    "Adam": ("addcdiv_", "_foreach_addcdiv_", 0.75),
    "AdamW": ("addcdiv_", "_foreach_addcdiv_", 0.75),
    "Adagrad": ("addcdiv_", "_foreach_addcdiv_", 0.6),
    "SGD": ("mul_", "_foreach_mul_", 0.4),
}
_HAVE_LISTS = (*_FUSABLE, "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_FUSED_LISTS = 0.5  # the same for the step that takes lists, on a device


@dataclass(frozen=True)
class OptimizerOperators(Reduction[Sums, dict[str, set[str]]]):
    """For each class of optimizer, the names of the operators that its steps call."""

    needs = Need.NOTHING

    def reduce(self, window: Window) -> Sums:
        structure, label = window.structure, window.spans.label
        is_step = at(structure.with_trait(Trait.OPTIMIZER_STEP), structure.parent)
        rows = np.flatnonzero(is_step & structure.is_operator & (window.phase == Phase.OPTIMIZER))
        return Sums({"step": label[structure.parent[rows]], "operator": label[rows]})

    def finish(self, partial: Sums, skeleton: Skeleton) -> dict[str, set[str]]:
        labels, found = skeleton.events.labels, defaultdict(set)
        for step, operator in partial.rows():
            found[optimizer_class(labels[step].name)].add(short_name(labels[operator].name))
        return found


def slow_optimizer(evidence: Evidence) -> Iterator[Ranked]:
    scope, device = evidence.scope, evidence.device
    steps = evidence.skeleton.landmarks.marks(Landmark.OPTIMIZER_STEP)
    steps = steps.take(scope.times.index_of(steps.start_ns) != NONE)
    if evidence.is_distorted or not len(steps):
        return
    label = np.bincount(steps.label, steps.end_ns - steps.start_ns).argmax()
    name = optimizer_class(evidence.events.labels[label].name)
    one_by_one, by_lists, gain = _FUSABLE.get(name, ("", "", 0))
    called = evidence.run.result(OptimizerOperators(), scope.process).get(name, set())
    is_listed = any(one.startswith(("_foreach_", "_fused_")) for one in called)
    steps = steps.take(steps.label == label)
    lines = {evidence.run.glossary.place(one).line for one in np.unique(steps.stack).tolist()}
    rows = [
        row for row in evidence.left if row.part == Part.OPTIMIZER and row.real_place.line in lines
    ]
    spent = min(evidence.each(rows), (steps.end_ns - steps.start_ns).sum() / scope.count)
    if one_by_one in called or by_lists in called:
        remedy, gain = "Pass fused=True", _FUSED_LISTS if device and is_listed else gain
    elif device and called and not is_listed and name in _HAVE_LISTS:
        remedy, gain = "Pass foreach=True", _FUSED_LISTS
    else:
        return
    cost = evidence.exposed(spent * gain)
    if device:
        work = device.work.take(device.is_counted & (device.work.phase == Phase.OPTIMIZER))
        spent = max(spent, on_device := work.dur_ns.sum() / device.count)
        cost = max(cost, on_device * gain)
    if evidence.matters(cost, 0.25):
        how = (
            "makes several passes over its tensors" if is_listed else "updates one tensor at a time"
        )
        message = (
            f"{name} takes {duration(spent)} {evidence.each_step}, since it {how}. "
            f"{remedy} where it is made."
        )
        location = worst((row.real_place, row.ns) for row in rows)
        yield evidence.host_finding(FindingCode.SLOW_OPTIMIZER, location, rows, cost, message)


def recomputation(evidence: Evidence) -> Iterator[Ranked]:
    rows = [row for row in evidence.left if row.is_recomputed]
    spent, glossary = evidence.each(rows), evidence.run.glossary
    if not rows:
        return
    cost = evidence.exposed(spent)
    if device := evidence.device:
        work = device.work.take(device.is_counted & (device.work.phase == Phase.BACKWARD))
        again = glossary.of_sites("is_recomputed")[work.stack]
        cost = spent = max(cost, work.dur_ns[again].sum() / device.count)
    if evidence.matters(cost, 0.15):
        # Where the forward pass enters a checkpoint.
        sites = glossary.sites
        entered = Counter(
            glossary.place(frame.caller)
            for frame, site in zip(evidence.events.frames, sites, strict=True)
            if site.in_checkpoint and not (site.in_backward or sites[frame.caller].in_checkpoint)
        )
        message = (
            f"Activation checkpointing runs forward passes again, for {duration(spent)} "
            f"{evidence.each_step}. If there is memory to spare, checkpoint fewer blocks, or none."
        )
        yield evidence.host_finding(
            FindingCode.RECOMPUTATION, worst(entered.items()), rows, cost, message
        )


def hot_module(evidence: Evidence) -> Iterator[Ranked]:
    # Compiling and collecting have findings of their own, wherever they happen to fall.
    left = (r for r in evidence.left if r.reason not in (Reason.COMPILE, Reason.GARBAGE_COLLECTION))
    costs = replace(evidence.costs, time=list(left))
    modules = time_by_module(costs, evidence.events.modules)
    has_threads = evidence.skeleton.lead != NONE
    if not (modules and has_threads and evidence.events.sees_operators(evidence.scope.thread)):
        return  # samples alone cannot tell a slow layer from a large one
    # On the host, a layer that waits for the device would take the blame for all before it.
    time_of = ranked_ns(modules)
    on_device = any(row.device_ns for row in modules)
    families = defaultdict(list)
    for row in modules:
        families[row.model, parent_path(row.module), row.depth, row.class_name].append(row)
    parents = {(row.model, parent_path(row.module)) for row in modules}
    named, classes = list[str](), classes_of(evidence.events.modules)
    for row in modules:
        family = families[row.model, parent_path(row.module), row.depth, row.class_name]
        # Repeats of one block should cost alike. An input layer or a head need not.
        is_repeat = row.module[-1:].isdigit() or (row.model, row.module) in parents
        is_repeat |= classes.get((row.model, parent_path(row.module))) == "ModuleDict"
        # Of three bare layers in a row, two are the input layer and the head.
        is_bare = (row.model, row.module) not in parents and row.module[-1:].isdigit()
        is_bare &= classes.get((row.model, parent_path(row.module))) == "Sequential"
        is_repeat &= len(family) >= 3 + is_bare
        if not is_repeat or f"{row.model}:{row.module}".startswith(tuple(named)):
            continue
        peers = [peer for peer in family if peer is not row]
        usual = statistics.median(map(time_of, peers))
        work = sorted(peer.flops or 0 for peer in peers)
        if work[len(work) // 2] > 2 * work[(len(work) - 1) // 4]:
            continue
        if evidence.is_starved and (row.flops or 0) <= 2 * work[len(work) // 2]:
            continue
        if time_of(row) < 3 * usual or not evidence.matters(time_of(row) - usual, 0.2):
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
