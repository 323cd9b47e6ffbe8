"""Splits each rank's time in a collective into waiting for the last rank and moving data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column
from tapeline.model.job.matching import Match

_NEVER = np.iinfo(np.int64).min


@dataclass
class Waits:
    """For each call of one log. NONE where no other rank is known to have taken part."""

    wait_ns: Column
    late_rank: Column
    seq: Column
    parties: Column  # how many ranks have it in the trace


def waits_of(matches: Sequence[Match]) -> list[Waits]:
    count = max((int(one.collective.max(initial=NONE)) for one in matches), default=NONE) + 1
    last, late_rank = np.full(count, _NEVER), np.full(count, NONE, np.int32)
    parties = np.zeros(count, np.int32)
    for one in matches:
        calls = one.log.calls
        ids = one.collective[calls.is_timed]
        start = one.clock.aligned(calls.start_ns[calls.is_timed])
        is_later = start > last[ids]
        last[ids[is_later]], late_rank[ids[is_later]] = start[is_later], one.log.process.rank or 0
        parties[ids] += 1
    numbers = _numbers(matches, count)
    before_leaving = _last_before_leaving(matches, last)

    found = []
    for one, earlier in zip(matches, before_leaving, strict=True):
        calls, ids = one.log.calls, one.collective
        is_known = calls.is_timed & (parties[ids] > 1)
        start = one.clock.aligned(calls.start_ns)
        until = np.where(is_known, np.where(earlier == _NEVER, last[ids], earlier), start)
        wait = (until - start).clip(0, calls.end_ns - calls.start_ns)
        known = (np.where(is_known, column, NONE) for column in (wait, late_rank[ids]))
        found.append(Waits(*known, seq=numbers[ids], parties=parties[ids]))  # type: ignore[misc]
    return found


def _last_before_leaving(matches: Sequence[Match], last: Column) -> Iterator[Column]:
    """A rank can leave a broadcast or a gather before another has come, and then waited only for
    those that came earlier. For such calls, when the last of those came; for others, _NEVER.
    """
    leaves_early = [
        one.log.calls.is_timed
        & one.log.is_rooted
        & (one.clock.aligned(one.log.calls.end_ns) < last[one.collective])
        for one in matches
    ]
    is_affected = np.zeros(len(last), bool)
    for one, early in zip(matches, leaves_early, strict=True):
        is_affected[one.collective[early]] = True
    # Complex numbers sort by their real part and then by the imaginary one.
    parts = [np.zeros(0, complex)]
    for one in matches:
        rows = is_affected[one.collective] & one.log.calls.is_timed
        parts.append(one.collective[rows] + 1j * one.clock.aligned(one.log.calls.start_ns[rows]))
    arrivals = np.sort(np.concatenate(parts))
    for one, early in zip(matches, leaves_early, strict=True):
        ends = one.collective[early] + 1j * one.clock.aligned(one.log.calls.end_ns[early])
        found = np.full(len(early), _NEVER)
        found[early] = arrivals[np.searchsorted(arrivals, ends, "right") - 1].imag
        yield found


def _numbers(matches: Sequence[Match], count: int) -> Column:
    """Each collective's sequence number. A group with none is counted from 1, by time."""
    numbers, ends, groups = np.zeros((3, count), np.int64)
    names: dict[str | None, int] = {}
    for one in reversed(matches):
        calls = one.log.calls
        group = [names.setdefault(kind.group, len(names)) for kind in one.log.kinds]
        numbers[one.collective[calls.seq > 0]] = calls.seq[calls.seq > 0]
        ends[one.collective] = one.clock.aligned(calls.end_ns)
        groups[one.collective] = np.array(group, int)[calls.kind]
    for group in np.setdiff1d(groups, groups[numbers > 0]):
        rows = np.flatnonzero(groups == group)
        numbers[rows[np.argsort(ends[rows], kind="stable")]] = np.arange(len(rows)) + 1
    return np.where(numbers > 0, numbers, NONE)
