"""What each kind of event cost to record, from the recorder's timings of itself."""

from collections.abc import Mapping

from tapeline.layout import Chore, ChunkKind
from tapeline.trace.tape_format import RECORDS, FileHeader

# The hooks that one event runs, and the records that it writes.
_EVENTS = {
    "operator": ((Chore.BEGIN_OPERATOR, Chore.END_OPERATOR), (ChunkKind.SPANS,)),
    "allocation": ((Chore.ALLOCATE, Chore.FREE), (ChunkKind.ALLOCATIONS, ChunkKind.FREES)),
    "span": ((Chore.BEGIN_SPAN, Chore.END_SPAN), (ChunkKind.SPANS,)),
    "call": ((Chore.BEGIN_CALL, Chore.END_CALL), (ChunkKind.SPANS,)),
}
_MOST_NS = 1_000_000  # more is damage


def event_costs(
    file: FileHeader, ns_per_tick: float, facts: Mapping[str, object]
) -> dict[str, int]:
    """Nanoseconds by kind of event. A kind that was too rare to be timed is left out."""

    def mean_ns(chore: Chore) -> float:
        ticks, count = file.costs[chore]
        return max(0, ticks * ns_per_tick / count) if count > 0 else 0

    costs = {
        event: sum(map(mean_ns, hooks))
        + mean_ns(Chore.ADD_CHUNK) * sum(RECORDS[kind].itemsize for kind in records)
        for event, (hooks, records) in _EVENTS.items()
        if file.costs[hooks[0]][1] > 0
    }
    for event in ("call", "line"):
        if isinstance(rehearsed := facts.get(f"{event}_ns"), int) and 0 < rehearsed < _MOST_NS:
            costs[event] = costs.get(event, 0) + rehearsed
    return {event: round(ns) for event, ns in costs.items() if 0 < ns < _MOST_NS}
