"""What a worker is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tapeline.analysis.ranks.digest import RankDigest, digests_of
from tapeline.errors import TraceError
from tapeline.events import Health
from tapeline.model.steps import Steps
from tapeline.model.structure import Structure
from tapeline.readers.opening import Files, open_files
from tapeline.schema.health import HealthCode


class Task(NamedTuple):
    path: Path
    is_tape: bool


@dataclass
class Reduced:
    path: Path
    origin_ns: int | None  # the file's time 0; None if it could not be read
    digests: list[RankDigest]
    troubles: list[Health]

    @classmethod
    def failed(cls, path: Path, message: str) -> "Reduced":
        return cls(path, None, [], [Health(None, HealthCode.NOT_READ, 1, message)])


def reduce_file(task: Task) -> Reduced:
    """One bad file does not keep the other ranks from being compared."""
    try:
        events = open_files(Files([task.path], task.is_tape))
        structure = Structure(events)
        digests = list(digests_of(structure, Steps(structure)))
    except TraceError as error:
        # What is said of a folder with only this file in it is not true of the whole folder.
        return Reduced.failed(task.path, str(error).rpartition(" holds no recording. ")[2])
    troubles = [row for row in events.health if row.process is None]
    return Reduced(task.path, events.origin_ns, digests, troubles)
