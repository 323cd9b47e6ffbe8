"""The few estimators that a comparison needs."""

from typing import NamedTuple

import numpy as np

from tapeline.events import Column

_BATCHES = 8


class Estimate(NamedTuple):
    """Of the average step."""

    mean: float
    error: float  # one standard error; 0 with a single batch
    batches: int


def estimate(ns: Column, steps: Column | None = None) -> Estimate:
    """`ns` is per step, and `steps` says how many steps each value stands for, if not one.

    Neighbouring steps are alike, and so are no separate evidence. A few long stretches nearly are.
    """
    steps = np.ones(len(ns)) if steps is None else steps
    batches = min(_BATCHES, len(steps))
    firsts = np.arange(batches) * len(steps) // batches
    means = np.add.reduceat(ns * steps, firsts) / np.add.reduceat(steps, firsts)
    error = float(np.sqrt(means.var(ddof=1) / batches)) if batches > 1 else 0.0
    return Estimate(float(ns @ steps / steps.sum()), error, batches)


def student_t(two_sided: float, freedom: float) -> float:
    """The value that Student's t exceeds, up or down, with this probability."""
    # With t = sqrt(freedom) / tan(angle), the angle's density is sin(angle) ** (freedom - 1).
    edges = np.linspace(0, np.pi / 2, 4001)
    tail = np.cumsum(np.sin((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) / np.tan(np.interp(two_sided, tail / tail[-1], edges[1:])))
