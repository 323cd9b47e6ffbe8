"""Sums of the account's entries, in which samples are scaled to fill the time between operators."""

from typing import Self

import numpy as np

from tapeline.events import Column
from tapeline.events.sums import Sums, add_up, groups_of
from tapeline.model.account.entries import Entries, Reason, explains, is_sample, is_work
from tapeline.model.units import Units

# Samples stand only for time that is like their own. A single step has too few of them.
_LIKE = ("thread", "loop", "stage", "part")
_MEASURES = ("ns", "elapsed_ns")


class Tally:
    """By thread, loop, stage, part, reason and some more keys.

    `loop` is the index of the series in which the entry's unit counts, or NONE.
    """

    def __init__(self, sums: Sums) -> None:
        self._sums = sums

    @classmethod
    def of(cls, entries: Entries, units: Units, keys: dict[str, Column], **values: Column) -> Self:
        """Further `values` are scaled as `ns` is."""
        every = {
            "thread": entries.thread,
            "loop": units.steady_loop(entries.unit),
            "stage": entries.stage,
            "part": entries.part,
            "reason": entries.reason,
        }
        return cls(Sums(every | keys, ns=entries.ns, elapsed_ns=entries.elapsed_ns, **values))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self._sums + other._sums)

    def measured(self) -> Sums:
        """With BETWEEN as it was measured, and samples as they were taken."""
        return self._sums

    def filled(self) -> Sums:
        """With BETWEEN given to what explains it. What is left of it becomes UNSEEN, at site 0."""
        sums = _without_deficits(self._sums)
        reason, (example, cell) = sums["reason"], groups_of(*(sums[key] for key in _LIKE))
        is_gap, fills = reason == Reason.BETWEEN, explains(reason)
        values, left = dict(sums.values), {}
        for measure in _MEASURES:
            gap, known, sampled = (
                add_up(cell, sums[measure] * chosen, len(example))
                for chosen in (is_gap, fills, is_sample(reason))
            )
            # Traced calls were measured, so they explain no more than their own time.
            target = np.where(sampled, gap, np.minimum(gap, known))[cell[fills]]
            scaled = [name for name in values if name not in _MEASURES] * (measure == "ns")
            for name in (measure, *scaled):
                values[name] = values[name] * ~is_gap
                values[name][fills] = _scaled(values[name][fills], target, known[cell[fills]])
            left[measure] = gap - add_up(cell, values[measure] * fills, len(example))
        has_rest = np.logical_or(*left.values())
        rest = {name: np.zeros(has_rest.sum(), key.dtype) for name, key in sums.keys.items()}
        rest |= {name: sums[name][example[has_rest]] for name in _LIKE}
        rest["reason"] += np.uint8(Reason.UNSEEN)
        none = np.zeros(has_rest.sum(), np.int64)
        kept = Sums(
            {name: key[~is_gap] for name, key in sums.keys.items()},
            **{name: column[~is_gap] for name, column in values.items()},
        )
        return kept + Sums(rest, **{n: left[n][has_rest] if n in left else none for n in values})


def _without_deficits(sums: Sums) -> Sums:
    """A mean cost of recording can exceed a brief operator. Others at its place pay that."""
    if all((column >= 0).all() for column in sums.values.values()):
        return sums
    works, values = is_work(sums["reason"]), {}
    keys = [sums[key] for key in (*_LIKE, "place") if key in sums.keys]
    example, group = groups_of(*keys, sums["reason"])
    for name, column in sums.values.items():
        values[name] = kept = column.clip(0)
        net, gross = (add_up(group, one, len(example))[group] for one in (column, kept))
        pays = works & (net < gross)
        kept[pays] = _scaled(kept[pays], net[pays], gross[pays])
    return Sums(sums.keys, **values)


def _scaled(values: Column, target: Column, known: Column) -> Column:
    """Rounded down. Python's integers cannot overflow."""
    rows = zip(values.tolist(), target.tolist(), known.tolist(), strict=True)
    return np.array([min(v * t // k, 2**62) if k > 0 < t else 0 for v, t, k in rows], np.int64)
