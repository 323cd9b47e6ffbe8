"""A run's account, step by step, in the pieces that another run's can be matched against."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapeline.analysis.device import parts_of_work
from tapeline.analysis.device.work import device_of
from tapeline.analysis.diff.core_waits import without_core_waits
from tapeline.analysis.diff.step_times import step_times
from tapeline.analysis.diff.timings import Piece, Series, Timings, View
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.events.nesting import at
from tapeline.events.sums import Sums
from tapeline.events.traits import Trait
from tapeline.model.account.entries import PARTS, Part, Reason, is_sample, is_work, part_name
from tapeline.model.account.tally import Tally
from tapeline.model.run import Reduction, Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.window import Need, Window

_MOST_COLUMNS = 128
_EVERY_VIEW = View.STEP | View.CODE | View.OPERATOR
_VIEWS = {Reason.RANGE: View.OPERATOR, Reason.TRACED: View.OPERATOR | View.CODE}


@dataclass(frozen=True, eq=False)
class _ByColumn(Reduction[Tally, Tally]):
    column_of_unit: Column  # NONE for what is left out; the last is for time in no unit
    needs = Need.ACCOUNT

    def reduce(self, window: Window) -> Tally:
        entries, structure, samples = window.measured_account, window.structure, window.samples
        entries = entries.take(self.column_of_unit[entries.unit] != NONE)
        payer = at(structure.work, entries.span, NONE)
        keys = {
            "column": self.column_of_unit[entries.unit],
            "place": window.glossary.place_of_site[entries.site],
            "label": at(window.spans.label, np.where(payer == NONE, entries.span, payer), NONE),
        }
        # A thread that wanted a core has had only what its clock says.
        had_core = np.where(structure.is_running, samples.cpu_ns, samples.weight_ns)
        return Tally.of(entries, window.units, keys, with_core_ns=at(had_core, entries.sample))

    def finish(self, partial: Tally, skeleton: Skeleton) -> Tally:
        return partial


class Meter:
    """Measures one run's steps, on the host and on the device."""

    def __init__(self, run: Run, scope: Scope) -> None:
        self.run, self.scope = run, scope
        count, units = scope.count, run.skeleton(scope.process).units
        column = np.arange(count, dtype=np.int64) * min(count, _MOST_COLUMNS) // count
        self._steps = np.bincount(column)
        self._column_of_unit = np.full(len(units) + 1, NONE if scope.loop else 0, np.int16)
        if scope.series:
            self._column_of_unit[scope.series.units] = column
        self.by_column = _ByColumn(self._column_of_unit)
        self._sample_ns = _median_weight(run, scope)
        self.step_times = step_times(run, scope)

    @property
    def has_samples(self) -> bool:
        return self._sample_ns is not None

    def host(self, with_samples: bool) -> Timings:
        tally = self.run.result(self.by_column, self.scope.process)
        series = self._measured(tally.measured())
        timings = Timings(
            self._steps,
            series + (self._sampled(tally.filled()) if with_samples else []),
            (self._sample_ns or 0) / self.scope.count if with_samples else 0,
            self.step_times.core_wait_share,
        )
        wait_ns = self.step_times.left_out_ns
        return without_core_waits(timings, wait_ns) if wait_ns else timings

    def device(self) -> Timings | None:
        work, labels = device_of(self.run, self.scope.process).work, self.run.events.labels
        work = work.take(self._column_of_unit[work.unit] != NONE)
        keys = {
            "column": self._column_of_unit[work.unit],
            "part": parts_of_work(labels, work.label, work.phase),
            "place": self.run.glossary.place_of_site[work.site],
            "label": work.label,
        }
        found = self._no_times()
        for row in Sums(keys, ns=work.dur_ns).rows():
            found[self._piece(_EVERY_VIEW, row), float(row.part != Part.COMM)][row.column] += row.ns
        return Timings(self._steps, self._series(found)) if found else None

    def _ns(self, row: Any) -> int:
        """Without steps there is no elapsed time, and each thread's own stands for it."""
        return int(row.elapsed_ns if self.scope.loop else row.ns)

    def _measured(self, sums: Sums) -> list[Series]:
        labels, scope, found = self.run.events.labels, self.scope, self._no_times()
        is_hidden = labels.have(Trait.NO_ACTIVITY | Trait.PROFILER_STEP)
        communicates = labels.have(Trait.COMMUNICATION)
        running = _running_shares(sums, scope.thread)
        # Whatever a step took beyond its operators: Python, and waits.
        between = {part: np.zeros(len(self._steps)) for part in PARTS}
        for row in sums.rows():
            is_steps = scope.loop or row.thread == scope.thread
            if row.reason in (Reason.BETWEEN, Reason.UNSEEN) and is_steps:
                between[part_name(row.part)][row.column] += self._ns(row)
            if row.label == NONE or is_hidden[row.label] or not self._ns(row):
                continue
            views = _VIEWS.get(row.reason, _EVERY_VIEW if is_steps else View.CODE | View.OPERATOR)
            share = (
                0.0 if communicates[row.label] else 1.0 if is_work(row.reason) else running[None]
            )
            found[self._piece(views, row), share][row.column] += self._ns(row)
        if not scope.loop:
            in_step = sum(ns.sum() for (piece, _), ns in found.items() if View.STEP in piece.views)
            between["other"] += scope.step_ns - in_step - sum(between.values())
        found.update({(Piece(View.STEP, part), running[part]): between[part] for part in PARTS})
        return self._series(found)

    def _sampled(self, sums: Sums) -> list[Series]:
        found = self._no_times()
        for row in sums.rows():
            if is_sample(row.reason) and row.reason != Reason.IDLE and (ns := self._ns(row)):
                kept = row.with_core_ns / max(1, row.ns) if self.step_times.left_out_ns else 1
                piece = self._piece(View.CODE, row)._replace(phase="other")
                found[piece, float(row.reason != Reason.WAITING)][row.column] += ns * kept
        return self._series(found)

    def _piece(self, views: View, row: Any) -> Piece:
        line, _, layer, _, _ = self.run.glossary.places[row.place]
        return Piece(
            views,
            part_name(row.part),
            layer.model if layer else None,
            layer.path if layer else None,
            line.file if line else None,
            line.line if line else None,
            None if row.label == NONE else self.run.events.labels[row.label].name,
        )

    def _no_times(self) -> defaultdict[tuple[Piece, float], Column]:
        """For each piece and its `Series.running`, the time in each column."""
        return defaultdict(lambda: np.zeros(len(self._steps)))

    def _series(self, found: dict[tuple[Piece, float], Column]) -> list[Series]:
        return [Series(piece, ns / self._steps, running) for (piece, running), ns in found.items()]


def _median_weight(run: Run, scope: Scope) -> float | None:
    """Of the loop's samples, from how often each weight occurs."""
    counts = Sums({"ns": np.zeros(0, np.int64)}, n=np.zeros(0, np.int64))
    for samples in run.samples(scope.process):
        is_steady = scope.times.index_of(samples.time_ns) != NONE
        weights = samples.weight_ns[is_steady & (samples.thread == scope.thread)]
        counts += Sums({"ns": weights}, n=np.ones_like(weights))
    if not len(reached := counts["n"].cumsum()):
        return None
    middle = reached.searchsorted([(reached[-1] - 1) // 2, reached[-1] // 2], "right")
    return float(counts["ns"][middle].mean())


def _running_shares(sums: Sums, thread: int) -> dict[str | None, float]:
    """Of the thread's time between operators, the share in which it ran: by part, and in all."""
    ns = sums["ns"] * (is_sample(sums["reason"]) & (sums["thread"] == thread))
    ran_ns = ns * np.isin(sums["reason"], (Reason.PYTHON, Reason.RUNNING))
    names = np.array([part_name(part) for part in Part])[sums["part"]]
    chosen = {None: np.ones(len(ns), bool)} | {part: names == part for part in PARTS}
    return {
        part: float(ran_ns[rows].sum() / max(1, ns[rows].sum())) for part, rows in chosen.items()
    }
