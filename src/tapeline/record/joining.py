"""The side of a process that gets an invitation."""

from typing import Any

from tapeline.liveness import is_being_written
from tapeline.record import notes, session
from tapeline.record.config import Config
from tapeline.record.hooks import loader_spans


def accept(
    tape: str,
    options: dict[str, Any],
    leader: str,
    parent: int,
    name: str | None = None,
    batch: int | None = None,
) -> None:
    """A new process comes with its `name`, and a worker with the number of its next `batch`."""
    if leader and not is_being_written(leader):
        return  # the recording has ended while the invitation was on its way
    if session.join(session.Session(tape, Config.from_dict(options), leader=leader), name):
        notes.describe_process(parent=parent)  # and not the forkserver
    if batch is not None:
        loader_spans.number_next_fetch(batch)
