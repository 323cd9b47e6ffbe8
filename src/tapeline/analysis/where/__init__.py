"""What each thread is inside now, or was when its process died, and what follows from that.

`recorded` finds how each process stands from a trace, and `observed` from a look at the process
itself. From there on the two are one: `grouping` makes the rows, and `verdict` the sentence, with
`holdups` for what ranks wait for.
"""

from collections.abc import Collection, Sequence

from tapeline.analysis.where.grouping import grouped
from tapeline.analysis.where.rows import Place, Standing, Verdict


def places(
    standings: Sequence[Standing], verdict: Verdict | None, processes: Collection[int] | None = None
) -> list[Place]:
    """Of some of the processes, or of all. The first has the verdict, which is about all."""
    chosen = [one for one in standings if processes is None or one.process.process in processes]
    rows = grouped(chosen, verdict.suspects if verdict else ())
    for row in rows[:1]:
        row.verdict = verdict
    return rows
