"""The table `steps`."""

import numpy as np

from tapeline.analysis.time.cores import starved_in
from tapeline.analysis.time.step_parts import parts_of
from tapeline.events import NONE, Column, Pool
from tapeline.events.nesting import at
from tapeline.model.account.entries import PARTS
from tapeline.model.landmarks import Landmark
from tapeline.model.run import Run
from tapeline.model.selection import Selection
from tapeline.model.skeleton import Skeleton
from tapeline.model.units import Loop, Stage, Steps
from tapeline.tables.catalog import CATALOG, schema_of
from tapeline.tables.database import Database, Table

_ASIDES = (Stage.EVALUATION, Stage.GENERATION, Stage.CHECKPOINT)
_UNKNOWN = -(2**62)
_Names = Pool[str | None]


def _columns(run: Run, skeleton: Skeleton, loop: Steps, names: _Names) -> tuple[Column, ...]:
    """A text is given by its row in `names`."""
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
    tid = run.events.threads[loop.thread].tid
    return (
        np.full(len(steps), loop.process),
        *(steps.number, steps.start_ns, length_ns),
        *(_where(steps.is_in_full, ns) for ns in parts.values()),
        steps.is_warm_up,
        np.full(len(steps), _UNKNOWN if tid is None else tid),
        *(np.array([*map(names.add, texts)], np.int32)[steps.sort] for texts in (kinds, models)),
        _where(steps.items != 0, steps.items),
        *(_where(steps.is_in_full | knows_asides, ns) for ns in asides),
        _where(starved != NONE, starved),
        *(steps.is_in_full, steps.step_count),
    )


def _where(is_known: Column, values: Column) -> Column:
    return np.where(is_known, values, _UNKNOWN)


def _steps(database: Database) -> str:
    run = database.run
    if database.selected.selection.steps is None and any(
        p.slow_steps for p in run.events.processes
    ):
        run = run.only(Selection(time="0:"))  # which takes in the slow steps that a ring has kept
    loops = ((skeleton, loop) for skeleton in run.skeletons for loop in skeleton.all_loops)
    fields, names = CATALOG["steps"].fields, _Names()
    # As columns, since a ring keeps the rows of a million steps.
    if not (parts := [_columns(run, *one, names) for one in loops]):
        return "from " + database.from_rows(schema_of("steps"), [])
    columns = zip(fields, zip(*parts, strict=True), strict=True)
    table = database.from_columns(**{one.name: np.concatenate(part) for one, part in columns})
    texts = database.from_rows("texts varchar[]", [(names,)])
    values = {"VARCHAR": f'(from {texts})["{{}}" + 1]', "BOOLEAN": '"{}"'}
    usual = f'nullif("{{}}", {_UNKNOWN})'
    listed = (
        f'{values.get(one.type, usual).format(one.name)}::{one.type} as "{one.name}"'
        for one in fields
    )
    return f"select {', '.join(listed)} from {table}"


TABLE = Table(_steps)
