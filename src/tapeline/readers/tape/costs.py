"""What each kind of event cost to record, from the recorder's timings of itself."""

from collections.abc import Mapping

from tapeline.readers.tape.file import RECORDS, FileHeader
from tapeline.schema.layout import ChunkKind, RecorderTask

# The hooks that one event runs, and the records that it writes.
_EVENTS = {
    "operator": ((RecorderTask.BEGIN_OPERATOR, RecorderTask.END_OPERATOR), (ChunkKind.SPANS,)),
    "allocation": (
        (RecorderTask.ALLOCATE, RecorderTask.FREE),
        (ChunkKind.ALLOCATIONS, ChunkKind.FREES),
    ),
    "span": ((RecorderTask.BEGIN_SPAN, RecorderTask.END_SPAN), (ChunkKind.SPANS,)),
    "call": ((RecorderTask.BEGIN_CALL, RecorderTask.END_CALL), (ChunkKind.SPANS,)),
}
_MOST_NS = 1_000_000  # more is damage


def event_costs(
    file: FileHeader, ns_per_tick: float, facts: Mapping[str, object]
) -> dict[str, int]:
    """Nanoseconds by kind of event. A kind that was too rare to be timed is left out."""

    def mean_ns(task: RecorderTask) -> float:
        ticks, count = file.costs[task]
        return max(0, ticks * ns_per_tick / count) if count > 0 else 0

    costs = {
        event: sum(map(mean_ns, hooks))
        + mean_ns(RecorderTask.ADD_CHUNK) * sum(RECORDS[kind].itemsize for kind in records)
        for event, (hooks, records) in _EVENTS.items()
        if file.costs[hooks[0]][1] > 0
    }
    for event in ("call", "line"):
        if isinstance(rehearsed := facts.get(f"{event}_ns"), int) and 0 < rehearsed < _MOST_NS:
            costs[event] = costs.get(event, 0) + rehearsed
    return {event: round(ns) for event, ns in costs.items() if 0 < ns < _MOST_NS}
