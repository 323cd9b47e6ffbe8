"""What the calls of each name, group and line cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tapeline.analysis.ranks.rows import CollectiveTime
from tapeline.analysis.ranks.standing import Standing
from tapeline.events import NONE, Column, nesting
from tapeline.model.job.calls import Calls, CollectiveKind, Exchanges


@dataclass
class _Total:
    calls: Counter[int] = field(default_factory=Counter)  # of each rank
    sized: int = 0
    bytes: int = 0
    timed: int = 0
    wait_ns: int = 0
    transfer_ns: int | None = None
    waited_for: Counter[int] = field(default_factory=Counter)

    def mean(self, ns: int | None) -> int | None:
        return round(ns / self.timed) if self.timed and ns is not None else None


_Totals = defaultdict[tuple[str | None, str, str | None, int | None], _Total]


def calls_by_place(standings: Sequence[Standing]) -> list[CollectiveTime]:
    """Those in the counted steps, with the most waiting first."""
    totals: _Totals = defaultdict(_Total)
    for one in standings:
        digest, log = one.digest, one.digest.log
        for total, rows in _counted(totals, one, log.kinds, log.calls, digest.call_place):
            rows = rows[one.waits.wait_ns[rows] != NONE]
            wait_ns = one.waits.wait_ns[rows]
            rest_ns = log.calls.end_ns[rows] - log.calls.start_ns[rows] - wait_ns
            total.timed += len(rows)
            total.wait_ns += int(wait_ns.sum())
            total.transfer_ns = (total.transfer_ns or 0) + int(rest_ns.sum())
            late, which = np.unique(one.waits.late_rank[rows], return_inverse=True)
            waited = np.bincount(which, wait_ns).astype(np.int64)
            total.waited_for.update(dict(zip(late.tolist(), waited.tolist(), strict=True)))
        idle_ns = one.idle_in_exchanges()
        exchanges = log.exchange_kinds, log.exchanges, digest.exchange_place
        for total, rows in _counted(totals, one, *exchanges):
            total.timed += len(rows)
            total.wait_ns += int(idle_ns[rows].sum())
    return [
        CollectiveTime(
            *key,
            ranks=len(total.calls),
            calls=max(total.calls.values()),
            bytes=round(total.bytes / total.sized) if total.sized else None,
            wait_ns=total.mean(total.wait_ns),
            transfer_ns=total.mean(total.transfer_ns),
            late_rank=next((rank for rank, _ in total.waited_for.most_common(1)), None),
        )
        for key, total in sorted(totals.items(), key=lambda item: -item[1].wait_ns)
    ]


def _counted(
    totals: _Totals,
    one: Standing,
    kinds: list[CollectiveKind],
    calls: Calls | Exchanges,
    places: Column,
) -> Iterator[tuple[_Total, Column]]:
    """Counts the calls and their bytes, and gives each total with its rows."""
    rows = np.flatnonzero(one.digest.window.index_of(calls.start_ns) != NONE)
    keys = calls.kind[rows].astype(np.int64) << 32 | places[rows]
    for key, same in nesting.rows_by(keys).items():
        kind, place = kinds[key >> 32], one.digest.call_places[key & 0xFFFFFFFF]
        total = totals[kind.group, kind.name, place.file, place.line]
        total.calls[one.rank] += len(same)
        if kind.bytes is not None:
            total.sized += len(same)
            total.bytes += kind.bytes * len(same)
        yield total, rows[same]
