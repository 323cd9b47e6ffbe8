"""Why the time passed: operators, Python, native libraries, and each kind of wait."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tapeline.analysis.scope import Scope, per_step
from tapeline.analysis.time.causes import cause_name, causes_of
from tapeline.events import NONE
from tapeline.events.sums import Sums
from tapeline.model.account.entries import Reason
from tapeline.model.account.tally import Tally
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window
from tapeline.schema.layout import SampleReason

# What holds up measured work from outside. An operator's other waits are for its own threads.
_INTERRUPTIONS = (SampleReason.STARVED, SampleReason.DISK)
_WORK = (Reason.OPERATOR, Reason.COMPILE, Reason.GARBAGE_COLLECTION)
_WAITS = {
    "disk": "the disk",
    "network": "the network",
    "lock": "a lock or another thread",
    "gil": "the GIL",
    "sleep": "a sleep",
    "pipe": "a pipe from another process",
    "child": "a child process",
}


def waited_for(reason: str | None, library: str | None) -> str | None:
    """In words. None for a reason that is no wait."""
    if reason == "lock" and library and library != "libc":
        return f"a lock or thread of {library}"
    return _WAITS.get(reason or "")


@dataclass(frozen=True)
class ReasonTime:
    reason: str | None
    library: str | None
    ns: int


class _Spent(NamedTuple):
    thread: int
    loop: int
    reason: str | None
    library: str | None
    ns: int
    elapsed_ns: int


@dataclass(frozen=True)
class CostsByReason(Reduction[tuple[Tally, Sums], list[_Spent]]):
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> tuple[Tally, Sums]:
        entries, samples = window.account, window.samples
        # The account has no entry for a sample that fell in measured work.
        in_work = window.includes(samples.time_ns)
        in_work[entries.sample[entries.sample != NONE]] = False
        samples = samples.take(in_work)
        shares = window.units.at(samples.thread, samples.time_ns)
        keys = {
            "thread": samples.thread[shares.row],
            "loop": window.units.steady_loop(shares.unit),
            "cause": (samples.reason * np.isin(samples.reason, _INTERRUPTIONS))[shares.row],
        }
        tally = Tally.of(entries, window.units, causes_of(window))
        return tally, Sums(keys, ns=shares.of(samples.weight_ns))

    def finish(self, partial: tuple[Tally, Sums], skeleton: Skeleton) -> list[_Spent]:
        (tally, in_work), labels, found = partial, skeleton.events.labels, []
        sampled_ns = {(row.thread, row.loop, row.cause): row.ns for row in in_work.rows()}
        for row in tally.filled().by("thread", "loop", "reason", "cause", "library").rows():
            if row.reason == Reason.RANGE:
                continue
            whose, ns, elapsed_ns = (row.thread, row.loop), row.ns, row.elapsed_ns
            for cause in _INTERRUPTIONS if row.reason in _WORK else ():
                if part := sampled_ns.get((*whose, cause)):
                    whole = sum(sampled_ns.get((*whose, one), 0) for one in (0, *_INTERRUPTIONS))
                    lost = row.ns * part // whole, row.elapsed_ns * part // whole
                    found.append(_Spent(*whose, cause.name.lower(), None, *lost))
                    ns, elapsed_ns = ns - lost[0], elapsed_ns - lost[1]
            # Having no core is not the doing of the library that it happened in.
            has_library = row.library and row.cause != SampleReason.STARVED
            library = labels[row.library].name if has_library else None
            found.append(_Spent(*whose, cause_name(row.reason, row.cause), library, ns, elapsed_ns))
        return found


def time_by_reason(run: Run, scope: Scope) -> list[ReasonTime]:
    """The average step's elapsed time, or with no loop its thread's time; the longest first."""
    totals: Counter[tuple[str | None, str | None]] = Counter()
    for row in run.result(CostsByReason(), scope.process):
        if scope.series and row.loop == scope.index:
            totals[row.reason, row.library] += row.elapsed_ns
        elif not scope.series and row.thread == scope.thread:
            totals[row.reason, row.library] += row.ns
    found = [ReasonTime(*key, per_step(ns, scope.count) or 0) for key, ns in totals.items()]
    return sorted(
        (row for row in found if row.ns), key=lambda r: (-r.ns, r.reason or "", r.library or "")
    )
