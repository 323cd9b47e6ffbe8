"""Graphs that autograd builds for nothing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding, Ranked
from tapeline.analysis.memory.heaps import Peak, heaps_in
from tapeline.analysis.time.modules import full_name
from tapeline.events import NONE, Column, nesting
from tapeline.events.nesting import at
from tapeline.model.blocks import Blocks
from tapeline.model.calls import ModelCalls
from tapeline.model.glossary import Line
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.units import MAIN_LOOP
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Role
from tapeline.units import plural, size

_NODE_NS = 2000  # to make one and to free it
_FRESH_BYTE_NS = 0.4  # the kernel clears each page that a process touches for the first time
_LEAST_BYTES = 1 << 20
_WORKING_SET = 3  # of the largest tensors, which are alive at once with no graph too


@dataclass(frozen=True)
class _PeakWithoutGraph(Reduction[int, int]):
    """A device's peak, were the tensors that are made beneath one line not kept."""

    device: str
    line: Line
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> int:
        for heap in heaps_in(window):
            if heap.device == self.device:
                return heap.peak_without(_beneath(window.skeleton, heap.blocks, self.line))
        return 0

    def merge(self, earlier: int, later: int) -> int:
        return max(earlier, later)

    def finish(self, partial: int, skeleton: Skeleton) -> int:
        return partial


def _beneath(skeleton: Skeleton, blocks: Blocks, line: Line) -> Column:
    """Made by the calls that no backward pass uses, or just after them on their line."""
    glossary, calls = skeleton.glossary, skeleton.calls
    is_beneath = np.array([line in where.through for where in glossary.places])
    is_used = at(calls.is_trained, calls.start_ns.searchsorted(blocks.made_ns, "right") - 1, True)
    is_made = is_beneath[glossary.place_of_site[blocks.stack]] & (blocks.role != Role.PARAMETER)
    return np.logical_and(is_made & ~is_used, blocks.phase <= Phase.FORWARD)


def needless_grad(run: Run, skeleton: Skeleton, peak: Peak | None) -> Iterator[tuple[Ranked, Line]]:
    """`peak` is the process's highest. Each finding comes with the line of the calls."""
    calls = skeleton.calls
    calls = calls.take((calls.nodes > 0) & (skeleton.times.index_of(calls.start_ns) != NONE))
    # The backward pass of the last calls may not have been recorded, or be yet to come.
    if skeleton.process.gaps or not skeleton.process.complete:
        last_ns = skeleton.backward_passes.start.max(initial=0)
        calls = (
            calls.take(calls.start_ns < last_ns)
            if last_ns or not any(calls.in_eval_mode)
            else calls
        )
    rows_at = defaultdict(list)
    for site, rows in nesting.rows_by(calls.site).items():
        if 2 * (~calls.is_trained[rows]).sum() > len(rows) > 2:
            rows_at[run.glossary.place(site).line].append(rows[~calls.is_trained[rows]])
    for line, some in rows_at.items():
        if line and (
            ranked := _finding(run, skeleton, peak, line, calls.take(np.concatenate(some)))
        ):
            yield ranked, line


def _finding(
    run: Run, skeleton: Skeleton, peak: Peak | None, line: Line, calls: ModelCalls
) -> Ranked | None:
    units, saved_bytes, of_peak = skeleton.units, 0, 0.0
    if peak and len(held := peak.alive.bytes[_beneath(skeleton, peak.alive, line)]):
        working = int(np.sort(held)[-_WORKING_SET:].sum())
        lower = run.result(_PeakWithoutGraph(peak.device, line), peak.process)
        saved_bytes = max(0, peak.bytes - max(lower, peak.bytes - int(held.sum()) + working))
        of_peak = saved_bytes / peak.bytes
    saved_ns = int(calls.nodes.sum()) * _NODE_NS
    whole_ns = sum(int(units.own_ns[one.units].sum()) for one in units.series)
    of_time = saved_ns / max(1, whole_ns, saved_ns)
    in_memory = saved_bytes >= _LEAST_BYTES and of_peak >= 0.15
    if not in_memory and not (of_time >= 0.1 and saved_ns >= 5_000_000):
        return None
    name = full_name(run.events.modules[calls.module[0]])
    kept = f", and it keeps {size(saved_bytes)} alive at the peak" if in_memory and peak else ""
    message = (
        f"{name} builds a graph for gradients in {plural(len(calls), 'call')} here. No backward "
        f"pass uses that{kept}. Call it under torch.no_grad() or torch.inference_mode()."
    )
    steps = max(1, len(units.series[MAIN_LOOP].units) if units.series else 1)
    if peak and peak.device == "cpu":
        saved_ns += round(saved_bytes * _FRESH_BYTE_NS)
    cost_ns, cost_bytes = (
        min(saved_ns, whole_ns or saved_ns) // steps,
        saved_bytes * in_memory or None,
    )
    return max(of_peak * in_memory, of_time), Finding(
        FindingCode.NEEDLESS_GRAD, line.file, line.line, cost_ns, cost_bytes, message
    )
