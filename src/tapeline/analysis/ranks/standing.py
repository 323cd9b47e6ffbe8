"""How long each rank stood waiting, and how that compares with its peers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tapeline.analysis.ranks.digest import RankDigest
from tapeline.events import NONE, Column
from tapeline.events.nesting import Intervals
from tapeline.model.job.matching import Match
from tapeline.model.job.waits import Waits


@dataclass
class Standing:
    """One rank's waits, scaled so that they can be compared with its peers'."""

    digest: RankDigest
    match: Match
    waits: Waits
    scale: float  # from a time in its window to one in the step, or in the common stretch
    wait_ns: int | None = None
    transfer_ns: int | None = None
    late_ns: int | None = None
    peers: "list[Standing]" = field(default_factory=list)  # of the group that it holds up most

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


def standings_of(
    digests: Sequence[RankDigest], matches: Sequence[Match], waits: Sequence[Waits], per_step: bool
) -> list[Standing]:
    # Rings, and ranks that die, leave stretches of different lengths.
    stretch_ns = float(np.median([digest.window_ns for digest in digests] or [0]))
    found = []
    for digest, match, wait in zip(digests, matches, waits, strict=True):
        if not per_step:
            scale = stretch_ns / digest.window_ns if len(digest.log.calls) else 1
        else:
            scale = 1 / len(digest.window.start)
        found.append(one := Standing(digest, match, wait, scale))
        is_known = wait.wait_ns != NONE
        if is_known.any():
            calls = digest.log.calls.take(is_known)
            waiting, inside = (
                int(Intervals.merged(calls.start_ns, end).within(digest.idle).sum())
                for end in (calls.start_ns + wait.wait_ns[is_known], calls.end_ns)
            )
            one.wait_ns, one.transfer_ns = round(waiting * scale), round((inside - waiting) * scale)
    _compare([one for one in found if one.wait_ns is not None])
    return found


def _compare(standings: list[Standing]) -> None:
    """Ranks keep in step, so the time that one does not wait is time that it lost elsewhere.

    A rank that is late only because it had waited in another group is thus not blamed.
    """
    groups: defaultdict[object, list[Standing]] = defaultdict(list)
    for one in standings:
        log = one.digest.log
        used = np.unique(log.calls.kind[one.waits.wait_ns != NONE]).tolist()
        for name in dict.fromkeys(log.kinds[kind].group for kind in used):
            groups[one.match.attempt, name].append(one)
    for members in groups.values():
        usual_ns = sorted(one.wait_ns or 0 for one in members)[len(members) // 2]
        for one in members:
            late_ns = max(0, usual_ns - (one.wait_ns or 0))
            if one.late_ns is None or late_ns > one.late_ns:
                one.late_ns, one.peers = late_ns, members
