"""Operators that fall back on a slow kernel where a fast one exists."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import (
    Evidence,
    Ranked,
    layer_of,
    worst,
)
from tapeline.events import NONE, Column, Label, nesting
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import short_name
from tapeline.model.account.entries import is_work
from tapeline.model.run import Reduction
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.units import duration

_MATH, _DROPOUT = "_scaled_dot_product_attention_math", ("dropout", "native_dropout")
_FUSED_ATTENTION = 1.2  # a fused kernel's time, over that of the fallback's products alone
_PLAIN_FLOAT32 = re.compile("sgemm|gemm_f32f32_f32f32.*ffma")
_HAS_NO_TF32 = re.compile("(volta|turing|maxwell)_|.*_(sm)?(5|6|7)\\d_")
_UNALIGNED = re.compile(r"(f16|bf16).*_align[124]\b|tensorop_s1688gemm.*_align[12]\b")
_TENSOR_CORES = 0.5  # of those kernels' time, the least that is expected to go


@dataclass(frozen=True)
class _TimeBySite(Reduction[Sums, Sums]):
    """Backward operators have their forward operator's site, so this is all of an attention."""

    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Sums:
        structure, spans, entries = window.structure, window.spans, window.account
        is_math = window.labels.each(_is_math)[spans.label]
        drops = window.labels.each(_is_dropout)[spans.label] & at(is_math, structure.parent)
        in_product = nesting.nearest(structure.bears_flops, structure.parent) != NONE
        work, marked = window.device_time, window.counted(is_math | drops)
        launcher = np.full(len(spans), NONE)
        launcher[structure.launches.work] = structure.launches.launcher
        sums = Sums(
            {
                "site": entries.site,
                "loop": window.units.steady_loop(entries.unit),
                "in_product": at(in_product, entries.span),
                "is_work": is_work(entries.reason),
            },
            ns=entries.ns,
        )
        host_ns, device_ns = sums["ns"] * sums["is_work"], work.of(spans.dur_ns)

        def rows(site: Column, loop: Column, on_device: bool, **values: Column) -> Sums:
            keys = {"site": site, "loop": loop, "on_device": np.full(len(site), on_device)}
            names = ("ns", "product_ns", "math", "drops")
            return Sums(keys, **dict.fromkeys(names, np.zeros(len(site), np.int64)) | values)

        device_product_ns = device_ns * at(in_product, launcher[work.row])
        site, marks = window.site, {"math": is_math[marked.row], "drops": drops[marked.row]}
        return (
            rows(
                sums["site"],
                sums["loop"],
                False,
                ns=host_ns,
                product_ns=host_ns * sums["in_product"],
            )
            + rows(site[work.row], work.loop, True, ns=device_ns, product_ns=device_product_ns)
            + rows(site[marked.row], marked.loop, False, **marks)
        )

    def finish(self, partial: Sums, skeleton: Skeleton) -> Sums:
        return partial


def attention_questions(skeleton: Skeleton) -> list[Reduction[Sums, Sums]]:
    return [_TimeBySite()] * bool(skeleton.events.labels.each(_is_math).any())


def _is_math(label: Label) -> bool:
    return short_name(label.name) == _MATH


def _is_dropout(label: Label) -> bool:
    return short_name(label.name) in _DROPOUT


def math_attention(evidence: Evidence) -> Iterator[Ranked]:
    scope = evidence.scope
    if evidence.is_distorted or not attention_questions(evidence.skeleton):
        return
    sums = evidence.run.result(_TimeBySite(), scope.process)
    is_in = (sums["loop"] == scope.index) | (scope.series is None)
    is_in &= np.isin(sums["site"], sums["site"][is_in & (sums["math"] > 0) & (sums["site"] != 0)])
    had_core = 1 if evidence.device else evidence.had_core
    has_dropout = sums["drops"][is_in].any()
    is_in &= sums["on_device"] == bool(evidence.device)
    spent, in_products = (
        sums[name][is_in].sum() * had_core / scope.count for name in ("ns", "product_ns")
    )
    places = evidence.by_place(sums["site"][is_in], sums["ns"][is_in])
    rows = [row for row in evidence.left if row.place in places]
    # Another finding may have a part of it, such as what is computed again.
    there = evidence.each(row for row in evidence.costs.time if row.place in places) * had_core
    unclaimed = min(1, evidence.each(rows) / there) if there else 1
    if not evidence.matters(cost := (spent - _FUSED_ATTENTION * in_products) * unclaimed, 0.15):
        return
    remedy = (
        "Remove any sdpa_kernel() that asks for it, and give it inputs of four dimensions and a "
        "mask that needs no gradient."
    )
    if has_dropout and not evidence.device:
        remedy = "On a CPU the fused kernel has no dropout, so set attention's dropout to 0."
    message = (
        f"Attention takes {duration(spent)} {evidence.each_step} on its math fallback, which "
        f"stores every score. {remedy}"
    )
    evidence.claim(rows)
    yield evidence.compute_finding(FindingCode.SLOW_PATH, worst(places.items()), cost, message)


def plain_products(evidence: Evidence) -> Iterator[Ranked]:
    """Known by the names of cuBLAS's and CUTLASS's kernels."""
    if not (device := evidence.device):
        return
    work, labels = device.work.take(device.is_counted), evidence.events.labels
    names = {one: labels[one].name for one in np.unique(work.label).tolist()}
    for pattern in (_PLAIN_FLOAT32, _UNALIGNED):
        slow = work.take(np.isin(work.label, [one for one in names if pattern.search(names[one])]))
        spent = slow.dur_ns.sum() / device.count
        # A device that waits for its host would only wait longer.
        cost = (
            spent * _TENSOR_CORES * device.busy.within(device.times).sum() / max(1, device.times.ns)
        )
        if not evidence.matters(cost, 0.1):
            continue
        launcher = labels[int(np.bincount(slow.launcher.clip(0), slow.dur_ns).argmax())]
        if pattern is _UNALIGNED:
            shapes = " and ".join(
                "x".join(map(str, one))
                for one in json.loads(launcher.shapes or "[]")
                if len(one) > 1
            )
            what = "Products whose shapes miss the tensor cores' fast kernels"
            remedy = (
                f"The most is in {shapes}. " * bool(shapes) + "Pad each size to a multiple of 8."
            )
        else:
            what, remedy = "float32 products that use no tensor cores", "Use torch.autocast"
            has_tf32 = not _HAS_NO_TF32.match(names[int(np.bincount(slow.label).argmax())])
            remedy += ', or call torch.set_float32_matmul_precision("high").' if has_tf32 else "."
        places = evidence.by_place(slow.site, slow.dur_ns)
        message = f"{what} take {duration(spent)} on the device {evidence.each_step}. {remedy}"
        yield evidence.compute_finding(
            FindingCode.SLOW_PATH, worst(places.items()), cost, message, layer_of(places)
        )
