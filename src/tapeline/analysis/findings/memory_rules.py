"""Why memory is high. Each rule is one function, and yields nothing for a healthy program."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding, Ranked
from tapeline.analysis.memory import Heap, bytes_by
from tapeline.events import NONE, Column, Pool
from tapeline.model.private_tables import allocation_sites
from tapeline.model.tables import Tables
from tapeline.schema.layout import Role
from tapeline.units import share, size

_LEAST_PEAK_BYTES = 16 << 20


def _lines_of(
    tables: Tables, rows: Column | slice
) -> tuple[Column, Pool[tuple[str | None, int | None]]]:
    """Each allocation's line, as an index into the list that comes with it."""
    places: Pool[tuple[str | None, int | None]] = Pool((None, None))
    frames = tables.events.frames
    line = tables.structure.by_site(
        lambda site: site.own and places.add((frames[site.own].file, frames[site.own].line)),
        allocation_sites(tables, rows),
        "i4",
    )
    return line, places


def memory_peak(tables: Tables, heap: Heap) -> Iterator[Ranked]:
    if heap.peak_bytes < _LEAST_PEAK_BYTES:
        return
    rows = slice(heap.first_row, heap.first_row + len(heap.made))
    is_temporary = tables.roles[rows] == Role.TEMPORARY
    line, places = _lines_of(tables, rows)
    alive = heap.alive_at_peak()
    held = bytes_by(line[alive], heap.bytes[alive] * is_temporary[alive])
    worst = max(held, key=held.__getitem__)
    # Without them the peak may simply move to another moment.
    saved = heap.peak_bytes - int(heap.totals(without=is_temporary & (line == worst)).max())
    if saved >= max(_LEAST_PEAK_BYTES, 0.25 * heap.peak_bytes):
        message = (
            f"This line's temporaries are {size(held[worst])} of the {size(heap.peak_bytes)} peak, "
            f"which would be {share(saved, heap.peak_bytes)} lower without them. "
            "Work in chunks or in place, or use a formula that needs no large intermediate."
        )
        yield (
            saved / heap.peak_bytes,
            Finding(FindingCode.MEMORY_PEAK, *places[worst], None, saved, message),
        )


def memory_growth(tables: Tables, heap: Heap) -> Iterator[Ranked]:
    loop = tables.steps.loops.get(heap.process)
    if not loop or len(loop.steps.start) < 5:
        return
    ends = loop.steps.end
    lasting = np.flatnonzero(_outlives_its_step(heap, ends))
    line, places = _lines_of(tables, lasting + heap.first_row)
    stacks = tables.events.allocations.stack[lasting + heap.first_row]
    in_model = tables.structure.by_site(lambda site: site.module != 0, stacks)
    growths: dict[int, int] = {}
    for index in np.unique(line).tolist():
        rows = lasting[line == index]
        made = np.searchsorted(ends, heap.made[rows], "right")
        freed = np.searchsorted(
            ends, np.where(heap.freed[rows] == NONE, ends[-1], heap.freed[rows]), "right"
        )
        sizes, counts = (
            # The first step makes lasting state, and the last one's tensors had no time to go.
            (
                np.bincount(made, weights, len(ends) + 1)
                - np.bincount(freed, weights, len(ends) + 1)
            )[1:-2]
            for weights in (heap.bytes[rows], None)
        )
        # A model that replaces a tensor by a larger one is filling its KV cache, as it should.
        if _keeps_rising(sizes) and (_keeps_rising(counts) or not in_model[line == index].any()):
            growths[index] = round(sizes.clip(0).mean())
    for index in sorted(growths, key=growths.__getitem__, reverse=True)[:3]:
        message = (
            f"Each step leaves {size(growths[index])} more alive from this line. If a list or dict "
            "keeps these tensors, store .item() or a summary instead, or clear it."
        )
        finding = Finding(FindingCode.MEMORY_GROWTH, *places[index], None, growths[index], message)
        yield min(growths[index] * len(ends) / max(heap.peak_bytes, 1), 1), finding


def _outlives_its_step(heap: Heap, ends: Column) -> Column:
    firsts = np.searchsorted(heap.made, ends)
    step_end = np.repeat(ends, np.diff(firsts, prepend=0))
    freed = heap.freed[: firsts[-1]]
    return (freed == NONE) | (freed >= step_end)


def _keeps_rising(changes: Column) -> bool:
    """Early and late, and seldom falling. A bounded buffer or cache rises only at first."""
    rises, edge = np.flatnonzero(changes > 0), len(changes) // 5
    is_steady = len(rises) >= 3 * max(1, int((changes < 0).sum()))
    return bool(is_steady and rises[0] <= edge and int(rises[-1]) >= len(changes) - 1 - (edge or 1))
