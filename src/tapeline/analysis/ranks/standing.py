"""How long each rank stood waiting, and how that compares with its peers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tapeline.analysis.ranks.digest import RankDigest
from tapeline.events import NONE, Column
from tapeline.events.nesting import Intervals
from tapeline.model.job.matching import Match
from tapeline.model.job.waits import Waits


class Lateness(NamedTuple):
    """How much less a rank waits than is usual in one of its groups."""

    ns: int
    members: "list[Standing]"


@dataclass
class Standing:
    """One rank's waits, scaled so that they can be compared with its peers'."""

    digest: RankDigest
    match: Match
    waits: Waits
    scale: float  # from a time in its window to one in the step, or in the common stretch
    wait_ns: int | None = None
    transfer_ns: int | None = None
    peer_wait_ns: int = 0  # the part of `wait_ns` that is in sends and receives
    groups: list[Lateness] = field(default_factory=list)

    @property
    def late_ns(self) -> int | None:
        return max((group.ns for group in self.groups), default=None)

    @property
    def rank(self) -> int:
        return self.digest.process.rank or 0

    @property
    def step_ns(self) -> int:
        return round(self.digest.window_ns * self.scale)

    @property
    def is_counted(self) -> Column:
        """For each call, whether it is in the window and was seen on another rank too."""
        calls = self.digest.log.calls
        return (self.waits.wait_ns != NONE) & (self.digest.window.index_of(calls.start_ns) != NONE)

    def idle_in_waits(self) -> Column:
        """For each call. Those in flight together count the same time."""
        start = self.digest.log.calls.start_ns
        return self.digest.idle.within(Intervals(start, start + self.waits.wait_ns.clip(0)))

    def idle_in_exchanges(self) -> Column:
        """For each one."""
        exchanges, idle = self.digest.log.exchanges, self.digest.idle
        in_call = idle.within(Intervals(exchanges.called_ns, exchanges.returned_ns))
        return np.add(in_call, idle.within(Intervals(exchanges.start_ns, exchanges.end_ns)))

    def idle_ns(self, times: Intervals) -> int:
        return int(times.within(self.digest.idle).sum())


def standings_of(
    digests: Sequence[RankDigest], matches: Sequence[Match], waits: Sequence[Waits], per_step: bool
) -> list[Standing]:
    # Rings, and ranks that die, leave stretches of different lengths.
    stretch_ns = float(np.median([digest.window_ns for digest in digests] or [0]))
    found = []
    for digest, match, wait in zip(digests, matches, waits, strict=True):
        if not len(digest.window.start):
            continue
        if not per_step:
            scale = stretch_ns / digest.window_ns if digest.log.communicates else 1
        else:
            scale = 1 / len(digest.window.start)
        found.append(one := Standing(digest, match, wait, scale))
        _add_up_waits(one)
    _compare([one for one in found if one.wait_ns is not None])
    return found


def _add_up_waits(one: Standing) -> None:
    """Nothing says when the peer came to an exchange, so all of one counts as waiting."""
    log, is_known = one.digest.log, one.waits.wait_ns != NONE
    calls, exchanges = log.calls.take(is_known), log.exchanges
    if not len(calls) and not len(exchanges):
        return
    waiting, inside = (
        one.idle_ns(Intervals.merged(calls.start_ns, end).union(exchanges.times))
        for end in (calls.start_ns + one.waits.wait_ns[is_known], calls.end_ns)
    )
    one.wait_ns = round(waiting * one.scale)
    one.transfer_ns = round((inside - waiting) * one.scale) if len(calls) else None
    is_between_peers = np.array([kind.is_between_peers for kind in log.exchange_kinds], bool)
    transfers = exchanges.take(is_between_peers[exchanges.kind])
    one.peer_wait_ns = round(one.idle_ns(transfers.times) * one.scale)


def _compare(standings: list[Standing]) -> None:
    """Ranks keep in step, so the time that one does not wait is time that it lost elsewhere.

    A rank that is late only because it had waited in another group is thus not blamed.
    """
    groups: defaultdict[object, list[Standing]] = defaultdict(list)
    for one in standings:
        log = one.digest.log
        used = np.unique(log.calls.kind[one.waits.wait_ns != NONE]).tolist()
        kinds = (*(log.kinds[index] for index in used), *log.exchange_kinds)
        for name in dict.fromkeys(kind.group for kind in kinds):
            groups[one.match.attempt, name].append(one)
    for members in groups.values():
        usual_ns = sorted(one.wait_ns or 0 for one in members)[len(members) // 2]
        for one in members if len(members) > 1 else ():
            one.groups.append(Lateness(max(0, usual_ns - (one.wait_ns or 0)), members))
