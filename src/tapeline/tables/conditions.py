"""Which rows of each public table a selection keeps."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tapeline.tables.database import Database

# The start and end of a row, for each table whose rows have a place in time.
_EXTENTS = {
    **dict.fromkeys(("marks", "counters"), ("time_ns", "time_ns")),
    **dict.fromkeys(("steps", "collectives"), ("start_ns", "start_ns + dur_ns")),
}
_CHOSEN_AS_READ = ("spans", "flows", "samples", "allocations")
_OF_PROCESSES = ("processes", "health")


def has_times(table: str) -> bool:
    return table in _EXTENTS or table in _CHOSEN_AS_READ


def condition(database: "Database", table: str) -> str:
    """Any table that is not named here has counted, or was built from, only what is selected."""
    selected = database.selected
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
        # A device runs late, so these were chosen by the step that launched them.
        return overlaps if selected.selection.time else "true"
    if table == "steps" and selected.selection.steps is not None:
        # Another thread's steps may run at the same time.
        steps = database.from_rows(
            "owner int, thread bigint, number int",
            (
                (loop.process, database.events.threads[loop.thread].tid, number)
                for loop in selected.run.all_loops
                for number in np.append(
                    loop.numbers[selected.selection.steps_of(loop)],
                    selected.selection.timed_of(loop).number,
                ).tolist()
            ),
        )
        return f"""{overlaps} and exists (from {steps}
            where owner = process and thread is not distinct from tid and number = step)"""
    return overlaps
