"""What changed in the memory that is alive at the peak."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.diff.breakdown import Members, group, ordered
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Breakdown, MemoryChange, Part
from tapeline.analysis.diff.timings import Piece, View
from tapeline.analysis.memory.heaps import Peak, Peaks, heaps_in
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.events.sums import Sums
from tapeline.model.account.entries import part_name
from tapeline.model.blocks import Blocks
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window

_LEAST_CHANGE = 0.001  # of the peak


class _Peak(NamedTuple):
    pieces: list[Piece]
    bytes: Column
    jitter: float  # how much one step's peak usually differs from the next one's


class _Highest(NamedTuple):
    """Of one device. A step that lies in several windows is there once for each."""

    steps: Column
    bytes: Column
    alive: Blocks  # at the first of the highest


@dataclass(frozen=True)
class StepPeaks(Reduction[dict[str, _Highest], dict[str, _Highest]]):
    """The most that an allocation led to, in each of a scope's first steps that has one."""

    scope: Scope
    count: int
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> dict[str, _Highest]:
        found = {}
        for heap in heaps_in(window):
            steps, rows, totals = heap.highest(self.scope.extents.take(slice(self.count)))
            if len(steps):
                found[heap.device] = _Highest(
                    steps, totals, heap.alive_after(rows[totals.argmax()])
                )
        return found

    def merge(
        self, earlier: dict[str, _Highest], later: dict[str, _Highest]
    ) -> dict[str, _Highest]:
        found = earlier | later
        for device in earlier.keys() & later.keys():
            a, b = earlier[device], later[device]
            alive = a.alive if a.bytes.max() >= b.bytes.max() else b.alive
            found[device] = _Highest(
                np.append(a.steps, b.steps), np.append(a.bytes, b.bytes), alive
            )
        return found

    def finish(self, partial: dict[str, _Highest], skeleton: Skeleton) -> dict[str, _Highest]:
        return partial


def step_peaks(scopes: tuple[Scope, Scope]) -> list[StepPeaks]:
    """Of as many steps in both: what grows with each would make the longer run look larger."""
    steps = min(scope.count + _warm_up(scope) for scope in scopes)
    return [StepPeaks(scope, max(1, steps - _warm_up(scope))) for scope in scopes]


def compare_peaks(
    runs: tuple[Run, Run], scopes: tuple[Scope, Scope], matching: Matching
) -> Breakdown[MemoryChange] | None:
    """On the first device, by size, that both runs used; None if there is none."""
    old, new = (
        {peak.device: peak for peak in run.result(Peaks(), scope.process)}
        for run, scope in zip(runs, scopes, strict=True)
    )
    # An accelerator's memory is the scarce one.
    devices = sorted(new.keys() & old, key=lambda name: (name == "cpu", -new[name].bytes, name))
    if not devices:
        return None
    peaks = list(map(_peak, runs, step_peaks(scopes), (old[devices[0]], new[devices[0]])))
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


def _peak(run: Run, question: StepPeaks, overall: Peak) -> _Peak:
    """The highest in the steps; or if they allocate nothing, the highest of all."""
    alive, jitter, events = overall.alive, 0.0, run.events
    if found := run.result(question, overall.process).get(overall.device):
        firsts = np.flatnonzero(np.diff(found.steps, prepend=NONE))
        alive, changes = found.alive, np.diff(np.maximum.reduceat(found.bytes, firsts))
        jitter = float(np.median(np.abs(changes))) if len(changes) else 0.0
    own = run.glossary.of_sites("own")[alive.site]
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
