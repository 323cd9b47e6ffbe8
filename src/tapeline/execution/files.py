"""Asks each file of a trace on its own, so that the trace is never loaded as a whole."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tapeline import progress
from tapeline.analysis.ranks.digest import digests_in_steps
from tapeline.analysis.ranks.merge import merge
from tapeline.analysis.ranks.rows import Ranks
from tapeline.errors import TraceError
from tapeline.events import Health, Process
from tapeline.execution import outcomes
from tapeline.execution.task import Task
from tapeline.model.choosing import no_such_steps
from tapeline.model.run import Run
from tapeline.model.selection import Selection
from tapeline.readers.opening import Files, find_files, open_files
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import is_beside_process_file

Result = TypeVar("Result")


@dataclass
class Reduced(Generic[Result]):
    origin_ns: int  # the file's time 0
    results: list[Result]
    troubles: list[Health]


@dataclass(eq=False)
class _Question(Task, Generic[Result]):
    is_tape: bool
    question: Callable[[Run], list[Result]]

    def do(self, shared: bytes) -> Reduced[Result]:
        events = open_files(Files([self.path], self.is_tape))
        results = self.question(Run(events))
        troubles = [row for row in events.health if row.process is None]
        return Reduced(events.origin_ns, results, troubles)


def ask_each_file(
    path: Path, question: Callable[[Run], list[Result]], ray: str | None = None
) -> tuple[list[Reduced[Result]], list[Health]]:
    """The files that could be read, in order, and what is wrong with any."""
    found = find_files(path)
    tasks = [
        _Question(file.absolute(), found.are_tapes, question)
        for file in found.files
        if not is_beside_process_file(file.name)
    ]
    done = dict(outcomes(tasks, ray, "reading the files"))
    read, troubles = [], list(found.health)
    for task in tasks:
        try:
            read.append(done[task].get())
            troubles += read[-1].troubles
        except TraceError as error:  # one bad file does not keep the others from being read
            # What is said of a folder with only this file in it is not true of the whole folder.
            message = str(error).rpartition(" holds no recording. ")[2]
            troubles.append(Health(None, HealthCode.NOT_READ, 1, message))
    if not read:
        raise TraceError(troubles[0].message if troubles else f"{path} holds no recording.")
    return read, troubles


def ranks_at(
    path: Path, ray: str | None = None, steps: str | None = None, only: Process | None = None
) -> Ranks:
    """No process ever holds more than one rank's events."""
    Selection(steps)  # steps that cannot be read are refused here, and not in a worker
    read, troubles = ask_each_file(path, functools.partial(digests_in_steps, steps), ray)
    origins = [result.origin_ns for result in read]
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
