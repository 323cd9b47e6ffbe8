"""What a job's figures lack, or rest on a guess for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tapeline.events import Process
from tapeline.events.identity import attempts_of, missing_ranks, rank_list
from tapeline.model.job.matching import Match
from tapeline.schema.health import HealthCode

_HANG_NS = 1_000_000_000  # in a live job, some collective is always under way


class Gap(NamedTuple):
    code: HealthCode
    ranks: list[int]
    message: str


def gaps_of(ranks: Sequence[Process], matches: Sequence[Match]) -> Iterator[Gap]:
    def those(is_affected: Iterator[object]) -> list[int]:
        chosen = zip(matches, is_affected, strict=True)
        return sorted({one.log.process.rank or 0 for one, affected in chosen if affected})

    if missing := missing_ranks(ranks):
        yield Gap(
            HealthCode.MISSING_RANKS,
            missing,
            f"The trace lacks {rank_list(missing)}, so waits are only for the ranks that it has. "
            "Copy every host's files into one folder.",
        )
    tries = zip(ranks, attempts_of(ranks), strict=True)
    if again := sorted({process.rank or 0 for process, attempt in tries if attempt}):
        yield Gap(
            HealthCode.REPEATED_RANKS,
            again,
            f"The trace has {rank_list(again)} more than once, as after a restart. "
            "Each attempt's collectives are matched among themselves.",
        )
    yield from _hang(matches)
    if guessed := those(one.inferred > _monitored(one) for one in matches):
        # The first rank is not matched to any, but the others are to it.
        guessed += those(len(one.log.calls) and not one.log.calls.seq.any() for one in matches)
        yield Gap(
            HealthCode.COLLECTIVES_INFERRED,
            sorted(set(guessed)),
            "Collectives have no usable sequence numbers here, and were matched by name, size and "
            "time. Subgroups that run in step may be taken for one.",
        )
    has_work = ((one.log.calls.is_timed | one.log.calls.is_stuck) for one in matches)
    if untimed := those(len(flags) and not flags.any() for flags in has_work):
        yield Gap(
            HealthCode.COLLECTIVES_UNTIMED,
            untimed,
            "The trace has the calls of collectives but not their work, so waits are unknown. "
            "For NCCL, record the GPU's kernels too.",
        )


def _hang(matches: Sequence[Match]) -> Iterator[Gap]:
    """The first collective that never ended, and which of its group never called it."""
    for one in sorted(matches, key=_stuck_since)[:1]:
        log, calls = one.log, one.log.calls
        rows = np.flatnonzero(calls.is_stuck & (calls.end_ns - calls.start_ns >= _HANG_NS))
        if not len(rows):
            return
        kind, seq = log.kinds[calls.kind[rows[0]]], calls.seq[rows[0]]
        job = {m.log.process.rank or 0: m for m in matches if m.attempt == one.attempt}
        came = [rank for rank, m in job.items() if (m.collective == one.collective[rows[0]]).any()]
        members = (log.process.groups or {}).get(kind.group or "", ())
        absent = sorted(rank for rank in job.keys() - set(came) if rank in members)
        which = f"{kind.name} {seq} of group {kind.group}" if seq else kind.name
        why = f" It was never called by {rank_list(absent)}." if absent else ""
        message = f"{which} did not end on {rank_list(came)}.{why}"
        yield Gap(HealthCode.COLLECTIVE_UNFINISHED, sorted(came), message)


def _stuck_since(one: Match) -> float:
    start = one.clock.aligned(one.log.calls.start_ns[one.log.calls.is_stuck])
    return float(start.min()) if len(start) else np.inf


def _monitored(one: Match) -> int:
    """These never have a number, and there is no mistaking them."""
    is_monitored = np.array([kind.name == "monitored_barrier" for kind in one.log.kinds], bool)
    return int(is_monitored[one.log.calls.kind].sum())
