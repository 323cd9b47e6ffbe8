"""Which rows of each public table a selection keeps."""

from typing import TYPE_CHECKING

import numpy as np

from tapeline.model.selected import Selected
from tapeline.model.selection import FOREVER

if TYPE_CHECKING:
    from tapeline.tables.database import Database

# The start and end of a row, for each table whose rows have a place in time.
_EXTENTS = {
    **dict.fromkeys(("marks", "counters", "samples"), ("time_ns", "time_ns")),
    **dict.fromkeys(("steps", "collectives"), ("start_ns", "start_ns + dur_ns")),
    "allocations": (f"coalesce(alloc_ns, {-FOREVER})", f"coalesce(free_ns, {FOREVER})"),
}
_OF_SPANS = ("spans", "flows")
_OF_PROCESSES = ("processes", "health")


def has_times(table: str) -> bool:
    return table in _EXTENTS or table in _OF_SPANS


def condition(database: "Database", selected: Selected, table: str) -> str:
    """Any table that is not named here is an analysis, which has counted only what is selected."""
    if table in _OF_SPANS:
        kept = f"in (from {database.from_columns(id=np.flatnonzero(selected.spans))})"
        return f"id {kept}" if table == "spans" else f"from_id {kept} and to_id {kept}"
    if table in _OF_PROCESSES:
        return f"process is null or process in {list(database.run.processes)}"
    if table not in _EXTENTS:
        return "true"
    times = database.from_rows(
        "owner int, opens bigint, closes bigint",
        (
            (process, start, end)
            for process, found in enumerate(selected.times)
            for start, end in zip(found.start.tolist(), found.end.tolist(), strict=True)
        ),
    )
    start, end = _EXTENTS[table]
    overlaps = f"""exists (from {times}
        where owner = process and {start} < closes and greatest({end}, {start} + 1) > opens)"""
    if table == "collectives" and selected.selection.steps is not None:
        # A device runs late, and its work goes with the step that launched it.
        call = condition(database, selected, "spans").replace("id in", "span_id in", 1)
        return f"{call} and {overlaps}" if selected.selection.time else call
    if table == "steps" and selected.selection.steps is not None:
        # Another thread's steps may run at the same time.
        steps = database.from_rows(
            "owner int, thread bigint, number int",
            (
                (loop.process, database.events.threads[loop.thread].tid, number)
                for loop in database.whole.run.loops
                for number in loop.numbers[selected.selection.steps_of(loop)].tolist()
            ),
        )
        return f"""{overlaps} and exists (from {steps}
            where owner = process and thread is not distinct from tid and number = step)"""
    return overlaps
