"""Whether two runs' steps hold the same amount of work, and else what to divide their times by."""

from typing import NamedTuple

from tapeline.analysis.diff.caveats import DIFFERENT_STEPS
from tapeline.analysis.diff.rows import Caveat
from tapeline.analysis.time.throughput import Items

_SAME_COUNT = 1.01
_SAME_SIZE = 1.2
_PADDED_SIZE = 2  # as when sequences that were apart are padded to the longest of a batch


class Amounts(NamedTuple):
    per: str  # step or item
    divisors: tuple[float, float] = (1, 1)
    warnings: tuple[Caveat, ...] = ()


def amounts_of(old: Items | None, new: Items | None) -> Amounts:
    if not old or not new:
        return Amounts("step")
    sizes = _ratio(old.size, new.size) if old.size and new.size else 1
    warnings: tuple[Caveat, ...] = ()
    if old.size and new.size and sizes > _SAME_SIZE:
        if _ratio(old.mean * old.size, new.mean * new.size) <= _SAME_COUNT:
            return Amounts("step")  # the same batch in another shape
        said = f"An item has {old.size:,.0f} elements in BEFORE and {new.size:,.0f} in AFTER"
        warnings = (Caveat("different_items", f"{said}, so it may not be the same work."),)
    if _ratio(old.mean, new.mean) <= _SAME_COUNT:
        return Amounts("step", warnings=warnings)
    if (old.size is None) == (new.size is None) and sizes <= _PADDED_SIZE:
        return Amounts("item", (old.mean, new.mean), warnings)
    message = (
        f"A step has {old.mean:,.0f} items in BEFORE and {new.mean:,.0f} in AFTER, and they are "
        "not items of one kind. Count them alike in both, with tapeline.step(items=N)."
    )
    return Amounts("step", warnings=(Caveat(DIFFERENT_STEPS, message),))


def _ratio(one: float, other: float) -> float:
    return max(one / other, other / one)
