"""The table `steps`."""

from collections.abc import Iterator

import numpy as np

from tapeline.analysis.time.cores import starved_in
from tapeline.analysis.time.step_parts import parts_of
from tapeline.events import NONE, Column
from tapeline.events.nesting import at
from tapeline.model.account.entries import PARTS
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Run
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop, Stage, Steps
from tapeline.tables.catalog import schema_of
from tapeline.tables.database import Database, Table

_ASIDES = (Stage.EVALUATION, Stage.GENERATION, Stage.CHECKPOINT)


def _rows(run: Run, skeleton: Skeleton, loop: Steps) -> Iterator[tuple[object, ...]]:
    steps, sampled = (
        skeleton.all_steps(loop),
        skeleton.landmarks.times(Landmark.SAMPLED, loop.thread),
    )
    length_ns, sorts = steps.end_ns - steps.start_ns, loop.sorts if isinstance(loop, Loop) else []
    kinds = [*(sort.step_kind for sort in sorts), None]
    models = [*(run.events.modules[sort.module].name[0] for sort in sorts), None]
    asides = [skeleton.all_asides(loop.thread, one).times.within(steps.times) for one in _ASIDES]
    # Only the steps in full tell what is no part of a step.
    knows_asides = steps.is_kept & (sampled.within(steps.times) > 0) & bool(sorts)
    in_full = parts_of(run, loop) if isinstance(loop, Loop) else {}
    parts = {part: at(in_full.get(part, length_ns[:0]), steps.row) for part in (*PARTS, "compile")}
    parts["other"] = length_ns - sum(parts[part] for part in PARTS if part != "other") - asides[0]
    starved = starved_in(run, loop, steps)
    columns = (
        np.full(len(steps), loop.process),
        *(steps.number, steps.start_ns, length_ns),
        *(_where(steps.is_in_full, ns) for ns in parts.values()),
        steps.is_warm_up,
        np.full(len(steps), run.events.threads[loop.thread].tid),
        *(np.array(names, object)[steps.sort] for names in (kinds, models)),
        _where(steps.items != 0, steps.items),
        *(_where(steps.is_in_full | knows_asides, ns) for ns in asides),
        _where(starved != NONE, starved),
        *(steps.is_in_full, steps.step_count),
    )
    return zip(*(column.tolist() for column in columns), strict=True)


def _where(is_known: Column, values: Column) -> Column:
    return np.where(is_known, values, np.array(None))


def _steps(database: Database) -> str:
    run = database.run
    loops = ((skeleton, loop) for skeleton in run.skeletons for loop in skeleton.all_loops)
    rows = (row for one in loops for row in _rows(run, *one))
    return "from " + database.from_rows(schema_of("steps"), rows)


TABLE = Table(_steps)
