"""What follows from how the processes stand, in a few sentences. It claims nothing unseen."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tapeline.analysis.where import ranks, words
from tapeline.analysis.where.rows import STILL_NS, Code, Spot, Standing, Verdict
from tapeline.analysis.where.stacks import Stacks
from tapeline.events import Events
from tapeline.units import duration, place, plural

_MOST_PIDS = 8
_MOST_THREADS = 3


def verdict_of(standings: Sequence[Standing], tape: tuple[Events, Stacks] | None) -> Verdict:
    found, job = None, ranks.latest_attempt(standings)
    if job:
        found = (tape and ranks.by_calls(job, *tape)) or ranks.by_stacks(job)
        # Those of earlier attempts have ended, and are no news.
        standings = [one for one in standings if one.rank is None or job.get(one.rank) is one]
    frozen = [one for one in standings if one.halt or (one.is_silent and _matters(one))]
    if found:
        untold = [one for one in frozen if one.rank not in found.suspects]
        sentences = [found.message, *words.about_each(untold, words.whereabouts)]
        found.message = " ".join([*sentences, *_remedies(frozen)])
        return found
    if frozen:
        code = Code.STOPPED if any(one.halt for one in frozen) else Code.UNCLEAR
        message = " ".join([*words.about_each(frozen, words.whereabouts), *_remedies(frozen)])
        return Verdict(code, message, suspects=_ranks_of(frozen))
    live = [one for one in standings if one.process.state == "live"]
    # A job that goes on may well have ended a helper of its own.
    goes_on = any(one.is_alive for one in standings)
    dead = [one for one in standings if one.has_crashed]
    dead = [one for one in dead if one.rank is not None] or ([] if goes_on else dead)
    if dead:
        message = " ".join(words.about_each(dead, words.whereabouts))
        return Verdict(Code.DIED, message, suspects=_ranks_of(dead))
    if live:
        return _of_live(live)
    if goes_on:
        return Verdict(Code.PAUSED, "The recording is paused, so it cannot tell what the job does.")
    return Verdict(Code.ENDED, "The recording has ended.")


def _ranks_of(standings: Sequence[Standing]) -> list[int]:
    return sorted(one.rank for one in standings if one.rank is not None)


def _matters(standing: Standing) -> bool:
    return standing.is_alive or standing.has_crashed


def _remedies(frozen: Sequence[Standing]) -> Iterator[str]:
    stopped = [one for one in frozen if one.halt]
    if stopped and stopped[0].is_recorded:
        subject = "It has" if len(stopped) == 1 else "They have"
        yield f"{subject} been stopped for {duration(min(map(_stopped_ns, stopped)))}."
    if pids := [str(one.process.pid) for one in stopped if one.halt == "signal"]:
        named = " ".join(pids) if len(pids) <= _MOST_PIDS else "PID"
        yield f"To go on, use `fg` after Ctrl-Z, or `kill -CONT {named}`."
    if silent := [one.silent_ns for one in frozen if not one.halt]:
        yield (
            f"There has been no sign of life for {duration(min(silent))}: a process that is "
            "stopped, frozen or dead looks the same from here, and so does a copy of its file."
        )


def _stopped_ns(standing: Standing) -> int:
    """Since the later of its last event and its last sign of life."""
    return min(standing.silent_ns, standing.now_ns - standing.process.end_ns)


def _of_live(live: list[Standing]) -> Verdict:
    busy = [one for one in live if one.idle_ns < STILL_NS]
    held = [one for one in live if one.idle_ns >= STILL_NS and _is_held(one)]
    idle = [one for one in live if one.idle_ns >= STILL_NS and not _is_held(one)]
    sentences = [*_coroutines(live)]
    code = Code.WAITING if sentences or held else Code.IDLE
    if busy:
        code = Code.RUNNING if any(map(_is_sampled, busy)) else Code.UNCLEAR
        sentences += words.about_each(busy, _progress)
        sentences += itertools.islice((text for one in busy for text in _gil(one)), 1)
    if len(held) == 1:
        sentences += [_at_rest(held, "waiting"), *_waits(held[0])]
    else:
        sentences += words.about_each(held, words.whereabouts)
    if idle:
        sentences.append(_at_rest(idle, "idle"))
        own = [one for one in idle if (spot := one.spot_of()) and spot.place.file]
        if not busy and not held:
            sentences += (
                _waits(idle[0]) if len(idle) == 1 else words.about_each(own, words.whereabouts)
            )
    return Verdict(code, " ".join(sentences))


def _at_rest(standings: list[Standing], state: str) -> str:
    lasted = words.at_least(standings[0], min(one.idle_ns for one in standings))
    is_so, has_run = (words.agreeing(standings, one) for one in (f"is {state}", "has hardly run"))
    return words.sentence(f"{words.who(standings)} {is_so}, and {has_run} for {lasted}")


def _is_sampled(standing: Standing) -> bool:
    return any(
        spot.place.is_waiting is not None or spot.still_ns < STILL_NS for spot in standing.spots
    )


def _progress(standing: Standing) -> str:
    spot = standing.spot_of()
    if not _is_sampled(standing):
        return "is alive, but is not sampled, so the tape cannot tell work from waiting"
    if spot and spot.still_ns >= STILL_NS and spot.place.is_waiting is False:
        return f"is running{words.location(spot.place)}, and has been there for over a second"
    return "is running"


def _is_held(standing: Standing) -> bool:
    """Whether it has stopped in the middle of something, and is not just waiting for work."""
    in_span = any(
        spot.place.inside or spot.place.collective or spot.is_loading for spot in standing.spots
    )
    return in_span or len(_at_locks(standing)) > 1


def _at_locks(standing: Standing) -> list[Spot]:
    """Threads whose own line takes a lock. A queue, an event or a join is in a library."""
    places = ((spot, spot.place) for spot in standing.spots if spot.is_blocked)
    return [spot for spot, row in places if row.reason == "lock" and row.file and not row.call]


def _waits(standing: Standing) -> Iterator[str]:
    at_locks = _at_locks(standing)
    main = standing.spot_of()
    spots = at_locks if len(at_locks) > 1 else [main] if main else []
    for spot in spots[:_MOST_THREADS]:
        if spot.place.is_waiting:
            yield f"{_thread(spot)} {words.activity(spot.place)}."
    if len(at_locks) > 1:
        yield "If each holds the lock that another wants, that is a deadlock."


def _gil(standing: Standing) -> Iterator[str]:
    waiting = [spot for spot in standing.spots if spot.place.reason == "gil"]
    for spot in standing.spots if waiting else ():
        if spot.place.holds_gil:
            others = f"{plural(len(waiting), 'other')} {words.agreeing(waiting, 'waits for it')}"
            yield f"{_thread(spot)} holds the GIL{words.location(spot.place)}, and {others}."


def _thread(spot: Spot) -> str:
    return "Its main thread" if spot.is_main else f"Its thread {spot.place.thread or ''}".strip()


def _coroutines(live: list[Standing]) -> Iterator[str]:
    spots = [
        spot for one in live for spot in one.spots if spot.place.is_coroutine and spot.is_blocked
    ]
    if not spots:
        return
    lines = Counter(place(spot.place.file, spot.place.line) for spot in spots)
    ((line, count),) = lines.most_common(1)
    at = "" if not line else f" at {line}" if len(lines) == 1 else f", {count:,} of them at {line}"
    lasted = "up to " * (len(spots) > 1) + duration(max(spot.still_ns for spot in spots))
    subject = f"{plural(len(spots), 'coroutine')} {words.agreeing(spots, 'has waited')}"
    yield f"{subject} for {lasted}{at}."
