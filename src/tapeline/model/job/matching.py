"""Finds each collective on every rank, and so who waited for whom.

Ranks are taken one by one. Each is paired with the collectives of those before it, which also
tells how its clock differs, and then adds the ones that are new. The work is linear in the ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.identity import attempts_of
from tapeline.model.job.calls import Log
from tapeline.model.job.clocks import Clock
from tapeline.model.job.timing import Pairs, Series, can_be_same, likeliest_offset, nearest_pairs

_Group = tuple[str | None, str | None]
SIZES_DIFFER = ("all_to_all", "gather", "scatter", "coalesced", "collective")
_NO_PAIRS = (np.zeros(0, np.int64), np.zeros(0, np.int64))


@dataclass
class Match:
    """What became known of one log. Each column has a value for each of its calls."""

    log: Log
    collective: Column  # the same on every rank
    clock: Clock
    attempt: int
    is_aligned: bool  # whether anything ties its clock to the first rank's
    inferred: int = 0  # how many calls had to be paired by their order or their times


def match(logs: Sequence[Log]) -> list[Match]:
    """`logs` are those of ranks, on their hosts' clocks. A restart is a job of its own."""
    order = sorted(range(len(logs)), key=lambda at: logs[at].process.start_ns)
    working = [at for at in order if logs[at].communicates]
    attempts = dict.fromkeys(order, 0)
    attempts.update(zip(working, attempts_of(logs[at].process for at in working), strict=True))
    found: dict[int, Match] = {}
    board = _Board()
    for attempt in sorted(set(attempts.values())):
        board.begin(attempt)
        waiting = [at for at in order if attempts[at] == attempt]
        waiting.sort(key=lambda at: logs[at].process.rank or 0)
        while waiting:
            # A rank that shares nothing with those before it may share with those after.
            before = len(found)
            for at in waiting:
                if one := board.add(logs[at], must=False):
                    found[at] = one
            if len(found) == before:
                one = board.add(logs[waiting[0]], must=True)
                assert one
                found[waiting[0]] = one
            waiting = [at for at in waiting if at not in found]
    return [found[at] for at in range(len(logs))]


class _Board:
    """The collectives of the ranks so far, on the first rank's clock."""

    def __init__(self) -> None:
        self._groups: dict[_Group, Series] = {}
        self._hosts: dict[str | None, Clock] = {}
        self._sorts: dict[object, int] = {}
        self._count = self._attempt = 0

    def begin(self, attempt: int) -> None:
        self._attempt = attempt
        self._groups.clear()

    def add(self, log: Log, must: bool) -> Match | None:
        if not must and self._groups.keys().isdisjoint(kind.series for kind in log.kinds):
            return None if log.kinds else self._add_idle(log)
        series = self._series_of(log)
        shared = {group: mine for group, mine in series.items() if group in self._groups}
        stated = {group: _stated(mine, self._groups[group]) for group, mine in shared.items()}
        is_numbered = all((mine.key != NONE).any() for mine in shared.values())
        if not must and is_numbered and not any(len(rows) for rows, _ in stated.values()):
            return None

        host = self._hosts.get(log.process.host)
        clock = self._clock(shared, stated, host)
        if not is_numbered or log.talks_to_peers or not self._fit(shared, stated, clock):
            clock = self._search(shared, host, clock)
        pairs, inferred = {}, 0
        for group, mine in shared.items():
            pairs[group], guessed = _paired(_on(clock, mine), self._groups[group], stated[group])
            inferred += guessed
        if inferred:
            clock = self._clock(shared, pairs, host)

        is_aligned = not self._count or host is not None or any(len(p[0]) for p in pairs.values())
        if is_aligned and log.process.host:
            self._hosts.setdefault(log.process.host, clock)
        collective = np.zeros(len(log.calls), np.int64)
        for group, mine in series.items():
            collective[mine.id] = self._enter(group, _on(clock, mine), pairs.get(group, _NO_PAIRS))
        return Match(log, collective, clock, self._attempt, is_aligned, inferred)

    def _add_idle(self, log: Log) -> Match:
        host = self._hosts.get(log.process.host)
        return Match(log, _NO_PAIRS[0], host or Clock.steady(0), self._attempt, host is not None)

    def _series_of(self, log: Log) -> dict[_Group, Series]:
        """Their ids are rows of the log."""
        calls, groups = log.calls, list(dict.fromkeys(kind.series for kind in log.kinds))
        signatures = (
            kind._replace(bytes=NONE) if kind.name in SIZES_DIFFER else kind for kind in log.kinds
        )
        sorts = [self._sorts.setdefault(one, len(self._sorts)) for one in signatures]
        every = Series.of(
            id=np.arange(len(calls)),
            key=calls.seq,
            sort=np.array(sorts, int)[calls.kind],
            start_ns=calls.start_ns,
            end_ns=calls.end_ns,
            is_timed=calls.is_timed,
            holds_all=~log.is_rooted,
        )
        group = np.array([groups.index(kind.series) for kind in log.kinds], int)[calls.kind]
        parts = {name: every.take(group == index) for index, name in enumerate(groups)}
        return {name: replace(part, key=_keys(part.key)) for name, part in parts.items()}

    def _witnesses(self, mine: dict[_Group, Series], pairs: dict[_Group, Pairs]) -> list[Series]:
        """Row for row, our side and the job's of the pairs that say most about the clock."""
        ours = Series.joined([mine[group].take(rows) for group, (rows, _) in pairs.items()])
        theirs = Series.joined([self._groups[g].take(rows) for g, (_, rows) in pairs.items()])
        is_timed = ours.is_timed & theirs.is_timed & (ours.sort == theirs.sort)
        is_best = is_timed & ours.holds_all
        return [side.take(is_best if is_best.any() else is_timed) for side in (ours, theirs)]

    def _fit(self, mine: dict[_Group, Series], pairs: dict[_Group, Pairs], clock: Clock) -> bool:
        ours, theirs = self._witnesses(mine, pairs)
        return _are_same(_on(clock, ours), theirs)

    def _clock(
        self, mine: dict[_Group, Series], pairs: dict[_Group, Pairs], host: Clock | None
    ) -> Clock:
        ours, theirs = self._witnesses(mine, pairs)
        # Ranks on one host have one clock, unless hosts only share a name.
        if not len(ours) or (host and _are_same(_on(host, ours), theirs)):
            return host or Clock.steady(0)
        return Clock.fitted(ours.end_ns, theirs.end_ns)

    def _search(self, mine: dict[_Group, Series], host: Clock | None, guess: Clock) -> Clock:
        expected = [host or Clock.steady(0), guess]
        offsets = [clock.offset_ns for clock in expected]
        offset = likeliest_offset(
            Series.joined(list(mine.values())),
            Series.joined([self._groups[group] for group in mine]),
            offsets,
        )
        return expected[offsets.index(offset)] if offset in offsets else Clock.steady(offset)

    def _enter(self, group: _Group, mine: Series, pairs: Pairs) -> Column:
        """Returns the id of each of `mine`."""
        theirs = self._groups.get(group, Series.of())
        ids = np.full(len(mine), NONE)
        ids[pairs[0]] = theirs.id[pairs[1]]
        # What an earlier rank never finished takes its times from this one.
        is_better = mine.is_timed[pairs[0]] & ~theirs.is_timed[pairs[1]]
        for name in ("start_ns", "end_ns", "is_timed"):
            getattr(theirs, name)[pairs[1][is_better]] = getattr(mine, name)[pairs[0][is_better]]
        new = mine.take(ids == NONE)
        if len(new):
            new.id = ids[ids == NONE] = np.arange(len(new)) + self._count
            new.key[np.isin(new.key, theirs.key)] = NONE
            self._count += len(new)
            self._groups[group] = Series.joined([theirs, new])
        return ids


def _keys(seq: Column) -> Column:
    """A number comes again in coalesced calls, and in a new group with an old name."""
    order = np.argsort(seq, kind="stable")
    repeat = np.empty(len(seq), np.int64)
    repeat[order] = np.arange(len(seq)) - np.searchsorted(seq[order], seq[order])
    return np.where(seq > 0, repeat << 32 | seq, NONE)


def _on(clock: Clock, series: Series) -> Series:
    start_ns, end_ns = clock.aligned(series.start_ns), clock.aligned(series.end_ns)
    return replace(series, start_ns=start_ns, end_ns=end_ns)


def _stated(mine: Series, theirs: Series) -> Pairs:
    """By sequence number. Without any, in order, if both have just the same calls."""
    if (mine.key != NONE).any():
        keys, ours, others = np.intersect1d(mine.key, theirs.key, return_indices=True)
        return ours[keys != NONE], others[keys != NONE]
    if np.array_equal(mine.sort, theirs.sort):
        return np.arange(len(mine)), np.arange(len(mine))
    return _NO_PAIRS


def _are_same(mine: Series, theirs: Series) -> bool:
    """Row for row, and but for a few: a thread can be kept from its core at any moment."""
    tells = mine.is_timed & theirs.is_timed & mine.holds_all
    return bool(can_be_same(mine, theirs)[tells].sum() >= 0.8 * tells.sum())


def _paired(mine: Series, theirs: Series, stated: Pairs) -> tuple[Pairs, int]:
    """The stated pairs if the times bear them out, else the nearest; and how many are guesses."""
    is_open, is_free = mine.key == NONE, np.ones(len(theirs), bool)
    if not _are_same(mine.take(stated[0]), theirs.take(stated[1])):
        stated, is_open = _NO_PAIRS, np.ones(len(mine), bool)
    elif (theirs.key == NONE).all():
        is_open = np.ones(len(mine), bool)
    guessed = int(is_open.sum())
    is_open[stated[0]] = is_free[stated[1]] = False
    ours, others = np.flatnonzero(is_open), np.flatnonzero(is_free)
    more = nearest_pairs(mine.take(ours), theirs.take(others))
    return (np.append(stated[0], ours[more[0]]), np.append(stated[1], others[more[1]])), guessed
