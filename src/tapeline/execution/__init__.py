"""Asks each file of a trace on its own: here, in a pool of processes, or on Ray."""

import functools
from collections.abc import Callable
from pathlib import Path

from tapeline import progress
from tapeline.analysis.ranks.digest import digests_in_steps
from tapeline.analysis.ranks.merge import merge
from tapeline.analysis.ranks.rows import Ranks
from tapeline.errors import TraceError
from tapeline.events import Health, Process
from tapeline.execution import on_ray, pool
from tapeline.execution.task import Reduced, Result, Task
from tapeline.model.choosing import no_such_steps
from tapeline.model.run import Run
from tapeline.model.selection import Selection
from tapeline.readers.opening import find_files
from tapeline.schema.layout import is_beside_process_file


def ask_each_file(
    path: Path, question: Callable[[Run], list[Result]], ray: str | None = None
) -> tuple[list[Reduced[Result]], list[Health]]:
    """The files that could be read, in order, and what is wrong with any."""
    found = find_files(path)
    tasks = [
        Task(file.absolute(), found.are_tapes, question)
        for file in found.files
        if not is_beside_process_file(file.name)
    ]
    results: dict[Path, Reduced[Result]] = {}
    for result in pool.reduced(tasks) if ray is None else on_ray.reduced(tasks, ray):
        results[result.path] = result
        progress.announce("reading the files", len(results) / len(tasks))
    in_order = [results[task.path] for task in tasks]
    troubles = [*found.health, *(row for result in in_order for row in result.troubles)]
    read = [result for result in in_order if result.origin_ns is not None]
    if not read:
        raise TraceError(troubles[0].message if troubles else f"{path} holds no recording.")
    return read, troubles


def ranks_at(
    path: Path, ray: str | None = None, steps: str | None = None, only: Process | None = None
) -> Ranks:
    """No process ever holds more than one rank's events."""
    Selection(steps)  # steps that cannot be read are refused here, and not in a worker
    read, troubles = ask_each_file(path, functools.partial(digests_in_steps, steps), ray)
    origins = [result.origin_ns or 0 for result in read]
    if max(origins) - min(origins) >= 2**61:
        raise TraceError(f"The times in {path} lie over 70 years apart.")
    first_ns = min(origins)
    for result, origin_ns in zip(read, origins, strict=True):
        for digest in result.results:
            digest.move(origin_ns - first_ns)
    progress.announce("matching collectives")
    digests = [digest for result in read for digest in result.results]
    found = merge(digests, troubles, only)
    if steps is not None and digests and not found.ranks:
        own = [one for one in digests if only is None or one.process.rank == only.rank]
        numbers = (number for one in own for number in one.step_numbers.tolist())
        raise no_such_steps(steps, numbers, f"Rank {only.rank}" if only else "The trace")
    return found
