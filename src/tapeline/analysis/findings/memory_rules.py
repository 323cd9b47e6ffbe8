"""Why memory is high. Each rule is one function, and yields nothing for a healthy program."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding, Location, Ranked, location_of
from tapeline.analysis.memory.heaps import Peak, heaps_in
from tapeline.events import NONE, Column, Pool, nesting
from tapeline.events.sums import Sums, add_up
from tapeline.model.glossary import Glossary
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.structure import Phase
from tapeline.model.window import Need, Window
from tapeline.schema.layout import Role
from tapeline.units import share, size

_LEAST_PEAK_BYTES = 32 << 20
_LEAST_GROWTH_BYTES = 1024  # in a step
_LEAST_STEPS = 5


def _locations(glossary: Glossary, sites: Column) -> tuple[Column, Pool[Location]]:
    """Each site's line, as an index into the list that comes with it."""
    lines: Pool[Location] = Pool((None, None))
    distinct, inverse = np.unique(sites, return_inverse=True)
    numbers = [lines.add(location_of(glossary.place(site))) for site in distinct.tolist()]
    return np.array(numbers, np.int32)[inverse], lines


@dataclass(frozen=True)
class _PeakWithout(Reduction[int, int]):
    """A device's peak, were it not for one line's temporaries."""

    device: str
    location: Location
    needs = Need.BLOCKS

    def reduce(self, window: Window) -> int:
        for heap in heaps_in(window):
            if heap.device == self.device:
                line, lines = _locations(window.glossary, heap.blocks.site)
                # Outside the steps, nothing is called a temporary.
                blocks, loop = heap.blocks, window.skeleton.main_loop
                is_brief = blocks.role == Role.TEMPORARY
                if loop:
                    is_brief |= (loop.steps.index_of(blocks.made_ns) == NONE) & (
                        blocks.freed_ns != NONE
                    )
                is_left_out = is_brief & (line == lines.add(self.location))
                return heap.peak_without(is_left_out)
        return 0

    def merge(self, earlier: int, later: int) -> int:
        return max(earlier, later)

    def finish(self, partial: int, skeleton: Skeleton) -> int:
        return partial


def memory_peak(run: Run, peak: Peak) -> Iterator[Ranked]:
    line, lines = _locations(run.glossary, peak.alive.site)
    # What a library, a layer of torch's or an optimizer needs is not the line's to cut.
    glossary, alive = run.glossary, peak.alive
    in_library = glossary.of_sites("opened")[alive.site] != glossary.of_sites("own")[alive.site]
    is_lines = (
        ~in_library & (alive.phase != Phase.OPTIMIZER) & ~glossary.of_sites("in_layer")[alive.site]
    )
    held = add_up(line, alive.bytes * (alive.role == Role.TEMPORARY) * is_lines, len(lines))
    worst, least = int(held.argmax()), max(_LEAST_PEAK_BYTES, 0.25 * peak.bytes)
    if held[worst] < least:
        return
    # Without them the peak may simply move to another moment.
    saved = peak.bytes - run.result(_PeakWithout(peak.device, lines[worst]), peak.process)
    if saved >= least:
        message = (
            f"This line's temporaries are {size(int(held[worst]))} of the {size(peak.bytes)} peak, "
            f"which would be {share(saved, peak.bytes)} lower without them. "
            "Work in chunks or in place, or use a formula that needs no large intermediate."
        )
        yield (
            saved / peak.bytes / 2,
            Finding(FindingCode.MEMORY_PEAK, *lines[worst], None, saved, message),
        )


@dataclass(frozen=True)
class Growth(Reduction[Sums, dict[str, Counter[Location]]]):
    """For each device, the lines that leave more alive in each step, with how much."""

    needs = Need.BLOCKS

    def reduce(self, window: Window) -> Sums:
        loop, blocks = window.skeleton.main_loop, window.blocks
        ends = loop.steps.end if loop else np.zeros(0, np.int64)
        made = np.searchsorted(ends, blocks.made_ns, "right")
        freed = np.where(
            blocks.freed_ns == NONE, len(ends), np.searchsorted(ends, blocks.freed_ns, "right")
        )
        lasts = (freed > made) & (blocks.made_ns >= window.start_ns)
        twice = blocks.take(np.tile(np.flatnonzero(lasts), 2))
        sign = np.repeat([1, -1], lasts.sum())
        return Sums(
            {
                "device": twice.device,
                "site": twice.site,
                "step": np.append(made[lasts], freed[lasts]),
            },
            bytes=sign * twice.bytes,
            blocks=sign,
            in_model=window.glossary.of_sites("module")[twice.stack] != 0,
        )

    def finish(self, partial: Sums, skeleton: Skeleton) -> dict[str, Counter[Location]]:
        steps = len(skeleton.main_loop.numbers) if skeleton.main_loop else 0
        line, lines = _locations(skeleton.glossary, partial["site"])
        found: dict[str, Counter[Location]] = {}
        groups = nesting.rows_by(partial["device"].astype(np.int64) << 32 | line)
        numbers = skeleton.main_loop.numbers if skeleton.main_loop else np.zeros(0)
        for key, rows in groups.items() if steps >= _LEAST_STEPS else ():
            # The first step makes lasting state, and the last one's tensors had no time to go.
            sizes, counts = (
                add_up(partial["step"][rows], partial[name][rows], steps + 1)[1:-2]
                for name in ("bytes", "blocks")
            )
            # A model that replaces a tensor by a larger one is filling its KV cache, as it should.
            if _keeps_rising(sizes) and (
                _keeps_rising(counts) or not partial["in_model"][rows].any()
            ):
                # A tensor that is replaced has also grown in the steps that were only timed.
                skips = skeleton.process.timed_gaps and not _keeps_rising(counts)
                apart = np.diff(numbers[:-1]).mean() if skips else 1
                growths = found.setdefault(skeleton.events.devices[key >> 32], Counter())
                growths[lines[key & 0xFFFFFFFF]] = round(sizes.clip(0).mean() / apart)
        return found


def memory_growth(run: Run, peak: Peak) -> Iterator[Ranked]:
    if not (loop := run.skeleton(peak.process).main_loop):
        return
    growths = run.result(Growth(), peak.process).get(peak.device, Counter())
    learns = len(run.skeleton(peak.process).backward_passes.start) > 0
    steps = int(run.skeleton(peak.process).all_steps(loop).is_kept.sum())
    for location, each in growths.most_common(3):
        # What inference keeps may be its results, until that is a good part of its memory.
        least_total = 0 if learns else max(_LEAST_PEAK_BYTES, 0.25 * peak.bytes)
        if each < _LEAST_GROWTH_BYTES or each * steps < least_total:
            continue
        message = (
            f"Each step leaves {size(each)} more alive from this line. If a list or dict "
            "keeps these tensors, store .item() or a summary instead, or clear it."
        )
        finding = Finding(FindingCode.MEMORY_GROWTH, *location, None, each, message)
        yield min(each * steps / max(peak.bytes, 1), 1), finding


def _keeps_rising(changes: Column) -> bool:
    """Early and late, and seldom falling. A bounded buffer or cache rises only at first."""
    rises, edge = np.flatnonzero(changes > 0), len(changes) // 5
    is_steady = len(rises) >= 3 * max(1, int((changes < 0).sum()))
    return bool(is_steady and rises[0] <= edge and int(rises[-1]) >= len(changes) - 1 - (edge or 1))
