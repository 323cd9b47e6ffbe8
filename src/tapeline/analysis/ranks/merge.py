"""Puts the ranks' digests together."""

from collections import defaultdict
from collections.abc import Sequence

from tapeline.analysis.ranks.by_place import calls_by_place
from tapeline.analysis.ranks.digest import RankDigest
from tapeline.analysis.ranks.rows import Rank, RankProblem, Ranks
from tapeline.analysis.ranks.standing import Standing, standings_of
from tapeline.analysis.ranks.straggler import straggler_of
from tapeline.events import Health, Process
from tapeline.events.identity import missing_ranks, settle_ranks, world_size_of
from tapeline.model.coverage import coverage_of, with_coverage
from tapeline.model.job.gaps import gaps_of
from tapeline.model.job.matching import match
from tapeline.model.job.waits import waits_of
from tapeline.schema.health import HealthCode

_STATUSES = (HealthCode.LIVE, HealthCode.DIED, HealthCode.CUT_SHORT)


def merge(
    digests: list[RankDigest], troubles: Sequence[Health], only: Process | None = None
) -> Ranks:
    """`digests` count from one time 0. `troubles` are those of files, and not of a rank.

    All ranks are compared even if the rows are `only` one's.
    """
    settle_ranks([digest.process for digest in digests])
    digests = [digest for digest in digests if digest.process.rank is not None]
    digests.sort(key=lambda one: (one.process.rank, one.process.start_ns, one.process.source or ""))
    processes = [digest.process for digest in digests]
    matches = match([digest.log for digest in digests])
    working = [digest for digest in digests if digest.log.communicates] or digests
    per_step = 2 * sum(digest.has_steps for digest in working) > len(working)
    standings = standings_of(digests, matches, waits_of(matches), per_step)

    shown = [one for one in standings if only is None or _is_same(one.digest.process, only)]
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
        ranks=[_rank(one) for one in shown],
        straggler=straggler_of(standings, per_step),
        collectives=calls_by_place(shown),
        health=[
            RankProblem(code, sorted(ranks), message)
            for (code, message), ranks in sorted(problems.items())
        ],
    )


def _is_same(one: Process, other: Process) -> bool:
    """A file that is read alone numbers its processes from 0."""
    return (one.rank, one.pid, one.source) == (other.rank, other.pid, other.source)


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
