"""The phrases that verdicts are made of."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tapeline.analysis.time.reasons import waited_for
from tapeline.analysis.where.rows import Place, Standing
from tapeline.model.choosing import listed
from tapeline.units import duration, place

_MOST_SENTENCES = 3


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def agreeing(subjects: Sequence[object], predicate: str) -> str:
    """`predicate` is in the singular, and begins with its verb."""
    verb, _, rest = predicate.partition(" ")
    plural = {"is": "are", "has": "have", "was": "were"}.get(verb, verb.removesuffix("s"))
    return f"{verb if len(subjects) == 1 else plural} {rest}".strip()


def ranks_that(ranks: Sequence[int], predicate: str) -> str:
    return f"{listed('rank', ranks)} {agreeing(ranks, predicate)}"


def who(standings: Sequence[Standing]) -> str:
    ranks = [one.rank for one in standings if one.rank is not None]
    if len(ranks) == len(standings):
        return listed("rank", ranks)
    names = {one.process.name for one in standings}
    name = f" ({names.pop()})" if len(names) == 1 and None not in names else ""
    others = listed("process", (one.process.process for one in standings if one.rank is None))
    return f"{listed('rank', ranks)} and {others}" if ranks else others + name


def about_each(standings: Iterable[Standing], predicate: Callable[[Standing], str]) -> list[str]:
    """A sentence for all those of which the same is to be said. The rows have the rest."""
    groups: dict[tuple[str, bool], list[Standing]] = defaultdict(list)
    for standing in sorted(standings, key=lambda one: one.rank is None):
        groups[predicate(standing), standing.rank is None].append(standing)
    sentences = [
        sentence(f"{who(ones)} {agreeing(ones, text)}") for (text, _), ones in groups.items()
    ]
    more = ["The others are below."] * (len(sentences) > _MOST_SENTENCES)
    return sentences[:_MOST_SENTENCES] + more


def location(row: Place | None) -> str:
    """With a space before it, or empty."""
    if row and row.file:
        return f" at {place(row.file, row.line)} in {row.function}"
    if row and row.call and not row.collective:
        return f" in {row.call}"
    return f" inside {row.inside[-1].name}" if row and row.inside else ""


def activity(row: Place) -> str:
    if row.collective:
        return f"{'waits' if row.is_waiting else 'is'} in {row.collective}{location(row)}"
    if row.is_waiting is None:
        return f"was last seen{location(row)}"
    if not row.is_waiting:
        return f"is busy{location(row)}"
    if row.reason == "sleep":
        return f"sleeps{location(row)}"
    awaited = waited_for(row.reason, row.library)
    return f"waits{f' for {awaited}' if awaited else ''}{location(row)}"


def whereabouts(standing: Standing, thread: int | None = None) -> str:
    """A predicate, for a process or for its rank."""
    spot = standing.spot_of(thread)
    row, state = spot.place if spot else None, standing.process.state
    there = f" in {row.collective}" if row and row.collective else ""
    there += location(row)
    # A process can get a few lines further than its last sample.
    if there and standing.is_recorded:
        there = f", last seen{there}"
    if standing.halt:
        return f"is stopped by a {standing.halt}{there}"
    if standing.is_silent:
        return f"is silent{there}"
    if state == "died":
        return f"died{there}"
    if state == "exited":
        return "has exited"
    if state != "live" or not row:
        return "is in no span" if state == "live" else "is not being recorded"
    return activity(row)


def at_least(standing: Standing, ns: int) -> str:
    return duration(ns) if standing.is_recorded else f"at least {duration(ns)}"
