"""What a worker is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from tapeline.errors import TraceError
from tapeline.events import Health
from tapeline.model.run import Run
from tapeline.readers.opening import Files, open_files
from tapeline.schema.health import HealthCode

Result = TypeVar("Result")


@dataclass(frozen=True)
class Task(Generic[Result]):
    """The question and its results travel between processes, so they must pickle."""

    path: Path
    is_tape: bool
    question: Callable[[Run], list[Result]]


@dataclass
class Reduced(Generic[Result]):
    path: Path
    origin_ns: int | None  # the file's time 0; None if it could not be read
    results: list[Result]
    troubles: list[Health]

    @classmethod
    def failed(cls, path: Path, message: str) -> "Reduced[Result]":
        return cls(path, None, [], [Health(None, HealthCode.NOT_READ, 1, message)])


def reduce_file(task: Task[Result]) -> Reduced[Result]:
    """One bad file does not keep the others from being read."""
    try:
        events = open_files(Files([task.path], task.is_tape))
        results = task.question(Run(events))
    except TraceError as error:
        # What is said of a folder with only this file in it is not true of the whole folder.
        return Reduced.failed(task.path, str(error).rpartition(" holds no recording. ")[2])
    troubles = [row for row in events.health if row.process is None]
    return Reduced(task.path, events.origin_ns, results, troubles)
