"""What a trace lacks, with like rows of its health together."""

from collections import defaultdict
from dataclasses import dataclass

from tapeline.events import Events, Health


@dataclass(frozen=True)
class Problem:
    code: str
    count: int
    processes: list[int]
    message: str


def problems(events: Events) -> list[Problem]:
    groups: defaultdict[tuple[str, str], list[Health]] = defaultdict(list)
    for row in events.health:
        groups[str(row.code), row.message].append(row)
    return [
        Problem(
            code,
            sum(row.count for row in rows),
            sorted(row.process for row in rows if row.process is not None),
            message,
        )
        for (code, message), rows in sorted(groups.items())
    ]
