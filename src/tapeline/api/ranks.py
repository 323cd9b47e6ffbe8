"""The one reading verb that needs no loaded trace: it reads each rank's file on its own."""

from pathlib import Path

from tapeline.events import Process
from tapeline.execution import ranks_at
from tapeline.render import ranks as draw_ranks
from tapeline.render.answer import Answer


def ranks_answer(
    location: Path,
    name: str,
    ray: str | None,
    limit: int | None,
    steps: str | None,
    only: Process | None = None,
) -> Answer:
    found = ranks_at(location, ray, steps, only)
    return Answer(found, lambda: draw_ranks.ranks(found, name, limit, steps, only))
