"""What a worker is given, and what it gives back."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tapeline.errors import Error
from tapeline.readers.each import weight_of

# Work is weighed in bytes of tape.
_EACH_FILE = 400_000


@dataclass(eq=False)
class Task(ABC):
    """Work on one file. It travels between processes, as does its result, so both must pickle."""

    path: Path

    @abstractmethod
    def do(self, shared: bytes) -> Any:
        """`shared` is what all tasks of a pass have in common. It is sent to each worker once."""

    @property
    def weight(self) -> int:
        return _EACH_FILE + weight_of(self.path)


class Outcome(NamedTuple):
    result: Any = None
    error: Error | MemoryError | None = None

    def get(self) -> Any:
        if self.error:
            raise self.error
        return self.result


def attempt(task: Task, shared: bytes) -> Outcome:
    try:
        return Outcome(task.do(shared))
    except (Error, MemoryError) as error:
        return Outcome(error=error)
