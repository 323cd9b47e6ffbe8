"""Has workers read through the JSON files of a trace, which is most of the work of importing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapeline.execution import outcomes, pool
from tapeline.execution.task import Task
from tapeline.readers.each import Read, here


@dataclass(eq=False)
class _Reading(Task):
    read: Read
    room: str | None

    def do(self, shared: bytes) -> Any:
        return self.read(self.path, self.room)


def each_file(
    ray: str | None, read: Read, paths: Sequence[Path], room: str | None
) -> Iterator[tuple[Path, Any]]:
    """After `ray`, an `EachFile`."""
    # Another node does not see this one's temporary folder.
    tasks = {_Reading(path.absolute(), read, room if ray is None else None): path for path in paths}
    if ray is None and not pool.is_worthwhile(list(tasks)):
        return here(read, paths, room)
    return (
        (tasks[task], one.get()) for task, one in outcomes(list(tasks), ray, "reading the files")
    )
