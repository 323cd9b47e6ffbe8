"""Does work on each file of a trace on its own: here, in a pool of processes, or on Ray."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from tapeline import progress
from tapeline.execution import on_ray, pool
from tapeline.execution.task import Outcome, Task

Some = TypeVar("Some", bound=Task)


def outcomes(
    tasks: Sequence[Some], ray: str | None, activity: str, shared: bytes = b""
) -> Iterator[tuple[Some, Outcome]]:
    """In any order. `ray` is the address of a cluster."""
    progress.announce(activity, 0)
    found = pool.outcomes(tasks, shared) if ray is None else on_ray.outcomes(tasks, shared, ray)
    for count, one in enumerate(found, 1):
        progress.announce(activity, count / len(tasks))
        yield one
