"""Why memory is high. Each rule is one function, and yields nothing for a healthy program."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.findings.evidence import Finding, Ranked
from tapeline.analysis.memory import Heap, bytes_by
from tapeline.layout import Role
from tapeline.trace.events import NONE, Column, Pool
from tapeline.trace.private_tables import allocation_sites
from tapeline.trace.tables import Tables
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
        yield saved / heap.peak_bytes, Finding("memory_peak", *places[worst], None, saved, message)


def memory_growth(tables: Tables, heap: Heap) -> Iterator[Ranked]:
    loop = tables.steps.loops.get(heap.process)
    if not loop or len(loop.steps.start) < 5:
        return
    # The first step makes lasting state, and what the last two make may just not be freed yet.
    first, last = loop.steps.start[1], loop.steps.end[-3]
    steps = len(loop.steps.start) - 3
    stays = (heap.freed == NONE) | (heap.freed >= loop.steps.end[-1])
    kept = np.flatnonzero(stays & (heap.made >= first) & (heap.made < last))
    line, places = _lines_of(tables, kept + heap.first_row)
    step = loop.steps.index_of(heap.made[kept])
    totals = bytes_by(line, heap.bytes[kept])
    leaks = [index for index in totals if _goes_on_growing(np.unique(step[line == index]), steps)]
    for index in sorted(leaks, key=totals.__getitem__, reverse=True)[:3]:
        growth = round(totals[index] / steps)
        message = (
            f"Each step leaves {size(growth)} more alive from this line. If a list or dict keeps "
            "these tensors, store .item() or a summary instead, or clear it."
        )
        finding = Finding("memory_growth", *places[index], None, growth, message)
        yield totals[index] / max(heap.peak_bytes, 1), finding


def _goes_on_growing(steps_with_survivors: Column, steps: int) -> bool:
    """A bounded buffer keeps tensors of the late steps only, and a cache of the early ones."""
    early, late = steps_with_survivors[0], steps_with_survivors[-1]
    is_frequent = len(steps_with_survivors) >= min(3, steps)
    return bool(is_frequent and early <= 1 + steps // 5 and late >= steps - steps // 5)
