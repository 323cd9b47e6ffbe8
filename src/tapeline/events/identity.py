"""Which processes are ranks, and which ranks the trace lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tapeline.events import Process
from tapeline.schema.layout import GROUP_FACT, RANK_VARIABLES

_SUREST_FIRST = ("process group", *RANK_VARIABLES)
LARGEST_JOB = 1 << 20


def settle_ranks(processes: Sequence[Process]) -> None:
    """Takes the rank from launchers and helpers, which only saw it in their environment."""
    claims = [process for process in processes if process.rank is not None]
    by_rank, by_parent = defaultdict(list), defaultdict(list)
    for process in claims:
        by_rank[process.rank].append(process)
        by_parent[process.host, process.parent_pid].append(process)

    def is_beaten(process: Process) -> bool:
        mine, (born, ended) = _doubt(process), life_of(process)
        for other in by_rank[process.rank]:
            since, until = life_of(other)
            is_elder = _doubt(other) == mine and other.host == process.host and since < born
            if since < ended and born < until and (_doubt(other) < mine or is_elder):
                return True
        children = by_parent[process.host, process.pid]
        return process.is_worker or any(_doubt(child) < mine for child in children)

    for process in [one for one in claims if _doubt(one) and is_beaten(one)]:
        process.rank = None


def name_spawned(processes: Sequence[Process]) -> None:
    """What multiprocessing spawns is `python -c`, and runs its parent's script."""
    names = {(process.host, process.pid): process.name for process in processes}
    for process in processes:
        if process.name == "python" and process.parent_pid:
            process.name = names.get((process.host, process.parent_pid), process.name)


def life_of(process: Process) -> tuple[int, int]:
    """Its first and last known moments, recorded or not."""
    times = [process.start_ns, process.end_ns, *(time for gap in process.gaps for time in gap)]
    return min(times), max(times)


def moved(process: Process, ns: int) -> Process:
    """A copy whose times are `ns` later."""
    stated = process.stated_steps
    return replace(
        process,
        start_ns=process.start_ns + ns,
        end_ns=process.end_ns + ns,
        unread=[(start + ns, end + ns) for start, end in process.unread],
        gaps=[(start + ns, end + ns) for start, end in process.gaps],
        timed_gaps=[(start + ns, end + ns) for start, end in process.timed_gaps],
        horizon_ns=process.horizon_ns + ns,
        slow_steps=[(start + ns, end + ns) for start, end in process.slow_steps],
        epoch_ns=None if process.epoch_ns is None else process.epoch_ns - ns,
        stated_steps=stated and stated._replace(edges=[edge + ns for edge in stated.edges]),
    )


def _doubt(process: Process) -> int:
    return _SUREST_FIRST.index(process.rank_from) if process.rank_from in _SUREST_FIRST else 0


def attempts_of(processes: Iterable[Process]) -> list[int]:
    """For processes in order of start, how often each one's rank had run before."""
    seen: Counter[int | None] = Counter()
    found = []
    for process in processes:
        found.append(seen[process.rank])
        seen[process.rank] += 1
    return found


def world_size_of(ranks: Sequence[Process]) -> int | None:
    sizes = [process.world_size for process in ranks if process.world_size]
    return max(sizes) if sizes and max(sizes) <= LARGEST_JOB else None


def missing_ranks(ranks: Sequence[Process]) -> list[int]:
    """Where no process knew the job's size, only gaps show."""
    present = {process.rank or 0 for process in ranks}
    size = world_size_of(ranks) or min(max(present, default=0), LARGEST_JOB)
    return [rank for rank in range(size) if rank not in present]


def stated_groups(facts: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    """The members of each group, from a tape's facts about its process."""
    groups: dict[str, Sequence[int]] = {}
    for key, members in facts.items():
        if not key.startswith(GROUP_FACT):
            continue
        match members:
            case {"start": int(start), "stop": int(stop), "step": int(step)} if (
                step > 0 and 0 <= start < stop <= LARGEST_JOB
            ):
                groups[key.removeprefix(GROUP_FACT)] = range(start, stop, step)
            case list() if all(type(rank) is int for rank in members):
                groups[key.removeprefix(GROUP_FACT)] = members
    return groups


def rank_list(ranks: Iterable[int]) -> str:
    """As in "ranks 0, 2-127"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return f"rank{'s' * (len(ordered) > 1)} " + ", ".join(texts[:8]) + ", …" * (len(texts) > 8)
