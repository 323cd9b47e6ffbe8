"""The few estimators that a comparison needs."""

import numpy as np

from tapeline.trace.events import Column

_BATCHES = 8


def weighted_median(values: Column, weights: Column) -> Column:
    """Along the first axis."""
    order = np.argsort(values, axis=0)
    below = np.cumsum(weights[order], axis=0)
    middle = np.take_along_axis(order, (below >= below[-1] / 2).argmax(0)[None], 0)
    return np.take_along_axis(values, middle, 0)[0]


def batch_means(ns: Column, steps: Column) -> Column:
    """The means of a few long stretches of steps.

    Neighbouring steps are alike, and so are no separate evidence. These nearly are.
    """
    batches = min(_BATCHES, len(steps))
    firsts = np.arange(batches) * len(steps) // batches
    return np.add.reduceat(ns * steps, firsts) / np.add.reduceat(steps, firsts)


def student_t(two_sided: float, freedom: float) -> float:
    """The value that Student's t exceeds, up or down, with this probability."""
    # With t = sqrt(freedom) / tan(angle), the angle's density is sin(angle) ** (freedom - 1).
    edges = np.linspace(0, np.pi / 2, 4001)
    tail = np.cumsum(np.sin((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) / np.tan(np.interp(two_sided, tail / tail[-1], edges[1:])))
