"""The table `steps`."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.time.cores import starved_of
from tapeline.analysis.time.step_parts import asides_in_steps, parts_of
from tapeline.events import NONE, Column
from tapeline.events.nesting import at
from tapeline.model.account.entries import PARTS
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop, Stage, Steps
from tapeline.tables.catalog import schema_of
from tapeline.tables.database import Database, Table

_ASIDES = (Stage.EVALUATION, Stage.GENERATION, Stage.CHECKPOINT)
_UNKNOWN = -(2**31)


def _rows(run: Run, skeleton: Skeleton, loop: Steps) -> Iterator[tuple[object, ...]]:
    steps = skeleton.all_steps(loop)
    sorts = loop.sorts if isinstance(loop, Loop) else []
    kinds = [*(sort.step_kind for sort in sorts), None]
    models = [*(run.events.modules[sort.module].name[0] for sort in sorts), None]
    in_full = _of_steps_in_full(run, loop) if isinstance(loop, Loop) else {}

    def known(name: str) -> Column:
        return _unless(at(in_full.get(name, steps.row[:0]), steps.row, _UNKNOWN), _UNKNOWN)

    columns = (
        np.full(len(steps), loop.process),
        *(steps.number, steps.start_ns, steps.end_ns - steps.start_ns),
        *map(known, (*PARTS, "compile")),
        steps.is_warm_up,
        np.full(len(steps), run.events.threads[loop.thread].tid),
        *(np.array(names, object)[steps.sort] for names in (kinds, models)),
        _unless(steps.items, 0),
        *(known(stage.name) for stage in _ASIDES),
        known("starved"),
        *(steps.is_in_full, steps.step_count),
    )
    return zip(*(column.tolist() for column in columns), strict=True)


def _of_steps_in_full(run: Run, loop: Loop) -> dict[str, Column]:
    units, found = run.skeleton(loop.process).units, parts_of(run, loop)
    found |= {stage.name: asides_in_steps(units, stage)[units.rows_of(loop)] for stage in _ASIDES}
    named = sum(found[part] for part in (*PARTS, Stage.EVALUATION.name) if part != "other")
    found["other"] = loop.steps.end - loop.steps.start - named
    if (starved := starved_of(run, loop)) is not None:
        found["starved"] = np.where(starved == NONE, _UNKNOWN, starved)
    return found


def _unless(values: Column, unknown: int) -> Column:
    return np.where(values == unknown, np.array(None), values)


def _steps(database: Database) -> str:
    run = database.run
    loops = ((skeleton, loop) for skeleton in run.skeletons for loop in skeleton.all_loops)
    rows = (row for one in loops for row in _rows(run, *one))
    return "from " + database.from_rows(schema_of("steps"), rows)


TABLE = Table(_steps)
