"""Which collectives, sends and receives cannot end, and whom they wait for.

Ranks must make a group's calls in the same order, so their numbers tell who is behind. Whatever
cannot be shown is left open: the files are read one after another, and may lack a part.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tapeline.analysis.where.rows import STILL_NS, Standing
from tapeline.analysis.where.stacks import Stacks
from tapeline.model.job.calls import BETWEEN_PEERS
from tapeline.model.job.latest import Call, Series
from tapeline.model.job.matching import SIZES_DIFFER

Job = Mapping[int, Standing]  # by rank

_TOGETHER_NS = 50_000_000  # a rank can be kept from its core before it sees that its work has ended
_MOST_CANDIDATES = 8
_EARLIER_TRANSFERS = 8
_ASYNCHRONOUS = ("isend", "irecv", "batch_isend_irecv")


@dataclass
class Holdup:
    callers: dict[int, Call]  # by rank
    for_ns: int
    absent: list[int] = field(default_factory=list)  # known not to have called it
    unknown: list[int] = field(default_factory=list)  # which may have
    differs_in: str | None = None  # the field of Call on which the callers disagree
    usual_ns: int = 0  # the longest that such a call took before
    members: Sequence[int] = ()

    @property
    def call(self) -> Call:
        return next(iter(self.callers.values()))

    @property
    def is_transfer(self) -> bool:
        return self.call.name in BETWEEN_PEERS


def holdups(job: Job, stacks: Stacks) -> list[Holdup]:
    pending = {series for one in job.values() for series in _pending_series(one, job)}
    found = [one for series in sorted(pending, key=str) if (one := _Group(job, series).holdup())]
    for rank in job:
        found += _transfers(job, rank, stacks)
    return found


def _pending_series(standing: Standing, job: Job) -> Iterator[Series]:
    """Those with a call that is not known to have ended. A peer's end ends a call, as an error."""
    everything = standing.calls.collectives if standing.calls else {}
    last = {series: next(reversed(calls.values())) for series, calls in everything.items()}
    if last and any(one.has_ended for one in job.values()):
        yield max(last, key=lambda series: last[series].called_ns)
    for series, calls in everything.items():
        if last[series].ended_ns is None or any(call.is_open for call in calls.values()):
            yield series


def _members(job: Job, group: str) -> Sequence[int] | None:
    """As the rank that ran longest has them: a later group can have the name of an earlier."""
    knowing = [one for one in job.values() if group in (one.process.groups or {})]
    latest = max(knowing, key=lambda one: one.now_ns, default=None)
    return (latest.process.groups or {})[group] if latest else None


def _waited_ns(standing: Standing, call: Call) -> int:
    """The time for which its process was stopped is no wait."""
    until_ns = standing.process.end_ns if standing.is_frozen else standing.now_ns
    return (call.ended_ns or until_ns) - call.called_ns


def _lag_ns(other: Standing, caller: Standing) -> int:
    """By how much what is known of the other is older than what is known of the caller."""
    theirs, mine = other.process.presence, caller.process.presence
    if other.has_ended or other.halt or not theirs or not mine:
        return 0
    # A network filesystem can show the file of another host as it was a while ago.
    stale_ns = 0 if theirs.is_here else theirs.silent_ns
    return max(0, mine.read_ns - theirs.read_ns + stale_ns - caller.silent_ns * caller.is_frozen)


def _is_recorded_to_now(standing: Standing | None) -> bool:
    if not standing or not standing.calls or standing.process.state in ("paused", "stopped"):
        return False
    process = standing.process
    return not (
        process.ends_only_timed or any(start >= process.end_ns for start, _ in process.gaps)
    )


class _Group:
    def __init__(self, job: Job, series: Series) -> None:
        self._job, self._members = job, _members(job, series[0])
        self._calls = {
            rank: one.calls.of(series) if self._members else one.calls.collectives.get(series, {})
            for rank, one in job.items()
            if one.calls and _is_recorded_to_now(one) and rank in (self._members or job)
        }
        self._members = self._members or [rank for rank in self._calls if self._calls[rank]]

    def holdup(self) -> Holdup | None:
        """The earliest, since later calls wait for that one."""
        suspicious = itertools.islice(self._suspicious(), _MOST_CANDIDATES)
        return next(filter(None, itertools.starmap(self._at, suspicious)), None)

    def _suspicious(self) -> Iterator[tuple[int, dict[int, Call], bool]]:
        """Numbers, each with its callers, and whether it matters if their calls differ."""
        lasts = [max(calls, default=0) for calls in self._calls.values()]
        reached = min(filter(None, lasts), default=0)
        # A peer's end ends a call too, as an error.
        has_end = any(self._job[rank].has_ended for rank in self._calls)
        every = (call for calls in self._calls.values() for call in calls.values())
        numbers = {one.seq for one in every if not one.ended_ns or (has_end and one.seq >= reached)}
        for seq in sorted(numbers):
            callers = {rank: calls[seq] for rank, calls in self._calls.items() if seq in calls}
            is_decisive = seq == reached or not all(one.ended_ns for one in callers.values())
            is_ahead = seq > reached or (seq == 1 and not all(lasts))
            is_open = any(one.is_open for one in callers.values())
            if is_ahead or is_open or _difference(callers.values()):
                yield seq, callers, is_decisive

    def _at(self, seq: int, callers: dict[int, Call], is_decisive: bool) -> Holdup | None:
        job = self._job
        waits = {rank: _waited_ns(job[rank], call) for rank, call in callers.items()}
        first = max(waits, key=lambda rank: (not callers[rank].ended_ns, waits[rank]))
        holdup = Holdup({}, waits[first], members=self._members or ())
        for rank in sorted(holdup.members):
            if rank in self._calls and not self._counts_alike(rank, first, seq):
                holdup.unknown.append(rank)
            elif rank in callers:
                holdup.callers[rank] = callers[rank]
            elif self._is_absent(rank, first, seq):
                holdup.absent.append(rank)
            elif callers[first].is_open:
                holdup.unknown.append(rank)
        earlier = (call for call in self._calls[first].values() if call.seq < seq and call.ended_ns)
        holdup.usual_ns = max((_waited_ns(job[first], call) for call in earlier), default=0)
        holdup.differs_in = _difference(holdup.callers.values()) if is_decisive else None
        if holdup.differs_in or holdup.absent:
            return holdup
        if not any(call.is_open for call in holdup.callers.values()):
            return None
        if not holdup.unknown:  # all have come, so it counts from the last that can still go on
            able = [ns for rank, ns in waits.items() if not job[rank].is_frozen]
            holdup.for_ns = min(able or waits.values())
        return holdup if holdup.for_ns >= STILL_NS else None

    def _is_absent(self, rank: int, caller: int, seq: int) -> bool:
        if rank not in self._calls:
            return False
        other, mine, call = self._job[rank], self._job[caller], self._calls[caller][seq]
        is_first = seq == 1 and other.calls and other.calls.is_whole
        if max(self._calls[rank], default=0 if is_first else seq) >= seq:
            return False
        # It went on as if all were well, so the other's file may just be an older copy.
        last = self._calls[caller][max(self._calls[caller])]
        if call.ended_ns and last.called_ns > call.ended_ns + STILL_NS and other.has_crashed:
            return False
        if _waited_ns(mine, call) - _lag_ns(other, mine) >= STILL_NS:
            return call.ended_ns is None or mine.has_ended or other.has_ended
        # Where all were killed at once, one is always a call ahead. But this one saw the other go.
        has_failed = call.ended_ns is not None and not call.is_rooted
        return other.has_ended and (
            has_failed or "exited" in (mine.process.state, other.process.state)
        )

    def _counts_alike(self, rank: int, caller: int, seq: int) -> bool:
        """Sends that were not recorded shift gloo's numbers. Then equal ones differ in time."""
        one, other = self._job[rank].process, self._job[caller].process
        has_paused = any(len(each.gaps) > each.has_dropped_start for each in (one, other))
        if rank == caller or (one.host != other.host and not has_paused):
            return True
        mine, theirs = self._calls[rank], self._calls[caller]
        for number in (number for number in reversed(theirs) if number <= seq and number in mine):
            pair = mine[number], theirs[number]
            ends = [call.ended_ns for call in pair if call.ended_ns is not None]
            if ends and not any(call.is_rooted for call in pair):
                return min(ends) + _TOGETHER_NS >= max(call.called_ns for call in pair)
        return not has_paused or not mine


def _difference(found: Iterable[Call]) -> str | None:
    calls = [call for call in found if call.thread is not None]
    may_be_uneven = any(call.name in (*SIZES_DIFFER, "all_gather") for call in calls)
    for name in ("name", "dtype", "root", *(() if may_be_uneven else ("bytes",))):
        if len({getattr(call, name) for call in calls} - {None}) > 1:
            return name
    return None


def _transfers(job: Job, rank: int, stacks: Stacks) -> Iterator[Holdup]:
    """A range stays open until its `wait()`, so one that is open need not hold anything up."""
    standing = job[rank]
    if not standing.calls or not _is_recorded_to_now(standing):
        return
    for call in standing.calls.transfers:
        # With no tag, it is a part of a monitored barrier, or the tape is too old to name peers.
        if not call.is_open or call.tag is None or _waited_ns(standing, call) < STILL_NS:
            continue
        is_blocking = stacks.described(call.stack).collective not in (None, *_ASYNCHRONOUS)
        if not (is_blocking or _is_in_wait(standing, call.thread)):
            continue
        if holdup := _unmatched(job, rank, call, is_blocking):
            earlier = (one for one in standing.calls.transfers if one.name == call.name)
            waits = (_waited_ns(standing, one) for one in earlier if one.ended_ns)
            holdup.usual_ns = max(waits, default=0)
            yield holdup


def _is_in_wait(standing: Standing, thread: int | None) -> bool:
    spot = standing.spot_of(thread)
    if not spot or spot.thread != thread or spot.place.collective:
        return False
    return spot.is_blocked and spot.place.library == "torch"


def _unmatched(job: Job, rank: int, call: Call, is_blocking: bool) -> Holdup | None:
    standing, members = job[rank], _members(job, call.series[0]) or ()
    holdup = Holdup({rank: call}, _waited_ns(standing, call), members=members)
    peers = members if call.peer is None else members[call.peer : call.peer + 1]
    for peer in (peer for peer in peers if peer != rank and rank in members):
        other = job.get(peer)
        if not other or not other.calls or not _is_recorded_to_now(other):
            holdup.unknown.append(peer)
            continue
        answers = [one for one in other.calls.transfers if _answers(one, call, members.index(rank))]
        is_too_early = holdup.for_ns - _lag_ns(other, standing) < STILL_NS
        if is_too_early or any(one.is_open for one in answers):
            return None
        if not is_blocking and not _is_unanswered(standing, call, other, answers):
            return None
        holdup.absent.append(peer)
    return holdup if holdup.absent or (holdup.unknown and is_blocking) else None


def _answers(theirs: Call, mine: Call, my_rank_in_group: int) -> bool:
    is_opposite = theirs.name != mine.name and theirs.series == mine.series
    return is_opposite and theirs.tag == mine.tag and theirs.peer in (None, my_rank_in_group)


def _is_unanswered(standing: Standing, call: Call, other: Standing, answers: list[Call]) -> bool:
    """Whether since some moment it has made more such calls than the other has answered."""
    assert standing.calls
    assert other.calls
    key = call.name, call.series, call.peer, call.tag
    mine = [
        one for one in standing.calls.transfers if (one.name, one.series, one.peer, one.tag) == key
    ]
    mine = [one for one in mine if one.called_ns <= call.called_ns]
    if standing.calls.is_whole and other.calls.is_whole and len(answers) < len(mine):
        return True
    return standing.process.host == other.process.host and any(
        other.calls.since_ns <= one.called_ns
        and sum((answer.ended_ns or 0) >= one.called_ns for answer in answers) < count
        for count, one in enumerate(mine[: -_EARLIER_TRANSFERS - 1 : -1], 1)
    )
