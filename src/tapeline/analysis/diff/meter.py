"""Measures a run's timings from its tables."""

from functools import cached_property

import numpy as np

from tapeline.analysis.diff.core_waits import without_core_waits
from tapeline.analysis.diff.step_times import step_times
from tapeline.analysis.diff.timings import Piece, Series, Timings, View, phase_name
from tapeline.analysis.scope import Scope
from tapeline.events import NONE, Column
from tapeline.events.kinds import DEVICE_WORK, Kind, sql_list
from tapeline.events.nesting import at
from tapeline.events.traits import Trait, traits_of
from tapeline.model.steps import PARTS
from tapeline.model.structure import Phase
from tapeline.model.tables import Tables

_MOST_COLUMNS = 128
_COMPUTING = (Kind.OPERATOR, Kind.GARBAGE_COLLECTION)
_IS_HOST_TIME = f"""
    device is null
    and (kind in {sql_list(_COMPUTING)} or not in_work and kind != {Kind.COMPILE.sql})
    and not {(Trait.WHOLE_PROFILE | Trait.PROFILER_STEP | Trait.BATCH_HANDOVER).sql}"""


class Meter:
    """Measures one run's steps, on the host and on the device."""

    def __init__(self, tables: Tables, scope: Scope) -> None:
        self.tables, self.scope = tables, scope
        self._count = count = scope.count if scope.loop else 1
        self._step_ns = max(1, scope.times.ns / count)
        self._column = np.arange(count, dtype=np.int64) * min(count, _MOST_COLUMNS) // count
        self._steps = np.bincount(self._column)
        samples = tables.events.samples
        is_steady = scope.times.index_of(samples.time_ns) != NONE
        self._samples = samples.take(is_steady & (samples.thread == scope.thread))
        self.step_times = step_times(tables, scope)

    @property
    def has_samples(self) -> bool:
        return len(self._samples) > 0

    def host(self, with_samples: bool) -> Timings:
        spans = self._spans(on_device=False)
        timings = Timings(
            self._steps,
            spans + self._between(spans) + (self._sampled() if with_samples else []),
            float(np.median(self._samples.weight_ns)) / self._count if with_samples else 0,
            self.step_times.core_wait_share,
        )
        wait_ns = self.step_times.left_out_ns
        return without_core_waits(timings, wait_ns) if wait_ns else timings

    def device(self) -> Timings | None:
        has_work = any(label.kind in DEVICE_WORK for label in self.tables.events.labels)
        series = self._spans(on_device=True) if has_work else []
        return Timings(self._steps, series) if series else None

    def _columns_of(self, steps: Column) -> Column:
        """From indices among all the loop's steps; NONE for what is in no step past warm-up."""
        if not (loop := self.scope.loop):
            return np.zeros(len(steps), np.int16)
        column = np.full(len(loop.is_warm_up), NONE, np.int16)
        column[~loop.is_warm_up] = self._column
        # Another process may have more steps.
        return at(column, np.where(steps < len(column), steps, NONE), NONE)

    def _per_step(self, columns: Column | list[int], ns: Column | list[int]) -> Column:
        return np.bincount(columns, ns, len(self._steps)) / self._steps

    def _spans(self, on_device: bool) -> list[Series]:
        tables, scope = self.tables, self.scope
        spans = tables.widened(
            "_spans", in_work=tables.structure.in_work, col=self._columns_of(tables.steps.of_spans)
        )
        rows = tables.rows(f"""
            with by_label as (
                select thread, site, label, phase, in_work, col,
                    sum({"dur_ns" if on_device else "work_ns"}) as ns
                from {spans}
                where not compiling and col != {NONE} group by all
            ), by_column as (
                select thread = {scope.thread} as leads, phase, model, module, file, line, kind,
                    _labels.name, col, sum(ns)::double as ns
                from by_label join _threads using (thread) join _labels using (label)
                    join _sites using (site)
                where process = {scope.process}
                    and {f"kind in {sql_list(DEVICE_WORK)}" if on_device else _IS_HOST_TIME}
                group by all
            )
            select * exclude (col, ns), list(col), list(ns)
            from by_column group by all order by all""")
        tables.release(spans)
        between = self._running_share(self._is_between)
        communication = Trait.COLLECTIVE_KERNEL if on_device else Trait.COMMUNICATION
        found = []
        for leads, phase, model, module, file, line, kind, name, columns, ns in rows:
            is_comm = traits_of(Kind(kind), name) & communication
            is_backward = phase == Phase.BACKWARD and not (is_comm and on_device)
            part = "comm" if is_comm and not is_backward else phase_name(phase)
            is_work = on_device or kind in _COMPUTING
            views = View.OPERATOR
            if is_work or (kind == Kind.PYTHON and tables.events.is_imported):
                views |= View.CODE
            if is_work and (on_device or leads or is_backward):
                views |= View.STEP
            piece = Piece(views, part, model, module, file, line, name)
            running = 0.0 if is_comm else 1.0 if is_work else between
            found.append(Series(piece, self._per_step(columns, ns), running))
        return found

    def _between(self, spans: list[Series]) -> list[Series]:
        """What each phase took beyond its operators: Python, and waits."""
        scope, steps = self.scope, self.tables.steps
        left = {part: np.zeros(len(self._steps)) for part in PARTS}
        if loop := scope.loop:
            for part in PARTS:
                left[part] += self._per_step(
                    self._column, steps.parts(loop)[part][~loop.is_warm_up]
                )
        else:
            left["other"] += self._step_ns
        for one in spans:
            if View.STEP in one.piece.views:
                left[one.piece.phase if loop else "other"] -= one.ns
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
                Piece(View.STEP, part),
                left[part],
                self._running_share(self._is_between & (part_of == n)),
            )
            for n, part in enumerate(PARTS)
        ]

    def _sampled(self) -> list[Series]:
        ns = "if(running, cpu_ns, weight_ns)" if self.step_times.left_out_ns else "weight_ns"
        loop, times = self.scope.loop, self.tables.events.samples.time_ns
        steps = (loop.steps if loop else self.scope.times).index_of(times)
        samples = self.tables.widened("_samples", col=self._columns_of(steps))
        rows = self.tables.rows(f"""
            select model, module, file, line, running, list(col), list({ns})
            from {samples} join _sites on site = stack
            where process = {self.scope.process} and col != {NONE} and is_charged and not in_work
            group by all order by all""")
        return [
            Series(Piece(View.CODE, "other", *place), self._per_step(columns, ns), float(running))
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

    def _running_share(self, is_chosen: Column) -> float:
        weight_ns, running = self._samples.weight_ns[is_chosen], self._samples.running[is_chosen]
        return float(weight_ns[running].sum() / max(1, weight_ns.sum()))
