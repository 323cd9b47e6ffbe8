"""Which worker made the batch that a loop waited for."""

import json
from collections import defaultdict

import numpy as np

from tapeline.events import NONE, Column
from tapeline.events.traits import Trait
from tapeline.model.structure import Structure


def batch_links(structure: Structure) -> tuple[Column, Column]:
    """Rows of workers' fetches, and of the loop's waits for them."""
    events, spans = structure.events, structure.spans

    def rows_with(trait: Trait) -> list[tuple[int, str | None, dict[str, int]]]:
        rows = np.flatnonzero(structure.with_trait(trait))
        processes = structure.process_of_thread[spans.thread[rows]]
        return [
            (row, events.processes[process].host, _numbers_in(events.labels[label].args))
            for row, process, label in zip(rows.tolist(), processes, spans.label[rows], strict=True)
        ]

    fetches = defaultdict(list)
    for row, host, args in rows_with(Trait.BATCH_FETCH):
        pid = events.processes[events.threads[spans.thread[row]].process].pid
        fetches[host, pid, args.get("batch")].append(row)
    pairs = []
    for row, host, args in rows_with(Trait.BATCH_RECEIVE):
        # A persistent worker starts counting again in each epoch.
        candidates = fetches[host, args.get("pid"), args.get("batch")]
        earlier = [fetch for fetch in candidates if spans.start_ns[fetch] < spans.start_ns[row]]
        wait = spans.parent[row]
        while wait != NONE and not structure.opened_phase[wait]:
            wait = spans.parent[wait]
        if earlier and wait != NONE:
            pairs.append((earlier[-1], wait))
    made, awaited = np.array(pairs, np.int64).reshape(-1, 2).T
    return made, awaited


def _numbers_in(args: str | None) -> dict[str, int]:
    return {key: value for key, value in json.loads(args or "{}").items() if type(value) is int}
