"""Spans in the file's own terms: complete events, and begin and end events paired up."""

from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Int32s, SpanFlag, Uint8s
from tapeline.readers.chrome import forest, times
from tapeline.readers.chrome.records import Records, Rows, numbered, numbering
from tapeline.readers.chrome.tracks import id_key
from tapeline.schema.health import HealthCode


@dataclass
class Slices(Rows):
    closer: Int32s  # the end event's template
    flags: Uint8s


def slices_of(records: Records, last_ns: int) -> Slices:
    complete = records.where(lambda template: template.ph == "X")
    records.losses.add(HealthCode.NO_DURATION, (complete.dur_ns == times.MISSING).sum())
    complete.dur_ns = complete.dur_ns.clip(0)
    parts = [Slices.of(len(complete), **vars(complete), closer=NONE)]

    rows = _in_order(records, "B", "E")
    tracks = numbered(((id_key(t.pid), id_key(t.tid)) for t in records.templates), numbering())
    parts.append(_paired(records, rows, tracks[rows.template], last_ns))

    rows = _in_order(records, "b", "e", "S", "F")
    has_names = all(t.name for t in records.templates if t.ph in ("e", "F"))
    keys = numbered(
        ((has_names and t.name, t.ph in ("S", "F")) for t in records.templates), numbering()
    )[rows.template]
    overlapping = _paired(records, rows, combined(keys, rows.number), last_ns)
    overlapping.flags |= np.uint8(SpanFlag.OVERLAPS)
    return Slices.drained([*parts, overlapping])


def combined(first: Column, second: Column) -> Column:
    """One key from two."""
    return first.astype(np.int64) << 32 | np.unique(second, return_inverse=True)[1]


def _in_order(records: Records, *phases: str) -> Rows:
    rows = records.where(lambda template: template.ph in phases)
    return rows.take(np.argsort(rows.time_ns, kind="stable"))


def _paired(records: Records, rows: Rows, group: Column, last_ns: int) -> Slices:
    if not len(rows):
        return Slices.of()
    is_begin = records.by_template(lambda template: template.ph in ("B", "b", "S"))[rows.template]
    begins, ends, strays = forest.pairs(group, is_begin)
    is_open = ends == NONE
    names = numbered((template.name for template in records.templates), numbering())[rows.template]
    is_named = records.by_template(lambda template: bool(template.name))[rows.template]
    records.losses.add(HealthCode.UNMATCHED_BEGIN, is_open.sum())
    records.losses.add(HealthCode.UNMATCHED_END, len(strays))
    records.losses.add(
        HealthCode.MISMATCHED_END,
        (~is_open & is_named[ends] & (names[begins] != names[ends])).sum(),
    )
    found = rows.take(begins)
    found.dur_ns = np.where(is_open, last_ns, rows.time_ns[ends]) - found.time_ns
    return Slices.of(
        len(found),
        **vars(found),
        closer=np.where(is_open, NONE, rows.template[ends]),
        flags=is_open * int(SpanFlag.UNFINISHED),
    )
