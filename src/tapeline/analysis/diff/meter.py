"""Measures a run's timings from its tables."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tapeline.analysis.device import is_collective_kernel
from tapeline.analysis.diff.interruptions import without_interruptions
from tapeline.analysis.diff.timings import (
    COMPUTING,
    UNSURE,
    Pace,
    Piece,
    Series,
    Timings,
    View,
    Work,
    phase_name,
)
from tapeline.analysis.findings.evidence import Evidence
from tapeline.analysis.findings.time_rules import oversubscribed
from tapeline.analysis.scope import Scope
from tapeline.layout import FETCH_SPAN, RECEIVE_SPAN
from tapeline.trace.events import DEVICE_WORK, NONE, Column, Label
from tapeline.trace.nesting import Intervals
from tapeline.trace.steps import PARTS, Loop
from tapeline.trace.structure import Phase, is_communication
from tapeline.trace.tables import Tables

_MOST_COLUMNS = 128
_LEAST_CORE_WAIT = 0.03  # of the step; less could be the samples' own error
_IS_HOST_TIME = f"""
    device is null and (kind in ('op', 'gc') or not in_work and kind != 'compile')
    and category is distinct from 'Trace'
    and not (kind = 'other' and _labels.name in ('{FETCH_SPAN}', '{RECEIVE_SPAN}'))"""


class Meter:
    def __init__(self, tables: Tables, scope: Scope) -> None:
        self.tables, self.scope = tables, scope
        self._column = np.arange(scope.count) * min(scope.count, _MOST_COLUMNS) // scope.count
        self._steps = np.bincount(self._column)
        numbers = np.flatnonzero(~scope.loop.is_warm_up) if scope.loop else np.array([NONE])
        self._columns = tables.from_columns(step=numbers, col=self._column)
        samples, structure = tables.events.samples, tables.structure
        is_steady = scope.times.index_of(samples.time_ns) != NONE
        self._samples = samples.take(is_steady & (samples.thread == scope.thread))
        others = is_steady & samples.running & (samples.thread != scope.thread)
        # What the loop waits for may be another thread's or process's computing.
        self._has_company = len(structure.rows_of_process) > 1 or bool(
            samples.weight_ns[others].sum() > 0.1 * scope.step_ns * scope.count
        )

    @cached_property
    def core_wait_ns(self) -> int | None:
        """Per step, how long the loop was ready to run while other programs had the cores."""
        samples, scope = self._samples, self.scope
        if not len(samples):
            return None
        waited = samples.weight_ns[samples.running].sum() - samples.cpu_ns.sum()
        share = waited / samples.weight_ns.sum()
        if share < _LEAST_CORE_WAIT or any(oversubscribed(Evidence(self.tables, scope))):
            return 0
        return round(share * scope.step_ns)

    def host(self) -> Timings:
        spans = self._spans(on_device=False)
        timings = Timings(
            self._steps,
            spans + self._between(spans) + self._sampled(),
            float(np.median(self._samples.weight_ns)) / self.scope.count if self._samples else 0,
            self._device_share,
        )
        if self.core_wait_ns:
            timings = without_interruptions(timings, self.core_wait_ns)
        if self._device_share:
            # Any call may be waiting for the device, whose pace is its own.
            return replace(timings, series=[one._replace(pace=UNSURE) for one in timings.series])
        return timings

    def device(self) -> Timings | None:
        series = self._spans(on_device=True) if self._device_share else []
        return Timings(self._steps, series) if series else None

    @cached_property
    def _device_share(self) -> float:
        structure, spans = self.tables.structure, self.tables.events.spans
        is_work = structure.by_label(lambda label: label.kind in DEVICE_WORK)
        rows = is_work & (structure.process_of_thread[spans.thread] == self.scope.process)
        busy = Intervals.merged(spans.start_ns[rows], spans.end_ns(rows))
        return float(busy.within(self.scope.times).mean()) / self.scope.step_ns

    def _per_step(self, columns: Column | list[int], ns: Column | list[int]) -> Column:
        return np.bincount(columns, ns, len(self._steps)) / self._steps

    def _spans(self, on_device: bool) -> list[Series]:
        tables, scope = self.tables, self.scope
        in_work = tables.from_columns(in_work=tables.structure.in_work)
        rows = tables.rows(f"""
            with by_label as (
                select thread, site, label, phase, in_work, col, count(*) as calls,
                    sum({"dur_ns" if on_device else "work_ns"}) as ns
                from _spans positional join {in_work} join {self._columns} using (step)
                where not compiling group by all
            ), by_column as (
                select thread = {scope.thread} as leads, phase, model, module, file, line, kind,
                    regexp_replace(_labels.name, '^(ProfilerStep#).*', '\\1') as name, col,
                    sum(calls) as calls, sum(ns)::double as ns,
                    list(distinct hash(shapes, dtypes)) filter (shapes is not null) as inputs
                from by_label join _threads using (thread) join _labels using (label)
                    join _sites using (site)
                where process = {scope.process}
                    and {f"kind in {DEVICE_WORK}" if on_device else _IS_HOST_TIME}
                group by all
            )
            select * exclude (col, calls, ns, inputs), list(col), list(ns), sum(calls),
                list_bit_xor(list_distinct(flatten(list(inputs))))
            from by_column where name != 'ProfilerStep#' group by all order by all""")
        tables.release(in_work)
        between = self._pace(self._is_between)
        found = []
        for leads, phase, model, module, file, line, kind, name, columns, ns, calls, inputs in rows:
            is_comm = (
                is_collective_kernel(name) if on_device else is_communication(Label(kind, name))
            )
            is_backward = phase == Phase.BACKWARD and not (is_comm and on_device)
            part = "comm" if is_comm and not is_backward else phase_name(phase)
            is_work = on_device or kind in ("op", "gc")
            views = View.OPERATOR
            if is_work or (kind == "python" and tables.events.is_imported):
                views |= View.CODE
            if is_work and (on_device or leads or is_backward):
                views |= View.STEP
            computes = is_work and kind != "gc" and not is_comm
            found.append(
                Series(
                    Piece(views, part, model, module, file, line, name),
                    self._per_step(columns, ns),
                    UNSURE if is_comm else COMPUTING if is_work else between,
                    Work(round(calls / scope.count, 2), inputs) if computes else None,
                )
            )
        return found

    def _between(self, spans: list[Series]) -> list[Series]:
        """What each phase took beyond its operators: Python, and waits."""
        scope, steps = self.scope, self.tables.steps
        parts = steps.parts(Loop(scope.process, scope.thread, "", scope.times, np.zeros(0, bool)))
        left = {part: self._per_step(self._column, parts[part]) for part in PARTS}
        for one in spans:
            if View.STEP in one.piece.views:
                left[one.piece.phase] -= one.ns
        part_of = np.full(len(self._samples), PARTS.index("other"))
        for part, times in (
            ("optimizer", steps.ranges(scope.process, Phase.OPTIMIZER, scope.thread)),
            ("forward", steps.passes(scope.process, Phase.FORWARD, scope.thread)),
            ("data", steps.ranges(scope.process, Phase.DATA, scope.thread)),
            ("backward", steps.passes(scope.process, Phase.BACKWARD)),
        ):
            part_of[times.index_of(self._samples.time_ns) != NONE] = PARTS.index(part)
        return [
            Series(
                Piece(View.STEP, part), left[part], self._pace(self._is_between & (part_of == n))
            )
            for n, part in enumerate(PARTS)
        ]

    def _sampled(self) -> list[Series]:
        rows = self.tables.rows(f"""
            select model, module, file, line, running, list(col), list(weight_ns)
            from _samples join {self._columns} using (step) join _sites on site = stack
            where process = {self.scope.process} and matters and not in_work
            group by all order by all""")
        return [
            Series(
                Piece(View.CODE, "other", *place), self._per_step(columns, ns), self._of(running)
            )
            for *place, running, columns, ns in rows
        ]

    @cached_property
    def _is_between(self) -> Column:
        """Whether each of the loop's samples fell outside operators."""
        structure = self.tables.structure
        work = dict(structure.thread_work(structure.is_outermost)).get(self.scope.thread)
        if work is None:
            return np.ones(len(self._samples), bool)
        return work.index_of(self._samples.time_ns) == NONE

    def _pace(self, is_chosen: Column) -> Pace:
        weight_ns, running = self._samples.weight_ns[is_chosen], self._samples.running[is_chosen]
        return self._of(weight_ns[running].sum() / weight_ns.sum()) if weight_ns.any() else UNSURE

    def _of(self, running: float) -> Pace:
        return Pace(float(running), (1.0 - running) * self._has_company)
