"""Why a job of several ranks is slow."""

from collections.abc import Iterator

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import STARVED, Finding, Ranked
from tapeline.analysis.ranks import ranks_of
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.cores import core_use
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Run
from tapeline.model.units import MAIN_LOOP


def straggler(run: Run) -> Iterator[Ranked]:
    if len(ranks_in(run.events)) < 2 or len(run.processes) < len(run.events.processes):
        return
    found = ranks_of(run)
    if (late := found.straggler) and late.cost_ns > 2 * _longest_wait_for_a_core(run):
        step_ns = max(rank.step_ns for rank in found.ranks if rank.rank == late.rank)
        ranks = (one for one in run.events.processes if one.rank == late.rank and not one.is_worker)
        process = next((one.process for one in ranks), None)
        finding = Finding(
            FindingCode.STRAGGLER,
            late.file,
            late.line,
            late.saving_ns,
            None,
            late.message,
            process=process,
            rank=late.rank,
        )
        yield late.cost_ns / max(1, step_ns), finding


def _longest_wait_for_a_core(run: Run) -> int:
    """In a step, of the ranks that are short of cores. Any of those can be late by chance."""
    every = (core_use(run, scope) for scope in scopes(run) if scope.index <= MAIN_LOOP)
    return max(
        (one.starved_ns for one in every if one and one.starved_ns >= STARVED * one.of_ns),
        default=0,
    )
