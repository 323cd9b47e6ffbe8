"""Which part of a run a trace covers, once its start has been dropped or if it skips steps."""

from collections.abc import Iterable, Sequence

from tapeline.events import Health, Process
from tapeline.events.identity import life_of
from tapeline.model.skeleton import recorded, watched
from tapeline.schema.health import HealthCode
from tapeline.units import duration

_SAME_MOMENT_NS = 50_000_000


def coverage_of(processes: Sequence[Process]) -> str | None:
    """A sentence, or None if nothing was dropped."""
    starts = [one.horizon_ns for one in processes if one.has_dropped_start]
    born = min((life_of(one)[0] - one.job_age_ns for one in processes), default=0)
    earliest = min((process.start_ns for process in processes), default=0)
    if not starts and earliest - born > _SAME_MOMENT_NS and any(p.job_age_ns for p in processes):
        starts = [earliest] * len(processes)
    if not starts:
        return None
    first, last = min(starts) - born, max(starts) - born
    end = max(process.end_ns for process in processes) - born
    digits = 0 if end - last >= 100e9 else 1 if end - last >= 10e9 else 3
    since, until = (f"{ns / 1e9:,.{digits}f} s" for ns in (last, end))
    has_slow_steps = any(process.slow_steps for process in processes)
    earlier = first < last or len(starts) < len(processes)
    return (
        f"This covers the run from {since} to {until} after its start"
        + ", and earlier parts for some processes" * earlier
        + ", and slow steps from before that where --steps selects them" * has_slow_steps
        + "."
    )


def extent_of(processes: Sequence[Process]) -> str | None:
    """What totals are of, where that is not the whole run."""
    sentences = [coverage_of(processes)]
    if timed := [one for one in processes if one.timed_gaps]:
        main = min(timed, key=lambda one: (one.is_worker, one.rank or 0))
        in_full_ns, all_ns = recorded(main).ns, watched(main).ns
        sentences.append(
            f"One step in {main.every:,} is recorded in full, so totals of the whole run "
            f"cover {duration(in_full_ns)} of its {duration(all_ns)}."
        )
    return " ".join(filter(None, sentences)) or None


def with_coverage(rows: Iterable[Health], coverage: str | None) -> list[Health]:
    """A file says why it dropped events. What is left depends on the job's other files too."""
    rows = list(rows)
    code = (
        HealthCode.RING
        if any(row.code == HealthCode.RING for row in rows)
        else HealthCode.PROCESSES_DROPPED
    )
    return [
        row._replace(message=f"{coverage} {row.message}") if coverage and row.code == code else row
        for row in rows
    ]
