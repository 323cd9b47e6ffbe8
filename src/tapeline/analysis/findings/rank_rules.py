"""Why a job of several ranks is slow."""

from collections.abc import Iterator

from tapeline.analysis.findings.codes import FindingCode
from tapeline.analysis.findings.evidence import Finding, Ranked
from tapeline.analysis.ranks import ranks_of
from tapeline.model.job.loading import ranks_in
from tapeline.model.run import Run


def straggler(run: Run) -> Iterator[Ranked]:
    if len(ranks_in(run.events)) < 2:
        return
    found = ranks_of(run)
    if late := found.straggler:
        step_ns = max(rank.step_ns for rank in found.ranks if rank.rank == late.rank)
        finding = Finding(
            FindingCode.STRAGGLER, late.file, late.line, late.cost_ns, None, late.message
        )
        yield late.cost_ns / max(1, step_ns), finding
