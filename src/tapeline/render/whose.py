"""One line that says which steps and processes a screen's figures are of."""

from collections.abc import Sequence

from tapeline.events import Process
from tapeline.model.choosing import listed
from tapeline.units import plural


def only(chosen: str | None) -> str | None:
    return f"Only {chosen}." if chosen else None


def both(before: str | None, after: str | None) -> str | None:
    if before == after:
        return before and f"Only {before} of each run."
    return f"Only {before}, against {after}."


def added_up(processes: Sequence[Process], stepping: Sequence[Process], chosen: str | None) -> str:
    """For a ranking of several processes. `stepping` are those that figures per step are of."""
    text = f"Sum of {plural(len(processes), 'process')}" + f" in {chosen}" * bool(chosen)
    if stepping:
        text += f"; per step is {'the mean ' * (len(stepping) > 1)}of {_named(stepping)}"
    first = min(stepping or processes, key=lambda one: (one.rank is None, one.rank, one.process))
    if first.rank is None:
        return f"{text}. For one, add --process {first.process}."
    return f"{text}. Rank {first.rank} is --process {first.process}."


def _named(processes: Sequence[Process]) -> str:
    ranks = [one.rank for one in processes if one.rank is not None]
    if len(ranks) == len(processes):
        return listed("rank", ranks)
    return listed("process", (one.process for one in processes))
