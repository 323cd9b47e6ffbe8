"""Which worker made the batch that a loop waited for."""

import json
from dataclasses import dataclass

import numpy as np

from tapeline.events import NONE, Column, Columns, Events, Flags, Int32s, Int64s, nesting
from tapeline.events.traits import Trait
from tapeline.model.structure import Structure


@dataclass
class Handovers(Columns):
    """Workers' fetches, and loops' waits for a batch that was then received."""

    is_fetch: Flags
    thread: Int32s
    label: Int32s  # of the fetch, or of the receiving; it says which batch
    at_ns: Int64s  # when that began
    span: Int32s  # the row of the fetch or the wait, where it was found
    start_ns: Int64s
    end_ns: Int64s


def handovers_in(structure: Structure, is_own: Column | bool = True) -> Handovers:
    spans = structure.spans
    rows = np.flatnonzero(structure.with_trait(Trait.BATCH_HANDOVER) & is_own)
    if not len(rows):
        return Handovers.of()
    is_fetch = structure.events.labels.have(Trait.BATCH_FETCH)[spans.label[rows]]
    waits = nesting.nearest(structure.opened_phase != 0, spans.parent)
    span = np.where(is_fetch, rows, waits[rows])
    found = Handovers.of(
        is_fetch=is_fetch,
        thread=spans.thread[rows],
        label=spans.label[rows],
        at_ns=spans.start_ns[rows],
        span=span,
        start_ns=spans.start_ns[span],
        end_ns=spans.end_ns(span),
    )
    return found.take(span != NONE)


def batch_links(events: Events, handovers: Handovers) -> tuple[Handovers, Handovers]:
    """Fetches, and row for row the waits for them."""
    handovers = handovers.take(np.lexsort((handovers.is_fetch, handovers.at_ns)))
    # A persistent worker starts counting again in each epoch, so the latest fetch is the one.
    fetches: dict[object, int] = {}
    pairs = []
    columns = (handovers.is_fetch.tolist(), handovers.thread.tolist(), handovers.label.tolist())
    for row, (is_fetch, thread, label) in enumerate(zip(*columns, strict=True)):
        process = events.processes[events.threads[thread].process]
        args = _numbers_in(events.labels[label].args)
        if is_fetch:
            fetches[process.host, process.pid, args.get("batch")] = row
        elif (key := (process.host, args.get("pid"), args.get("batch"))) in fetches:
            pairs.append((fetches[key], row))
    made, awaited = np.array(pairs, np.int64).reshape(-1, 2).T
    return handovers.take(made), handovers.take(awaited)


def _numbers_in(args: str | None) -> dict[str, int]:
    return {key: value for key, value in json.loads(args or "{}").items() if type(value) is int}
