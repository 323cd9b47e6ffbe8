"""Spans in the file's own terms: complete events, and begin and end events paired up."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Int32s, SpanFlag, Uint8s
from tapeline.readers.chrome import forest, times
from tapeline.readers.chrome.piles import Pile
from tapeline.readers.chrome.records import Records, Rows, numbered, numbering
from tapeline.readers.chrome.tracks import id_key
from tapeline.schema.health import HealthCode


@dataclass
class Slices(Rows):
    closer: Int32s  # the end event's template
    flags: Uint8s


def slices_of(records: Records, slabs: Iterable[Rows], last_ns: int) -> Pile[Slices]:
    """From the file's rows, in order of time."""
    found, templates = Pile(Slices, records.folder), records.templates
    is_complete = records.by_template(lambda template: template.ph == "X")
    tracks = numbered(((id_key(t.pid), id_key(t.tid)) for t in templates), numbering())
    has_names = all(t.name for t in templates if t.ph in ("e", "F"))
    keys = numbered(((has_names and t.name, t.ph in ("S", "F")) for t in templates), numbering())
    pairers = (
        _Pairer(records, "B", "E", lambda rows: tracks[rows.template], 0),
        _Pairer(
            records,
            "bS",
            "eF",
            lambda rows: combined(keys[rows.template], rows.number),
            SpanFlag.OVERLAPS,
        ),
    )
    for rows, following in itertools.pairwise(itertools.chain(slabs, [None])):
        assert rows is not None
        complete = rows.take(is_complete[rows.template])
        records.losses.add(HealthCode.NO_DURATION, (complete.dur_ns == times.MISSING).sum())
        complete.dur_ns = complete.dur_ns.clip(0)
        found.add(Slices.of(len(complete), **vars(complete), closer=NONE))
        for pairer in pairers:
            found.add(pairer.paired(rows, last_ns if following is None else None))
    return found


def combined(first: Column, second: Column) -> Column:
    """One key from two."""
    return first.astype(np.int64) << 32 | np.unique(second, return_inverse=True)[1]


class _Pairer:
    """Begins with ends of the same group. A begin that is still open waits for the next slab."""

    def __init__(
        self, records: Records, begins: str, ends: str, group: Callable[[Rows], Column], flags: int
    ) -> None:
        self._losses, self._group, self._flags, self._open = records.losses, group, flags, Rows.of()
        self._is_begin = records.by_template(lambda template: template.ph in set(begins))
        self._is_used = self._is_begin | records.by_template(
            lambda template: template.ph in set(ends)
        )
        self._names = numbered((template.name for template in records.templates), numbering())
        self._is_named = records.by_template(lambda template: bool(template.name))

    def paired(self, rows: Rows, last_ns: int | None) -> Slices:
        """`last_ns` comes with the last slab, and is when those that never end do."""
        rows = rows.take(self._is_used[rows.template])
        rows = Rows.drained([self._open, rows.take(np.argsort(rows.time_ns, kind="stable"))])
        begins, ends, strays = forest.pairs(self._group(rows), self._is_begin[rows.template])
        if last_ns is None:
            self._open = rows.take(begins[ends == NONE])
            begins, ends = begins[ends != NONE], ends[ends != NONE]
        found, closer, is_open = rows.take(begins), rows.template[ends], ends == NONE
        is_other = self._is_named[closer] & (self._names[found.template] != self._names[closer])
        self._losses.add(HealthCode.UNMATCHED_BEGIN, is_open.sum())
        self._losses.add(HealthCode.UNMATCHED_END, len(strays))
        self._losses.add(HealthCode.MISMATCHED_END, (~is_open & is_other).sum())
        found.dur_ns = np.where(is_open, last_ns or 0, rows.time_ns[ends]) - found.time_ns
        return Slices.of(
            len(found),
            **vars(found),
            closer=np.where(is_open, NONE, closer),
            flags=is_open * int(SpanFlag.UNFINISHED) | int(self._flags),
        )
