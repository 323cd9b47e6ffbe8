"""The time in which the loop was ready and had no core: how much, whose doing, and where.

The evidence is each thread's state and CPU clock, from the kernel, and never the program's speed.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapeline.analysis.diff.timings import Timings, View
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column, Samples
from tapeline.events.kinds import Kind
from tapeline.events.nesting import Intervals
from tapeline.model.run import Run

_LEAST_SHARE = 0.03  # of the step; less could be the samples' own error
_LEAST_STALL_NS = 200_000
_TIME_SLICE_NS = 3_000_000


class CoreWaits(NamedTuple):
    """The loop's waits, less those that the job would have had on an empty machine too."""

    ns: Column  # in each step
    maybe_own: float  # the share of them that the job's other threads can account for


def core_waits(run: Run, scope: Scope) -> CoreWaits | None:
    """None without samples of the loop."""
    parts = (_around_edges(samples, scope) for samples in run.samples(scope.process))
    time_ns, waited_ns, ran_ns = np.concatenate([np.zeros((3, 0), np.int64), *parts], axis=1)
    if (scope.times.index_of(time_ns) == NONE).all():
        return None

    def in_each_step(ns: Column) -> Column:
        start, end = (np.interp(edge, time_ns, np.cumsum(ns)) for edge in scope.times)
        return scope.by_unit(end - start)

    waits = in_each_step(waited_ns)
    cpu_ns, threads = in_each_step(ran_ns).sum(), _busy_threads(run, scope)
    cores = run.events.processes[scope.process].cores
    own_ns = cpu_ns * max(0, threads / cores - 1) if cores else 0
    left_ns = waits.sum() - own_ns
    if left_ns <= _LEAST_SHARE * scope.times.ns:
        return CoreWaits(np.zeros(len(waits)), 0)
    # Spare cores prove nothing: a container's quota, or pinning, makes threads take turns too.
    others_ns = max(cpu_ns * (threads - 1), _cpu_of_other_threads(run, scope))
    return CoreWaits(
        waits * left_ns / waits.sum(), float(np.clip((others_ns - own_ns) / left_ns, 0, 1))
    )


def _around_edges(samples: Samples, scope: Scope) -> Column:
    """The loop's samples on both sides of each step's start and end: the time of each, and how
    long the thread has waited and run since the one before.
    """
    samples = samples.take(samples.thread == scope.thread)
    samples = samples.take(np.argsort(samples.time_ns, kind="stable"))
    if not len(samples):
        return np.zeros((3, 0), np.int64)
    edges = np.append(*scope.times)
    after = np.append(*(samples.time_ns.searchsorted(edges, side) for side in ("left", "right")))
    rows = np.unique(np.r_[0, after - 1, after, len(samples)].clip(0, len(samples) - 1))
    amounts = samples.weight_ns * samples.running - samples.cpu_ns, samples.cpu_ns
    return np.stack(
        [samples.time_ns[rows], *(np.diff(ns.cumsum()[rows], prepend=0) for ns in amounts)]
    )


def _on_the_host(run: Run, scope: Scope) -> list[int]:
    processes = run.events.processes
    return [one.process for one in processes if one.host == processes[scope.process].host]


def _busy_threads(run: Run, scope: Scope) -> float:
    """Python's or not. By the median, since the count now and then includes tapeline's own."""
    threads = 0.0
    for number in _on_the_host(run, scope):
        process, census = (
            run.events.processes[number],
            run.skeleton(number).points(Kind.BUSY_THREADS),
        )
        counts = census.value[scope.times.index_of(census.time_ns) != NONE]
        if len(counts):
            life = Intervals.of(process.start_ns, process.end_ns)
            share = scope.times.within(life)[0] / max(1, scope.times.ns)
            threads += float(np.median(np.nan_to_num(counts).clip(0, 1e6))) * share
    return threads


def _cpu_of_other_threads(run: Run, scope: Scope) -> int:
    cpu_ns = 0
    for samples in itertools.chain.from_iterable(map(run.samples, _on_the_host(run, scope))):
        is_other = (samples.thread != scope.thread) & (
            scope.times.index_of(samples.time_ns) != NONE
        )
        cpu_ns += int(samples.cpu_ns[is_other].sum())
    return cpu_ns


def without_core_waits(timings: Timings, wait_ns: float) -> Timings:
    """The thread's CPU clock says how much was lost per step, and the spikes say where.

    No more than `wait_ns` goes, so that a step that is slow now and then stays so.
    What is sampled has been weighed by that clock already.
    """
    series = timings.series
    ns = np.array([one.ns for one in series])
    running = np.array([one.running for one in series])[:, None]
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
