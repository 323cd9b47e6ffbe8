"""Everything that the page shows. Where the terminal shows it too, it is the same rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tapeline import progress
from tapeline.analysis.memory.alive import Alive
from tapeline.analysis.memory.heaps import peaks_of
from tapeline.analysis.ranks import ranks_of
from tapeline.analysis.ranks.rows import Ranks
from tapeline.analysis.summary import Summary, summarize
from tapeline.analysis.time.modules import ModuleTime, paths_down_to
from tapeline.analysis.time.paths import CostsByPath
from tapeline.analysis.time.rankings import RANKINGS
from tapeline.analysis.time.threads import CostsByThread
from tapeline.events import Thread
from tapeline.model.run import Run
from tapeline.report.contents import curves
from tapeline.report.contents.flame import Flame, flames
from tapeline.report.contents.heaps import HeapCurve, HeapSizes, heap_curves
from tapeline.report.contents.source import OperatorsByLine, SourceFile, source_files

_RANKED_BY = {
    "op": "self_ns",
    "shape": "self_ns",
    "kernel": "total_ns",
    "line": "self_ns",
    "function": "self_ns",
    "thread": "busy_ns",
}
_ROWS = 5_000
_HEAPS = 16
_COUNTERS = 200
_POINTS = 60_000  # for all heaps, and again for all counters


@dataclass(frozen=True)
class Ranking:
    rows: Sequence[Any]
    count: int  # of rows, before any were cut
    key: str  # the time that they are ranked by
    whole_ns: int  # what each row's share is of


@dataclass(frozen=True)
class ProcessName:
    name: str | None
    rank: int | None
    host: str | None
    pid: int | None
    main_tid: int | None
    start_ns: int
    end_ns: int
    gaps: list[tuple[int, int]]  # in which it ran unrecorded


@dataclass(frozen=True)
class Report:
    summary: Summary
    is_imported: bool
    processes: list[ProcessName]
    threads: list[Thread]
    steps: list[curves.StepBar]
    typical_step: curves.StepBar | None
    slowest_step: curves.StepBar | None
    rankings: dict[str, Ranking]
    modules: list[ModuleTime]
    module_peak_bytes: list[int | None]  # row for row, children included
    files: list[SourceFile]
    flames: list[Flame]
    heaps: list[HeapCurve]
    heap_count: int
    counters: list[curves.CounterCurve]
    counter_count: int
    marks: list[curves.Mark]
    mark_count: int
    ranks: Ranks | None


def report_of(run: Run) -> Report:
    events = run.events
    summary = summarize(run, [CostsByThread(), CostsByPath.of(run), OperatorsByLine(), HeapSizes()])
    progress.announce("working out the page's views")
    modules, every_heap = list(RANKINGS["module"](run, False)), peaks_of(run)
    shown = every_heap[:_HEAPS]
    return Report(
        summary,
        events.is_imported,
        [
            ProcessName(
                p.name, p.rank, p.host, p.pid, p.main_thread_id, p.start_ns, p.end_ns, p.gaps
            )
            for p in events.processes
        ],
        events.threads,
        curves.step_bars(run),
        *curves.notable_steps(run),
        {by: _ranking(RANKINGS[by](run, False), key) for by, key in _RANKED_BY.items()},
        modules,
        _held_at_peak(modules, summary.peak),
        source_files(run),
        flames(run),
        heap_curves(run, shown, _POINTS // max(1, len(shown))),
        len(every_heap),
        *curves.counter_curves(run, _COUNTERS, _POINTS),
        *curves.marks_of(run),
        ranks_of(run) if len({p.rank for p in events.processes} - {None}) > 1 else None,
    )


def _ranking(rows: Sequence[Any], key: str) -> Ranking:
    if any(getattr(row, "device_ns", None) for row in rows):  # a kernel's time is its total
        key = "device_ns"
    return Ranking(rows[:_ROWS], len(rows), key, sum(getattr(row, key) or 0 for row in rows))


def _held_at_peak(modules: list[ModuleTime], peak: Alive | None) -> list[int | None]:
    held: Counter[tuple[str | None, str]] = Counter()
    for row in peak.by_module if peak else ():
        for path in paths_down_to(row.module or ""):
            held[row.model, path] += row.bytes
    return [held.get((row.model, row.module)) for row in modules]
