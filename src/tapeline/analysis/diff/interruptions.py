"""Takes out of a run's timings the time in which other programs had its core."""

from dataclasses import replace

import numpy as np

from tapeline.analysis.diff.timings import Timings, View

_LEAST_STALL_NS = 200_000
_TIME_SLICE_NS = 3_000_000


def without_interruptions(timings: Timings, wait_ns: float) -> Timings:
    """The thread's CPU clock says how much was lost per step, and the spikes say where.

    No more than `wait_ns` goes, so that a step that is slow now and then stays so.
    """
    series = timings.series
    ns = np.array([one.ns for one in series])
    running = np.array([one.pace.slowed for one in series])[:, None]
    in_step = np.array([View.STEP in one.piece.views for one in series])[:, None]
    running_ns = float(timings.mean((ns * running * in_step).sum(0)))
    wait_ns = min(wait_ns, 0.9 * running_ns)
    if wait_ns <= 0:
        return timings

    usual = np.quantile(ns, 0.25, axis=1, keepdims=True).clip(0)
    is_spike = in_step & (ns - usual > 0.5 * usual * running + _LEAST_STALL_NS / timings.steps)
    lost = np.where(is_spike, ns - usual, 0)
    in_spikes = float(timings.mean(lost.sum(0)))
    lost *= wait_ns / max(in_spikes, wait_ns)

    # A piece that outlasts a time slice is held up in every step, and so shows no spike.
    rest = (ns - lost).clip(0) * running * in_step
    exposed = rest * np.minimum(usual / _TIME_SLICE_NS, 1)
    if (exposed_ns := timings.mean(exposed.sum(0))) > 0:
        lost += exposed * min(0.9, max(0, wait_ns - in_spikes) / exposed_ns)

    lost = np.where(in_step, lost, ns * running * wait_ns / running_ns)
    cleaned = [one._replace(ns=row) for one, row in zip(series, ns - lost, strict=True)]
    return replace(timings, series=cleaned)
