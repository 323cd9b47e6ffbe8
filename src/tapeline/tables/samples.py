"""The table `samples`."""

from functools import partial

import numpy as np

from tapeline.events import NONE, Column, Events, Label, nesting
from tapeline.events.detail import are_only_timed
from tapeline.events.nesting import Intervals
from tapeline.model.selected import Selected, Shown
from tapeline.schema.layout import SampleReason
from tapeline.tables.database import Database, Table
from tapeline.tables.private import stacks_in
from tapeline.tables.spilling import Batch


def _batch(selected: Selected, shown: Shown) -> Batch:
    structure, events = shown.structure, shown.structure.events
    samples = events.samples
    sees_operators = [events.sees_operators(thread) for thread in range(len(events.threads))]
    is_torch = events.labels.each(_is_torch)[samples.library]
    runs_torch = (samples.reason == SampleReason.AUTOGRAD) | (
        (samples.reason == SampleReason.LIBRARY) & is_torch
    )
    # Only the spans tell an operator from the rest of torch.
    runs_operator = runs_torch & _lie_in(events, structure.is_outermost & structure.is_operator)
    found = vars(samples) | {
        "running": structure.is_running,
        "reason": np.where(runs_operator, np.uint8(SampleReason.OPERATOR), samples.reason),
        "in_work": _lie_in(events, structure.is_outermost),
        "sees_operators": np.array(sees_operators, bool)[samples.thread]
        & ~are_only_timed(events, samples),
    }
    is_kept = selected.moments(samples.thread, samples.time_ns)
    return {name: column[is_kept] for name, column in found.items()}


def _samples(database: Database) -> str:
    batches = database.selected.each(
        partial(_batch, database.selected), "building the table samples"
    )
    table = database.from_batches(batches)
    used = database.sql(f"select distinct library from {table} where library != 0").fetchall()
    libraries = database.from_rows(
        "library int, library_name varchar",
        ((one, database.events.labels[one].name) for (one,) in used),
    )
    return f"""
        select process, tid, time_ns, weight_ns, if(running, 'running', 'waiting') as state,
            file, line, function, frames as stack,
            if(in_work or sees_operators, in_work, null) as in_operator,
            {[reason.name.lower() for reason in SampleReason if reason]}[reason] as reason,
            library_name as library
        from {table} s
            join _threads using (thread) join _sites on site = s.stack
            left join {stacks_in(database, table)} using (stack)
            left join {libraries} using (library)"""


def _is_torch(label: Label) -> bool:
    return label.name == "torch"


def _lie_in(events: Events, is_chosen: Column) -> Column:
    """Whether each sample is inside one of the chosen spans of its thread."""
    spans, samples = events.spans, events.samples
    found, chosen = np.zeros(len(samples), bool), np.flatnonzero(is_chosen)
    chosen_of = nesting.rows_by(spans.thread[chosen]) if len(samples) else {}
    for thread, rows in nesting.rows_by(samples.thread).items():
        mine = chosen[chosen_of[thread]]
        busy = Intervals.merged(spans.start_ns[mine], spans.end_ns(mine))
        found[rows] = busy.index_of(samples.time_ns[rows]) != NONE
    return found


TABLE = Table(_samples, needs=("_threads", "_sites"))
