"""Answers `ranks` file by file, so that no process ever holds more than one rank's events."""

from pathlib import Path

from tapeline import progress
from tapeline.analysis.ranks.merge import merge
from tapeline.analysis.ranks.rows import Ranks
from tapeline.errors import TraceError
from tapeline.execution import on_ray, pool
from tapeline.execution.task import Reduced, Task
from tapeline.readers.opening import find_files
from tapeline.schema.layout import is_beside_process_file


def ranks_at(path: Path, ray: str | None = None) -> Ranks:
    found = find_files(path)
    tasks = [
        Task(file.absolute(), found.are_tapes)
        for file in found.files
        if not is_beside_process_file(file.name)
    ]
    results: dict[Path, Reduced] = {}
    for result in pool.reduced(tasks) if ray is None else on_ray.reduced(tasks, ray):
        results[result.path] = result
        progress.announce(f"reduced {len(results):,} of {len(tasks):,} files")
    in_order = [results[task.path] for task in tasks]
    troubles = [*found.health, *(row for result in in_order for row in result.troubles)]
    read = [result for result in in_order if result.origin_ns is not None]
    if not read:
        raise TraceError(troubles[0].message if troubles else f"{path} holds no recording.")

    origins = [result.origin_ns or 0 for result in read]
    if max(origins) - min(origins) >= 2**61:
        raise TraceError(f"The times in {path} lie over 70 years apart.")
    first_ns = min(origins)
    for result, origin_ns in zip(read, origins, strict=True):
        for digest in result.digests:
            digest.move(origin_ns - first_ns)
    progress.announce("matching collectives")
    return merge([digest for result in read for digest in result.digests], troubles)
