"""Puts the ranks' digests together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tapeline.analysis.ranks.digest import RankDigest
from tapeline.analysis.ranks.rows import CollectiveTime, Rank, RankProblem, Ranks
from tapeline.analysis.ranks.standing import Standing, standings_of
from tapeline.analysis.ranks.straggler import straggler_of
from tapeline.events import NONE, Health, nesting
from tapeline.events.identity import missing_ranks, settle_ranks, world_size_of
from tapeline.model.coverage import coverage_of, with_coverage
from tapeline.model.job.gaps import gaps_of
from tapeline.model.job.matching import match
from tapeline.model.job.waits import waits_of
from tapeline.schema.health import HealthCode

_STATUSES = (HealthCode.LIVE, HealthCode.DIED, HealthCode.CUT_SHORT)


def merge(digests: list[RankDigest], troubles: Sequence[Health]) -> Ranks:
    """`digests` count from one time 0. `troubles` are those of files, and not of a rank."""
    settle_ranks([digest.process for digest in digests])
    digests = [digest for digest in digests if digest.process.rank is not None]
    digests.sort(key=lambda one: (one.process.rank, one.process.start_ns, one.process.source or ""))
    processes = [digest.process for digest in digests]
    matches = match([digest.log for digest in digests])
    working = [digest for digest in digests if len(digest.log.calls)] or digests
    per_step = 2 * sum(digest.has_steps for digest in working) > len(working)
    standings = standings_of(digests, matches, waits_of(matches), per_step)

    coverage = coverage_of(processes)
    problems: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for one in standings:
        for row in with_coverage(one.digest.health, coverage):
            problems[row.code, row.message].add(one.rank)
    for row in troubles:
        problems.setdefault((row.code, row.message), set())
    for gap in gaps_of(processes, matches):
        problems[gap.code, gap.message].update(gap.ranks)
    return Ranks(
        world_size=world_size_of(processes),
        missing=missing_ranks(processes),
        per_step=per_step,
        ranks=[_rank(one) for one in standings],
        straggler=straggler_of(standings, per_step),
        collectives=_collectives(standings),
        health=[
            RankProblem(code, sorted(ranks), message)
            for (code, message), ranks in sorted(problems.items())
        ],
    )


def _rank(one: Standing) -> Rank:
    digest, process = one.digest, one.digest.process
    codes = {row.code for row in digest.health}
    return Rank(
        one.rank,
        process.host,
        process.pid,
        process.source,
        status=next((status for status in _STATUSES if status in codes), "ok"),
        steps=len(digest.window.start) * digest.has_steps,
        step_ns=one.step_ns,
        parts_ns=digest.parts_ns,
        collectives=len(digest.log.calls),
        wait_ns=one.wait_ns,
        transfer_ns=one.transfer_ns,
        late_ns=one.late_ns,
        times_last=int((one.waits.late_rank == one.rank).sum()),
        clock_offset_ns=(
            process.clock_offset_ns + one.match.clock.offset_ns if one.match.is_aligned else None
        ),
    )


@dataclass
class _Total:
    calls: Counter[int] = field(default_factory=Counter)  # of each rank
    sized: int = 0
    bytes: int = 0
    timed: int = 0
    dur_ns: int = 0
    waited_for: Counter[int] = field(default_factory=Counter)

    def mean(self, ns: int) -> int | None:
        return round(ns / self.timed) if self.timed else None


def _collectives(standings: Sequence[Standing]) -> list[CollectiveTime]:
    """Those past warm-up, with the most waiting first."""
    totals: defaultdict[tuple[str | None, str, str | None, int | None], _Total] = defaultdict(
        _Total
    )
    for one in standings:
        digest, calls = one.digest, one.digest.log.calls
        rows = np.flatnonzero(digest.window.index_of(calls.start_ns) != NONE)
        keys = calls.kind[rows].astype(np.int64) << 32 | digest.call_place[rows]
        order = np.argsort(keys, kind="stable")
        for key, part in nesting.runs(keys[order]):
            kind, place = digest.log.kinds[key >> 32], digest.call_places[key & 0xFFFFFFFF]
            total, same = totals[kind.group, kind.name, place.file, place.line], rows[order[part]]
            total.calls[one.rank] += len(same)
            if kind.bytes is not None:
                total.sized += len(same)
                total.bytes += kind.bytes * len(same)
            same = same[one.waits.wait_ns[same] != NONE]
            total.timed += len(same)
            total.dur_ns += int((calls.end_ns[same] - calls.start_ns[same]).sum())
            late, which = np.unique(one.waits.late_rank[same], return_inverse=True)
            waited = np.bincount(which, one.waits.wait_ns[same]).astype(np.int64)
            total.waited_for.update(dict(zip(late.tolist(), waited.tolist(), strict=True)))
    return [
        CollectiveTime(
            *key,
            ranks=len(total.calls),
            calls=max(total.calls.values()),
            bytes=round(total.bytes / total.sized) if total.sized else None,
            wait_ns=total.mean(total.waited_for.total()),
            transfer_ns=total.mean(total.dur_ns - total.waited_for.total()),
            late_rank=next((rank for rank, _ in total.waited_for.most_common(1)), None),
        )
        for key, total in sorted(totals.items(), key=lambda item: -item[1].waited_for.total())
    ]
