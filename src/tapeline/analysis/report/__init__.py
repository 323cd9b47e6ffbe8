"""Everything that the page shows. Where the terminal shows it too, it is the same rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapeline.analysis import device, lines, operators
from tapeline.analysis.memory import Alive, heaps
from tapeline.analysis.modules import ModuleTime, time_by_module
from tapeline.analysis.report import curves
from tapeline.analysis.report.flame import Flame, flames
from tapeline.analysis.report.source import SourceFile, source_files
from tapeline.analysis.report.tracks import Tracks, tracks_of
from tapeline.analysis.scope import scopes
from tapeline.analysis.summary import Summary, summarize
from tapeline.errors import ArgumentError
from tapeline.trace import progress
from tapeline.trace.events import Column, Thread
from tapeline.trace.tables import Tables

_ROWS = 5_000
_HEAPS = 16
_COUNTERS = 200
_POINTS = 60_000  # for all heaps, and again for all counters
_MOST_CHOSEN_SPANS = 5_000_000
_SPANS_AROUND_CHOSEN = 10_000


@dataclass(frozen=True)
class Ranking:
    rows: Sequence[Any]
    count: int  # of rows, before any were cut
    key: str  # the time that they are ranked by
    whole_ns: int  # what each row's share is of


@dataclass(frozen=True)
class Step:
    step: int
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class ProcessName:
    name: str | None
    rank: int | None
    host: str | None
    pid: int | None
    is_worker: bool
    end_ns: int


@dataclass(frozen=True)
class Report:
    summary: Summary
    is_imported: bool
    processes: list[ProcessName]
    threads: list[Thread]
    steps: list[curves.StepBar]
    typical_step: Step | None
    slowest_step: Step | None
    rankings: dict[str, Ranking]
    modules: list[ModuleTime]
    module_peak_bytes: list[int | None]  # row for row, children included
    files: list[SourceFile]
    flames: list[Flame]
    heaps: list[curves.HeapCurve]
    heap_count: int
    counters: list[curves.CounterCurve]
    counter_count: int
    marks: list[curves.Mark]
    mark_count: int


@dataclass(frozen=True)
class Timeline:
    tracks: Tracks
    whole_ns: tuple[int, int] | None  # a time in which nothing is merged, if elsewhere some is


def report_of(tables: Tables) -> Report:
    events, summary = tables.events, summarize(tables)
    progress.announce("working out the page's views")
    modules, every_heap = time_by_module(tables), heaps(tables)
    shown = every_heap[:_HEAPS]
    return Report(
        summary,
        events.is_imported,
        [
            ProcessName(p.name, p.rank, p.host, p.pid, p.is_worker, p.end_ns)
            for p in events.processes
        ],
        events.threads,
        curves.step_bars(tables),
        *_notable_steps(tables),
        {
            "op": _ranking(operators.time_by_operator(tables), "self_ns"),
            "shape": _ranking(operators.time_by_shape(tables), "self_ns"),
            "kernel": _ranking(device.time_by_kernel(tables), "total_ns"),
            "line": _ranking(lines.time_by_line(tables), "self_ns"),
            "function": _ranking(lines.time_by_function(tables), "self_ns"),
            "thread": _ranking(operators.time_by_thread(tables), "busy_ns"),
        },
        modules,
        _held_at_peak(modules, summary.peak),
        source_files(tables),
        flames(tables),
        [curves.heap_curve(tables, heap, _POINTS // len(shown)) for heap in shown],
        len(every_heap),
        *curves.counter_curves(tables, _COUNTERS, _POINTS),
        *curves.marks_of(tables),
    )


def timeline_of(tables: Tables, most: int, is_chosen: Column | None = None) -> Timeline:
    """Every span if there are at most `most`, or else the longest and those of a typical step.

    With `is_chosen`, those spans in an outline of the rest.
    """
    progress.announce("laying out the timeline")
    spans, step = tables.events.spans, _notable_steps(tables)[0]
    if is_chosen is not None:
        if (count := np.count_nonzero(is_chosen)) > _MOST_CHOSEN_SPANS:
            raise ArgumentError(
                f"Those steps have {count:,} spans, and a page holds {_MOST_CHOSEN_SPANS:,}. "
                "Choose fewer steps, or export them to Perfetto."
            )
        return Timeline(
            tracks_of(tables, is_chosen, _SPANS_AROUND_CHOSEN), _extent(tables, is_chosen)
        )
    if len(spans) <= most:
        return Timeline(tracks_of(tables, np.ones(len(spans), bool), 0), None)
    # Each span that is kept can part two merged boxes, so a quarter of the room is for spans.
    if step:
        in_step = (spans.start_ns < step.end_ns) & (spans.end_ns(slice(None)) > step.start_ns)
        in_step |= tables.steps.of_spans == step.step
        if np.count_nonzero(in_step) <= most // 4:
            return Timeline(tracks_of(tables, in_step, most // 4), (step.start_ns, step.end_ns))
    return Timeline(tracks_of(tables, np.zeros(len(spans), bool), most // 4), None)


def _extent(tables: Tables, is_chosen: Column) -> tuple[int, int]:
    """From the first chosen step's start to the last one's end, in the main process if it can."""
    spans, scope = tables.events.spans, scopes(tables)[0]
    rows = tables.structure.rows_of_process.get(scope.process, slice(0, 0))
    # A span around the whole loop is chosen too, and belongs to no step or to the first.
    has_chosen_child = np.zeros(len(spans) + 1, bool)
    has_chosen_child[spans.parent[is_chosen]] = True
    is_leaf = is_chosen & ~has_chosen_child[:-1]
    steps = tables.steps.of_spans[rows][is_leaf[rows]]
    if scope.loop and (steps := steps[steps >= 0]).size:
        return int(scope.loop.steps.start[steps.min()]), int(scope.loop.steps.end[steps.max()])
    return int(spans.start_ns[is_leaf].min()), int(spans.end_ns(is_leaf).max())


def _notable_steps(tables: Tables) -> tuple[Step | None, Step | None]:
    """The main process's median step past warm-up, and its slowest."""
    scope = scopes(tables)[0]
    if not scope.loop:
        return None, None
    numbers, (start, end) = np.flatnonzero(~scope.loop.is_warm_up), scope.times
    order = np.argsort(end - start, kind="stable")
    typical, slowest = (
        Step(int(numbers[row]), int(start[row]), int(end[row]))
        for row in (order[len(order) // 2], order[-1])
    )
    return typical, slowest


def _ranking(rows: Sequence[Any], key: str) -> Ranking:
    if any(getattr(row, "device_ns", None) for row in rows):
        key = "device_ns"
    return Ranking(rows[:_ROWS], len(rows), key, sum(getattr(row, key) or 0 for row in rows))


def _held_at_peak(modules: list[ModuleTime], peak: Alive | None) -> list[int | None]:
    held: Counter[tuple[str | None, str]] = Counter()
    for row in peak.by_module if peak else ():
        parts = row.module.split(".") if row.module else []
        for depth in range(len(parts) + 1):
            held[row.model, ".".join(parts[:depth])] += row.bytes
    return [held.get((row.model, row.module)) for row in modules]
