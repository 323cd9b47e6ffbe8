"""Takes out of a run's timings the time in which the loop was ready and had no core."""

from dataclasses import replace

import numpy as np

from tapeline.analysis.diff.timings import Timings, View
from tapeline.trace.events import Column

_LEAST_STALL_NS = 200_000
_TIME_SLICE_NS = 3_000_000


def without_interruptions(timings: Timings, wait_ns: float) -> Timings:
    """The thread's CPU clock says how much was lost per step, and the spikes say where.

    No more than `wait_ns` goes, so that a step that is slow now and then stays so.
    What is sampled has been weighed by that clock already.
    """
    series = timings.series
    ns = np.array([one.ns for one in series])
    running = np.array([one.pace.slowed for one in series])[:, None]
    in_step = np.array([View.STEP in one.piece.views for one in series])[:, None]
    is_measured = np.array([not one.piece.is_sampled for one in series])[:, None]

    def per_step(values: Column) -> float:
        return float(timings.mean((values * in_step).sum(0)))

    usual = np.quantile(ns, 0.25, axis=1, keepdims=True).clip(0)
    is_spike = ns - usual > 0.5 * usual * running + _LEAST_STALL_NS / timings.steps
    lost = np.where(is_spike & is_measured, ns - usual, 0)
    # Between operators, a spike may be a longer sleep or a longer wait for another rank.
    between = np.array([one.piece.name is None for one in series])
    room = (timings.mean(ns) * running[:, 0]).clip(0) / timings.mean(lost).clip(1)
    lost[between] *= room[between, None].clip(max=1)
    in_spikes = per_step(lost)
    lost *= wait_ns / max(in_spikes, wait_ns)

    # A piece that outlasts a time slice is held up in every step, and so shows no spike.
    exposed = (ns - lost).clip(0) * running * is_measured * np.minimum(usual / _TIME_SLICE_NS, 1)
    if per_step(exposed) > 0:
        lost += exposed * min(0.9, max(0, wait_ns - in_spikes) / per_step(exposed))
    cleaned = [one._replace(ns=row) for one, row in zip(series, ns - lost, strict=True)]
    return replace(timings, series=cleaned)
