"""The one reading verb that needs no loaded trace: it reads each rank's file on its own."""

from dataclasses import replace
from pathlib import Path

from tapeline.events import Process
from tapeline.execution.files import ranks_at
from tapeline.render import ranks as draw_ranks
from tapeline.render.answer import Answer
from tapeline.render.limits import most_telling_ranks, printed_rows


def ranks_answer(
    location: Path,
    name: str,
    ray: str | None,
    limit: int | None,
    steps: str | None,
    only: Process | None = None,
) -> Answer:
    printed = printed_rows(limit, 16)
    found = ranks_at(location, ray, steps, only)
    kept = replace(found, ranks=most_telling_ranks(found.ranks, limit))
    return Answer(kept, lambda: draw_ranks.ranks(found, name, printed, steps, only))
