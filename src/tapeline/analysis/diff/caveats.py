"""Reasons to trust a comparison less."""

from collections.abc import Iterator, Mapping

from tapeline.analysis.diff.rows import Caveat
from tapeline.analysis.diff.times import LEAST_STEPS
from tapeline.analysis.scope import Scope
from tapeline.analysis.summary import problems
from tapeline.trace.tables import Tables
from tapeline.units import plural

_SIDES = ("BEFORE", "AFTER")
_SAME_COST = ("source", "steps", "ring", "max_size", "paused")  # options that cost a step nothing


def caveats(tables: tuple[Tables, Tables], scopes: tuple[Scope, Scope]) -> Iterator[Caveat]:
    yield from _about_steps(scopes)
    yield from _about_recording(tables, scopes)
    for side, one in zip(_SIDES, tables, strict=True):
        yield from (Caveat(found.code, f"In {side}: {found.message}") for found in problems(one))


def _about_steps(scopes: tuple[Scope, Scope]) -> Iterator[Caveat]:
    before, after = (scope.loop for scope in scopes)
    if not before or not after:
        who = " and ".join(side for side, s in zip(_SIDES, scopes, strict=True) if not s.loop)
        yield Caveat(
            "no_steps",
            f"No steps were found in {who}, so the whole run stands for one, and noise cannot "
            "be judged. Call tapeline.step() at the end of each.",
        )
        return
    if min(scope.count for scope in scopes) < LEAST_STEPS:
        yield Caveat(
            "too_few_steps",
            f"Past warm-up, BEFORE has {plural(scopes[0].count, 'step')} and AFTER has "
            f"{scopes[1].count:,}. Judging noise takes {LEAST_STEPS} in each; 30 is better.",
        )
    if before.found_by != after.found_by:
        yield Caveat(
            "different_steps",
            f"Steps were found by {before.found_by} in BEFORE and by {after.found_by} in AFTER, "
            "and may not hold the same work.",
        )


def _about_recording(
    tables: tuple[Tables, Tables], scopes: tuple[Scope, Scope]
) -> Iterator[Caveat]:
    a, b = (one.events.processes[s.process] for one, s in zip(tables, scopes, strict=True))
    old, new = a.config or {}, b.config or {}
    options = {name: (old[name], new.get(name)) for name in old if name not in _SAME_COST}
    options["imported"] = tables[0].events.is_imported, tables[1].events.is_imported
    if differences := _differences(options):
        yield Caveat(
            "different_options",
            f"The runs were recorded differently ({differences}), and recording itself takes "
            "time. Record both alike.",
        )
    if differences := _differences({"host": (a.host, b.host), "cores": (a.cores, b.cores)}):
        yield Caveat(
            "different_machines",
            f"The runs were on different machines ({differences}). Other hardware speeds up "
            "some operators more than others, which looks like a change in the program.",
        )
    ranks = [{process.rank for process in one.events.processes} - {None} for one in tables]
    if len(ranks[0]) != len(ranks[1]) and max(map(len, ranks)) > 1:
        yield Caveat(
            "different_ranks",
            f"BEFORE has {plural(len(ranks[0]) or 1, 'rank')} and AFTER has {len(ranks[1]) or 1}, "
            "so a step may not do the same work.",
        )


def _differences(facts: Mapping[str, tuple[object, object]]) -> str:
    return "; ".join(
        f"{name}: {old}, then {new}"
        for name, (old, new) in facts.items()
        if old != new and old is not None and new is not None
    )
