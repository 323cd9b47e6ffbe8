"""How many items a step holds, and what was counted."""

import json
import math
from typing import NamedTuple

import numpy as np

from tapeline.analysis.scope import Scope
from tapeline.analysis.time.modules import full_name
from tapeline.events import NONE
from tapeline.model.run import Run

DECLARED_ITEMS = "as told to tapeline.step()"
_MOST_STEPS = 0.9  # that must have items, for their mean to stand for all


class Items(NamedTuple):
    mean: float
    counted: str
    size: float | None  # of the average item, in elements


def items_of(run: Run, scope: Scope) -> Items | None:
    if not scope.series:
        return None
    skeleton, module = run.skeleton(scope.process), scope.series.sort.counts
    items = skeleton.units.items[scope.series.units]
    if not items.any() or (module and np.count_nonzero(items) < _MOST_STEPS * len(items)):
        return None
    if not module:
        return Items(float(items.mean()), DECLARED_ITEMS, None)
    calls = skeleton.calls.take((skeleton.calls.module == module) & (skeleton.calls.items > 0))
    calls = calls.take(scope.times.index_of(calls.start_ns) != NONE)
    labels, counts = np.unique(calls.batch, return_counts=True)
    shapes = [json.loads(run.events.labels[one].shapes or "[[]]")[0] for one in labels.tolist()]
    size = float(np.dot(list(map(math.prod, shapes)), counts) / max(1, calls.items.sum()))
    name = full_name(run.events.modules[module])
    return Items(float(items[items > 0].mean()), f"from the batches of {name}", size)
