"""The verdict on a distributed job: which call is held up, by whom, and where they are instead."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tapeline.analysis.where import words
from tapeline.analysis.where.holdups import Holdup, Job, holdups
from tapeline.analysis.where.rows import STILL_NS, Code, Standing, Verdict
from tapeline.analysis.where.stacks import Stacks
from tapeline.events import Events
from tapeline.events.identity import life_of, missing_ranks
from tapeline.events.traits import Trait, has_trait
from tapeline.model.choosing import listed
from tapeline.model.job.latest import Call, LatestCalls
from tapeline.units import duration, place, plural

# A rank that does nothing is stuck, rather than late, after this long and this many usual waits.
_STUCK_NS, _STUCK_TIMES = 10_000_000_000, 3
_MOST_TOLD = 3
_DEFAULT_GROUP = "0"
_DIFFERENCES = {"name": "collective", "dtype": "dtype", "root": "root", "bytes": "size"}


def latest_attempt(standings: Sequence[Standing]) -> Job | None:
    """Each rank's process since the last restart. None if a rank runs twice, as in two jobs."""
    job: dict[int, Standing] = {}
    restarts = []
    for one in sorted(standings, key=lambda one: life_of(one.process)[0]):
        if one.rank is None:
            continue
        if earlier := job.get(one.rank):
            if earlier.is_alive:
                return None
            if (earlier.process.host, earlier.process.pid) != (one.process.host, one.process.pid):
                restarts.append(one)
        job[one.rank] = one
    latest = (
        life_of(one.process)[0] for one in restarts if one.rank is not None and job[one.rank] is one
    )
    since_ns = min(latest, default=None)
    return {
        rank: one
        for rank, one in sorted(job.items())
        if since_ns is None or one.is_alive or life_of(one.process)[1] >= since_ns
    }


def by_calls(job: Job, events: Events, stacks: Stacks) -> Verdict | None:
    """From the calls that the tape has."""
    if not any(one.is_frozen or _has_stood_still(one) for one in job.values()):
        return None
    for one in job.values():
        one.calls = None if one.has_losses else LatestCalls(events, one.process)
    if not (found := holdups(job, stacks)):
        return None
    # A rank that is absent because it waits for another is not the cause.
    held = {rank for one in found for rank in _blocked_in(one, job)}
    found.sort(
        key=lambda one: (not one.differs_in, not _causes(one, held), not one.absent, -one.for_ns)
    )
    first, teller = found[0], _Teller(job, stacks)
    told = [first]
    if first.differs_in:
        code, sentences = Code.MISMATCH, [teller.mismatch(first), *teller.whereabouts(first)]
    elif first.absent and not _causes(first, held):
        told = _cycle_from(first, found)
        code, sentences = Code.DEADLOCK, teller.deadlock(told)
    else:
        code, sentences = teller.wait(first)
    sentences += teller.advice(first)
    named = {rank for one in told for rank in (*one.callers, *one.absent, *one.unknown)}
    if others := sorted(held - named):
        sentences.append(words.sentence(words.ranks_that(others, "is held up in other calls")))
    call = first.call
    return Verdict(
        code,
        " ".join(sentences),
        collective=call.name,
        group=call.series[0],
        seq=call.seq or None,
        callers=list(first.callers),
        suspects=_suspects(first, job),
        for_ns=first.for_ns,
    )


def by_stacks(job: Job) -> Verdict | None:
    """Where the calls are not known: from the functions that the ranks are in."""
    inside = {
        rank: spot
        for rank, one in job.items()
        for spot in one.spots
        if spot.place.collective and spot.is_blocked and not one.halt
    }
    if not inside:
        return None
    others = [rank for rank in job if rank not in inside]
    first = max(inside, key=lambda rank: inside[rank].still_ns)
    is_recorded = job[first].is_recorded

    def doing(one: Standing) -> str:
        return words.whereabouts(one, inside[one.rank].thread if one.rank in inside else None)

    sentences = words.about_each((job[rank] for rank in inside), doing)
    sentences += words.about_each((job[rank] for rank in others), doing)
    if missing := missing_ranks([one.process for one in job.values()]):
        sentences.append(_lacking(missing, is_recorded))
    name = inside[first].place.collective or ""
    if "group" not in name:
        lack = "the tape does not show" if is_recorded else "only a recording shows"
        sentences.append(f"Who has called what cannot be told: {lack} the order of their calls.")
    return Verdict(
        Code.UNCLEAR,
        " ".join(sentences),
        collective=name,
        callers=list(inside),
        suspects=sorted(others + missing),
        for_ns=inside[first].still_ns if is_recorded else None,
    )


def _has_stood_still(standing: Standing) -> bool:
    spans = (span for spot in standing.spots for span in spot.place.inside[-1:])
    times = [*(spot.still_ns for spot in standing.spots), *(span.for_ns for span in spans)]
    return max(times, default=0) >= STILL_NS


def _blocked_in(holdup: Holdup, job: Job) -> Iterator[int]:
    """The callers that do nothing else. An asynchronous call leaves its thread free."""
    is_over = all(one.is_frozen for one in job.values())
    for rank, call in holdup.callers.items():
        spot = job[rank].spot_of(call.thread)
        if (job[rank].is_frozen and not is_over) or call.ended_ns is not None or not spot:
            continue
        row = spot.place
        is_in_torch = row.collective or (row.is_waiting and row.library == "torch")
        # Where a device does the work, the host goes on until it needs a result, and spins there.
        needs_result = any(has_trait(one.name, Trait.MAY_WAIT_FOR_DEVICE) for one in row.inside)
        awaits_device = not call.is_open and (needs_result or "synchronize" in (row.call or ""))
        if spot.still_ns >= STILL_NS and (is_in_torch or awaits_device):
            yield rank


def _causes(holdup: Holdup, held: set[int]) -> bool:
    return bool({*holdup.absent} - held or holdup.unknown or not holdup.absent)


def _cycle_from(first: Holdup, found: list[Holdup]) -> list[Holdup]:
    """Every rank that any of them waits for is itself a caller."""
    path = [first]
    while True:
        following = next(one for one in found if path[-1].absent[0] in one.callers)
        if following in path:
            return path[path.index(following) :]
        path.append(following)


def _suspects(holdup: Holdup, job: Job) -> list[int]:
    if not holdup.differs_in:
        inside = [rank for rank, call in holdup.callers.items() if not call.ended_ns]
        frozen = [rank for rank in inside if job[rank].is_frozen]
        return holdup.absent or holdup.unknown or (frozen if frozen != inside else [])
    sides = sorted(_sides(holdup).values(), key=len)
    has_majority = len(sides[-1]) > len(sides[-2])
    return sorted(rank for side in sides[: -1 if has_majority else None] for rank in side)


def _sides(holdup: Holdup) -> dict[object, list[int]]:
    sides: dict[object, list[int]] = defaultdict(list)
    for rank, call in holdup.callers.items():
        sides[getattr(call, holdup.differs_in or "name")].append(rank)
    return sides


def _lacking(ranks: list[int], is_recorded: bool) -> str:
    if not is_recorded:
        return words.sentence(words.ranks_that(ranks, "is not among these processes"))
    lack = words.ranks_that(ranks, "has no file in the tape")
    return words.sentence(f"{lack}: not yet started, or writing elsewhere")


class _Teller:
    def __init__(self, job: Job, stacks: Stacks) -> None:
        self._job, self._stacks = job, stacks

    def mismatch(self, holdup: Holdup) -> str:
        sides = sorted(_sides(holdup).values(), key=len)
        parts = [
            f"{listed('rank', ranks)} called {self._form(holdup, holdup.callers[ranks[0]])}"
            f"{self._site(holdup, ranks)}"
            for ranks in sides[:_MOST_TOLD]
        ]
        if rest := [rank for ranks in sides[_MOST_TOLD:] for rank in ranks]:
            parts.append(f"{listed('rank', rest)} yet others")
        if holdup.absent:
            parts.append(self._absence(holdup))
        what = _DIFFERENCES[holdup.differs_in or ""]
        return f"The ranks disagree on the {what} in {self._number(holdup)}: {'; '.join(parts)}."

    def deadlock(self, cycle: list[Holdup]) -> list[str]:
        parts = [f"In {self._title(one)}: {self._facts(one)}." for one in cycle[:_MOST_TOLD]]
        if more := cycle[_MOST_TOLD:]:
            parts.append(f"The circle has {plural(len(more), 'more call')}.")
        lasted = duration(min(one.for_ns for one in cycle))
        return [f"Deadlock for {lasted}: the ranks are stuck waiting for each other.", *parts]

    def wait(self, holdup: Holdup) -> tuple[Code, list[str]]:
        job, code = self._job, self._code(holdup)
        start = "Stuck for" if code == Code.STUCK else "Unfinished for"
        if all(job[rank].has_ended or one.ended_ns for rank, one in holdup.callers.items()):
            start = "Cut off after"
        start += f" {duration(holdup.for_ns)} in {self._title(holdup)}"
        sentences = [f"{start}: {self._facts(holdup)}.", *self.whereabouts(holdup)]
        if code == Code.LATE:
            usual = f", and such a call has taken {duration(holdup.usual_ns)} before"
            sentences.append(f"That may be only a delay{usual * (holdup.usual_ns >= STILL_NS)}.")
        elif not _suspects(holdup, job):
            sentences.append("The tape does not tell why it has not ended.")
        return code, sentences

    def advice(self, holdup: Holdup) -> list[str]:
        """For ranks that have left the training loop while others are still in it."""
        in_step = [self._stacks.is_under_ddp(call.stack) for call in holdup.callers.values()]
        has_left = any(self._job[rank].process.state == "exited" for rank in holdup.absent)
        is_stuck = holdup.absent and self._code(holdup) == Code.STUCK
        is_at_rest = is_stuck and not any(self._job[rank].is_frozen for rank in holdup.absent)
        if not any(in_step) or (all(in_step) and not has_left and not is_at_rest):
            return []
        return [
            "The model's wrapper makes such a call at every step, so check that all ranks have "
            "equally many batches. For DDP, see model.join()."
        ]

    def whereabouts(self, holdup: Holdup) -> list[str]:
        job = self._job
        ranks = [*holdup.absent, *holdup.unknown] if holdup.differs_in else _suspects(holdup, job)
        present = (job[rank] for rank in ranks if rank in job)
        sentences = words.about_each(present, lambda one: words.whereabouts(one, _thread_of(one)))
        missing = [rank for rank in ranks if rank not in job]
        return [*sentences, _lacking(missing, True)] if missing else sentences

    def _code(self, holdup: Holdup) -> Code:
        suspects = [self._job[rank] for rank in _suspects(holdup, self._job) if rank in self._job]
        if any(one.halt or one.has_ended for one in suspects) and not holdup.unknown:
            return Code.STUCK
        if not holdup.absent:
            return Code.UNCLEAR
        if all(self._job[rank].has_ended for rank in holdup.callers):
            return Code.STUCK
        is_long = holdup.for_ns >= max(_STUCK_NS, _STUCK_TIMES * holdup.usual_ns)
        is_resting = any(one.idle_ns >= holdup.for_ns / 2 for one in suspects)
        is_blocked = any(True for _ in _blocked_in(holdup, self._job))
        return Code.STUCK if is_long and is_resting and is_blocked else Code.LATE

    def _title(self, holdup: Holdup) -> str:
        call = holdup.call
        if not holdup.is_transfer:
            return f"{call.name} ({self._number(holdup)})"
        peers = "anyone" if call.peer is None else listed("rank", holdup.absent + holdup.unknown)
        details = [f"tag {call.tag}"] if call.tag else []
        if call.series[0] != _DEFAULT_GROUP:
            details.append(self._group(holdup))
        title = f"a {'send to' if call.name == 'send' else 'recv from'} {peers}"
        return f"{title} ({', '.join(details)})" if details else title

    def _number(self, holdup: Holdup) -> str:
        return f"call {holdup.call.seq:,} of {self._group(holdup)}"

    def _group(self, holdup: Holdup) -> str:
        if holdup.call.series[0] == _DEFAULT_GROUP:
            return "the default group"
        return f"the group of {listed('rank', holdup.members)}"

    def _facts(self, holdup: Holdup) -> str:
        callers = list(holdup.callers)
        parts = [f"{listed('rank', callers)} called it{self._site(holdup, callers)}"]
        if holdup.absent:
            parts.append(self._absence(holdup))
        if holdup.unknown:
            did = "answered" if holdup.is_transfer else "did"
            parts.append(f"the tape cannot tell whether {listed('rank', holdup.unknown)} {did}")
        return ", and ".join(parts) if len(parts) > 1 else f"{parts[0]}, so nobody is missing"

    def _absence(self, holdup: Holdup) -> str:
        what = "it"
        if holdup.is_transfer:
            what = f"a matching {'recv' if holdup.call.name == 'send' else 'send'}"
        is_final = all(self._job[rank].has_ended for rank in holdup.absent)
        return words.ranks_that(
            holdup.absent, f"{'never' if is_final else 'has not'} called {what}"
        )

    def _site(self, holdup: Holdup, ranks: list[int]) -> str:
        found = (self._stacks.described(holdup.callers[rank].stack) for rank in ranks)
        lines = list(dict.fromkeys(place(one.file, one.line) for one in found if one.file))
        more = " and elsewhere" * (len(lines) > _MOST_TOLD)
        return f" at {' or '.join(lines[:_MOST_TOLD])}{more}" if lines else ""

    def _form(self, holdup: Holdup, call: Call) -> str:
        if holdup.differs_in == "root" and call.root is not None:
            root = holdup.members[call.root : call.root + 1]
            return f"{call.name} with the root {root[0] if root else call.root}"
        if holdup.differs_in == "name" or call.bytes is None:
            return call.name
        dtype = f" of {call.dtype}" if call.dtype else ""
        return f"{call.name} with {plural(call.bytes, 'byte')}{dtype}"


def _thread_of(standing: Standing) -> int | None:
    """The one that made its last call."""
    everything = standing.calls.collectives.values() if standing.calls else ()
    lasts = [next(reversed(calls.values())) for calls in everything]
    return max(lasts, key=lambda call: call.called_ns).thread if lasts else None
