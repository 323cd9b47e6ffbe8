"""The rank that holds the others up, and where it loses the time."""

import statistics
from collections.abc import Sequence

import numpy as np

from tapeline.analysis.ranks.rank_time import Spot
from tapeline.analysis.ranks.rows import Cause, Straggler
from tapeline.analysis.ranks.standing import Lateness, Standing
from tapeline.events import NONE
from tapeline.events.identity import rank_list
from tapeline.units import duration, share

_LEAST_SHARE, _LEAST_NS = 0.1, 500_000
_MOST_PEERS = 31  # enough for a median
_CAUSES = 3
_SAME_WORK = 0.01  # of its time on a line: if the others spend that, they do less of the same
_OF_LAYERS = (None, "forward", "backward", "optimizer", "other")  # phases that grow with them
_ASIDES = {"evaluation": "evaluates", "generation": "generates", "checkpoint": "saves checkpoints"}


def straggler_of(standings: Sequence[Standing], per_step: bool) -> Straggler | None:
    late = max(standings, key=lambda one: (one.late_ns or 0, -one.rank), default=None)
    if not late or not late.late_ns:
        return None
    peers, is_stage = _held_up_by(late, late.late_ns)
    peers = peers[:: len(peers) // _MOST_PEERS + 1]
    step_ns = round(statistics.median(one.step_ns for one in peers))
    least_ns = max(_LEAST_NS, _LEAST_SHARE * step_ns)
    if late.late_ns < least_ns or late.late_ns - _one_off_ns(late, peers) < least_ns / 2:
        return None

    causes, phase = _causes(late, peers), _phase(late, peers)
    first = causes[0] if causes else None
    host = late.digest.process.host
    on_host = f" ({host})" * (
        host is not None and any(p.digest.process.host != host for p in peers)
    )
    message = (
        f"Rank {late.rank}{on_host} keeps the others waiting for {duration(late.late_ns)} "
        f"{'per step' if per_step else 'in all'}, {share(late.late_ns, step_ns)} of their time. "
    )
    sharers, saving_ns = len(max(late.groups, key=lambda group: group.ns).members), late.late_ns
    evened_ns = late.late_ns * (sharers - 1) // sharers
    if is_stage and phase in _OF_LAYERS:
        saving_ns = evened_ns
        message += _advice_for_stage(late, peers, standings)
    elif phase in _ASIDES:
        message += f"They wait while it {_ASIDES[phase]}. "
        message += "Share that among the ranks, or do it less often."
    elif first:
        where = "on this line" if first.file else f"in {first.name}"
        usual = duration(first.usual_ns) if first.usual_ns else "none"
        message += f"It spends {duration(first.ns)} {where}, where they spend {usual}. "
        saves = ""
        if first.usual_ns >= _SAME_WORK * first.ns:
            saving_ns, saves = evened_ns, f" to save about {duration(evened_ns)}"
        message += f"Even out the work{saves}, or check that rank's data and machine."
    elif step_ns - late.step_ns > late.late_ns / 2:
        message += "It lost that time before its first recorded step. Record more steps."
    else:
        grown = f", most in {phase}" * bool(phase)
        message += f"It is slower all over{grown}. Check its machine, and the size of its batches."
    place = (first.file, first.line) if first else (None, None)
    return Straggler(late.rank, host, late.late_ns, saving_ns, *place, phase, causes, message)


def _held_up_by(late: Standing, late_ns: int) -> tuple[list[Standing], bool]:
    """Those to compare it with, and whether they all wait for it as for a pipeline's stage."""

    def waiting(group: Lateness) -> list[Standing]:
        # Those that wait the least may be late as well, and so are not the measure.
        least_ns = (late.wait_ns or 0) + group.ns / 2
        found = (one for one in group.members if (one.wait_ns or 0) > least_ns)
        return sorted(found, key=lambda one: one.wait_ns or 0)

    # A rank that waits for it only in collectives has the same layers, and is quicker with them.
    groups = sorted(late.groups, key=lambda group: -group.ns)
    for peers in (waiting(group) for group in groups if group.ns >= late_ns / 2):
        if alike := [one for one in peers if one.peer_wait_ns - late.peer_wait_ns < late_ns / 5]:
            return alike, False
    return waiting(groups[0]), late.digest.log.talks_to_peers


def _advice_for_stage(late: Standing, peers: list[Standing], every: Sequence[Standing]) -> str:
    def busy_ns(one: Standing) -> int:
        return one.step_ns - (one.wait_ns or 0) - (one.transfer_ns or 0)

    as_late = [
        one.rank
        for one in every
        if one.rank != late.rank and (one.late_ns or 0) > (late.late_ns or 0) * 0.8
    ]
    text = (
        f"They wait for its sends and receives: it is busy for {duration(busy_ns(late))}, and they "
        f"for {duration(statistics.median(map(busy_ns, peers)))}. "
    )
    if as_late:
        text += f"The same goes for {rank_list(as_late)}. "
    return text + "In a pipeline, move layers off its stage."


def _one_off_ns(late: Standing, peers: list[Standing]) -> float:
    """What the one worst step adds. Any rank is held up now and then."""

    def worst(peer: Standing) -> float:
        window, calls = peer.digest.window, peer.digest.log.calls
        rows = peer.is_counted & (peer.waits.late_rank == late.rank)
        step = window.index_of(calls.start_ns[rows])
        for_it = np.bincount(step, peer.idle_in_waits()[rows]).max(initial=0)
        # An exchange does not say for whom it waited, and some of that is in every step.
        step = window.index_of(peer.digest.log.exchanges.start_ns)
        idle_ns = peer.idle_in_exchanges()[step != NONE]
        for_any = np.bincount(step[step != NONE], idle_ns, len(window.start))
        return float(for_it + for_any.max() - np.median(for_any)) * peer.scale

    return statistics.median(map(worst, peers)) if len(late.digest.window.start) >= 3 else 0


def _causes(late: Standing, peers: list[Standing]) -> list[Cause]:
    def cause(place: Spot, ns: int) -> Cause:
        usual_ns = statistics.median(one.digest.costs.get(place, 0) * one.scale for one in peers)
        name, source = late.digest.lines.get(place, (place.name or "", None))
        return Cause(place.file, place.line, name, source, round(ns * late.scale), round(usual_ns))

    found = [cause(place, ns) for place, ns in late.digest.costs.items()]
    found.sort(key=lambda one: (one.usual_ns - one.ns, one.file or "", one.line or 0, one.name))
    # A line can be slow on the host and on the device, and the greater excess stands for it.
    worst = {(one.file, one.line, one.name): one for one in reversed(found)}
    found = [one for one in found if worst[one.file, one.line, one.name] is one]
    return [one for one in found[:_CAUSES] if one.ns - one.usual_ns >= (late.late_ns or 0) / 5]


def _phase(late: Standing, peers: list[Standing]) -> str | None:
    growth = {
        part: ns - statistics.median(one.digest.parts_ns.get(part, 0) for one in peers)
        for part, ns in late.digest.parts_ns.items()
    }
    part = max(growth, key=growth.__getitem__, default=None)
    return part if part and growth[part] >= (late.late_ns or 0) / 3 else None
