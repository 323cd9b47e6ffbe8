"""The table `steps`."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.time.cores import starved_of
from tapeline.analysis.time.step_parts import asides_in_steps, parts_of
from tapeline.events import NONE, Column
from tapeline.model.account.entries import PARTS
from tapeline.model.run import Run
from tapeline.model.units import Loop, Stage
from tapeline.tables.catalog import schema_of
from tapeline.tables.database import Database, Table

_ASIDES = (Stage.EVALUATION, Stage.GENERATION, Stage.CHECKPOINT)


def _rows(run: Run, loop: Loop) -> Iterator[tuple[object, ...]]:
    units, (start, end), count = run.skeleton(loop.process).units, loop.steps, len(loop.numbers)
    parts, starved = parts_of(run, loop), starved_of(run, loop)
    asides = [asides_in_steps(units, stage)[units.rows_of(loop)] for stage in _ASIDES]
    named = sum(parts[part] for part in PARTS if part != "other")
    parts["other"] = end - start - named - asides[0]
    models = [run.events.modules[sort.module].name[0] for sort in loop.sorts]
    columns = (
        np.full(count, loop.process),
        *(loop.numbers, start, end - start),
        *(parts[part] for part in (*PARTS, "compile")),
        loop.is_warm_up,
        np.full(count, run.events.threads[loop.thread].tid),
        np.array([sort.step_kind for sort in loop.sorts])[loop.sort],
        np.array(models, object)[loop.sort],
        _unless(loop.items, 0),
        *asides,
        _unless(np.full(count, NONE) if starved is None else starved, NONE),
    )
    return zip(*(column.tolist() for column in columns), strict=True)


def _unless(values: Column, unknown: int) -> Column:
    return np.where(values == unknown, np.array(None), values)


def _steps(database: Database) -> str:
    run = database.run
    return "from " + database.from_rows(
        schema_of("steps"), (row for one in run.loops for row in _rows(run, one))
    )


TABLE = Table(_steps)
