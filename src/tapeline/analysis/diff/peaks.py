"""What changed in the memory that is alive at the peak."""

from typing import NamedTuple

import numpy as np

from tapeline.analysis.diff.breakdown import Members, group, ordered
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Breakdown, MemoryChange, Part
from tapeline.analysis.diff.timings import Piece, View
from tapeline.analysis.memory.heaps import Heap, heaps
from tapeline.analysis.scope import Scope
from tapeline.events import Column
from tapeline.events.sums import Sums
from tapeline.model.account.entries import part_name
from tapeline.model.whole import Whole

_LEAST_CHANGE = 0.001  # of the peak


class _Peak(NamedTuple):
    pieces: list[Piece]
    bytes: Column
    jitter: float  # how much one step's peak usually differs from the next one's


def compare_peaks(
    runs: tuple[Whole, Whole], scopes: tuple[Scope, Scope], matching: Matching
) -> Breakdown[MemoryChange] | None:
    """On the first device, by size, that both runs used; None if there is none."""
    old, new = (
        {heap.device: heap for heap in heaps(one) if heap.process == scope.process}
        for one, scope in zip(runs, scopes, strict=True)
    )
    # An accelerator's memory is the scarce one.
    devices = sorted((name for name in new if name in old), key=lambda name: name == "cpu")
    if not devices:
        return None
    # What grows from step to step would make the longer run look larger.
    steps = min(scope.count + _warm_up(scope) for scope in scopes)
    peaks = [
        _peak(*run, steps) for run in zip(scopes, (old[devices[0]], new[devices[0]]), strict=True)
    ]
    jitter = 3 * max(peak.jitter for peak in peaks)
    least = _LEAST_CHANGE * peaks[0].bytes.sum()

    def change(part: Part, members: Members) -> MemoryChange:
        before, after = (int(p.bytes[rows].sum()) for p, rows in zip(peaks, members, strict=True))
        margin = round(max(least, jitter))
        low, high = max(0, after - margin) - before, after - before + margin
        return MemoryChange(
            **vars(part),
            before_bytes=before,
            after_bytes=after,
            change_bytes=after - before,
            low_bytes=low,
            high_bytes=high,
            verdict="larger" if low > 0 else "smaller" if high < 0 else "noise",
        )

    groups = group([peak.pieces for peak in peaks], matching, f"peak on {devices[0]}")
    rows = {name: [change(*row) for row in table.items()] for name, table in groups.items()}
    return ordered(rows, matching, lambda row: row.change_bytes) if rows["total"] else None


def _warm_up(scope: Scope) -> int:
    return scope.series.warm_up if scope.series else 0


def _peak(scope: Scope, heap: Heap, steps: int) -> _Peak:
    """The highest past warm-up, within the first `steps` steps."""
    count = max(1, steps - _warm_up(scope))
    totals = heap.totals()
    firsts, lasts = (np.searchsorted(heap.made, times[:count]).tolist() for times in scope.extents)
    highest = [
        a + int(totals[a:b].argmax()) for a, b in zip(firsts, lasts, strict=True) if a < b
    ] or [heap.peak_index]
    index = highest[int(totals[highest].argmax())]
    jitter = float(np.median(np.abs(np.diff(totals[highest])))) if len(highest) > 1 else 0.0
    alive, events = heap.alive_after(index), heap.skeleton.events
    own = heap.skeleton.glossary.of_sites("own")[alive.site]
    keys = {"phase": alive.phase, "module": alive.module, "own": own, "label": alive.owner.clip(0)}
    sums = Sums(keys, bytes=alive.bytes)
    pieces = []
    for phase, module, own, label, _ in sums.rows():
        model, path = events.modules[module].name
        file, line = (events.frames[own].file, events.frames[own].line) if own else (None, None)
        name = events.labels[label].name if label else None
        pieces.append(
            Piece(
                View.STEP | View.CODE | View.OPERATOR,
                part_name(phase),
                model,
                path,
                file,
                line,
                name,
            )
        )
    return _Peak(pieces, sums["bytes"], jitter)
