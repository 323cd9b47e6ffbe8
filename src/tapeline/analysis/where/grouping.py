"""Puts the threads that are in the same place into one row."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from tapeline.analysis.where.rows import Place, Standing

# What a row has only if all of its threads agree.
_AGREED = ("after", "is_waiting", "reason", "library", "args", "native")


def grouped(standings: Sequence[Standing], suspects: Collection[int]) -> list[Place]:
    """The suspects and the odd ones first, then ranks, then those in the user's code."""
    groups: dict[object, Place] = {}
    for standing in standings:
        for place in _places_of(standing):
            _join(groups, place, standing)
    for row in groups.values():
        row.processes.sort()
        row.pids.sort()
    _mark_odd(list(groups.values()))

    def order(row: Place) -> tuple[object, ...]:
        is_suspect = any(rank in suspects for rank in row.ranks)
        is_lesser = (row.is_idle, not is_suspect, not row.is_odd, not row.ranks)
        return *is_lesser, row.file is None, len(row.processes), row.ranks, not row.is_coroutine

    return sorted(groups.values(), key=order)


def _places_of(standing: Standing) -> Iterator[Place]:
    process, is_stopped = standing.process, bool(standing.halt)
    if not standing.spots:
        yield Place(process.state, process.name, is_stopped=is_stopped)
    for spot in standing.spots:
        place = replace(spot.place, is_stopped=is_stopped)
        place.inside = [replace(span) for span in place.inside]
        is_at_rest = place.is_waiting is not False and place.reason != "gil"
        is_elsewhere = place.inside or place.file or place.collective or place.holds_gil
        # A program that is all library has no line of the user's, and its ranks can hang too.
        is_leading = spot.is_main and (standing.rank is not None or is_stopped)
        place.is_idle = is_at_rest and not is_elsewhere and not is_leading
        is_left_out = place.is_idle and not spot.is_main
        yield Place(place.state, None, "", is_idle=True) if is_left_out else place


def _join(groups: dict[object, Place], place: Place, standing: Standing) -> None:
    process, rank = standing.process, standing.rank
    # Threads and workers of one pool differ only by a number, and hosts by their folders.
    who = re.sub(r"\d+", "", f"{place.program} {place.thread}"), rank is None
    where = os.path.basename(place.file or ""), place.line, place.call, place.module
    how = place.state, place.is_stopped, place.is_idle, place.holds_gil
    key = id(place) if place.is_coroutine else (who, where, how, *(x.name for x in place.inside))
    group = groups.setdefault(key, place)
    if process.process not in group.processes[-1:]:
        group.processes.append(process.process)
        group.pids += [] if process.pid is None else [process.pid]
    if rank is not None and rank not in group.ranks:
        group.ranks = sorted([*group.ranks, rank])
    if group.program != place.program:
        group.program = _stem(place.program)
    if group.thread != place.thread:
        group.thread = re.sub(r"\d+", "*", place.thread or "")
    if group.callers != place.callers:
        group.callers = []
    for name in _AGREED:
        if getattr(group, name) != getattr(place, name):
            setattr(group, name, None)
    if group.longest_ns is not None and place.longest_ns is not None:
        group.shortest_ns = min(group.shortest_ns or 0, place.longest_ns)
        group.longest_ns = max(group.longest_ns, place.longest_ns)
    for mine, theirs in zip(group.inside, place.inside, strict=True):
        mine.for_ns = max(mine.for_ns, theirs.for_ns)


def _stem(name: str | None) -> str:
    return re.sub(r"[ -]*\d+$", "", name or "")


def _mark_odd(groups: list[Place]) -> None:
    main = [one for one in groups if one.ranks and one.thread in (None, "MainThread")]
    main = [one for one in main if not one.is_coroutine]
    sizes = [len(group.ranks) for group in main]
    for group in main:
        group.is_odd = len(group.ranks) < max(sizes) > sum(sizes) / 2
