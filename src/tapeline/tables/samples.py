"""The table `samples`."""

import numpy as np

from tapeline.events import NONE, Column, Events, nesting
from tapeline.events.nesting import Intervals
from tapeline.schema.layout import SampleReason
from tapeline.tables.database import Database, Table


def _samples(database: Database) -> str:
    events, structure = database.events, database.whole.structure
    samples = events.samples
    sees_operators = [events.sees_operators(thread) for thread in range(len(events.threads))]
    is_torch = np.array([label.name == "torch" for label in events.labels])[samples.library]
    runs_torch = (samples.reason == SampleReason.AUTOGRAD) | (
        (samples.reason == SampleReason.LIBRARY) & is_torch
    )
    # Only the spans tell an operator from the rest of torch.
    runs_operator = runs_torch & _lie_in(events, structure.is_outermost & structure.is_operator)
    found = vars(samples) | {
        "running": structure.is_running,
        "reason": np.where(runs_operator, np.uint8(SampleReason.OPERATOR), samples.reason),
        "in_work": _lie_in(events, structure.is_outermost),
        "sees_operators": np.array(sees_operators, bool)[samples.thread],
    }
    libraries = database.from_rows(
        "library int, library_name varchar",
        ((one, events.labels[one].name) for one in np.unique(samples.library).tolist() if one),
    )
    return f"""
        select process, tid, time_ns, weight_ns, if(running, 'running', 'waiting') as state,
            file, line, function, frames as stack,
            if(in_work or sees_operators, in_work, null) as in_operator,
            {[reason.name.lower() for reason in SampleReason if reason]}[reason] as reason,
            library_name as library
        from {database.from_columns(**found)} s
            join _threads using (thread) join _sites on site = s.stack
            left join _stacks using (stack) left join {libraries} using (library)"""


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


TABLE = Table(_samples, needs=("_threads", "_sites", "_stacks"))
