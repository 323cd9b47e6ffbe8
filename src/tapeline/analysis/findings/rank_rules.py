"""Why a job of several ranks is slow."""

from collections.abc import Iterator

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding, Ranked
from tapeline.analysis.ranks import ranks_of
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Run


def straggler(run: Run) -> Iterator[Ranked]:
    if len(ranks_in(run.events)) < 2 or len(run.processes) < len(run.events.processes):
        return
    found = ranks_of(run)
    if late := found.straggler:
        step_ns = max(rank.step_ns for rank in found.ranks if rank.rank == late.rank)
        ranks = (one for one in run.events.processes if one.rank == late.rank and not one.is_worker)
        process = next((one.process for one in ranks), None)
        finding = Finding(
            FindingCode.STRAGGLER,
            late.file,
            late.line,
            late.cost_ns,
            None,
            late.message,
            process=process,
            rank=late.rank,
        )
        yield late.cost_ns / max(1, step_ns), finding
