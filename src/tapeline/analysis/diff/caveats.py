"""Reasons to trust a comparison less."""

from collections.abc import Iterator, Mapping

from tapeline.analysis.diff.changes import BUSY, LEAST_STEPS
from tapeline.analysis.diff.matching import Matching
from tapeline.analysis.diff.rows import Caveat
from tapeline.analysis.diff.step_times import StepTimes
from tapeline.analysis.problems import problems
from tapeline.analysis.scope import Scope
from tapeline.events import Events
from tapeline.units import plural

_SIDES = ("BEFORE", "AFTER")
_SAME_COST = ("source", "steps", "ring", "max_size", "paused")  # options that cost a step nothing

_DOUBTFUL = 0.03  # of the step

NO_STEPS, TOO_FEW_STEPS = "no_steps", "too_few_steps"
DIFFERENT_STEPS, DIFFERENT_OPTIONS = "different_steps", "different_options"
BUSY_MACHINE = Caveat(
    "busy_machine",
    "The loop spent much of its time waiting for a core. The waits are left out, but a busy "
    "machine also slows the computing between them, which looks like a change in the program. "
    "Record again on a quieter machine.",
)
OVERSUBSCRIBED = Caveat(
    "oversubscribed",
    "The loop waited for a core while the job's other threads or its device worked, so a quiet "
    "machine might not have been quicker. Those waits count in the step, and its interval also "
    "covers leaving them out.",
)


def caveats(
    traces: tuple[Events, Events],
    scopes: tuple[Scope, Scope],
    times: tuple[StepTimes, StepTimes],
    matching: Matching,
) -> Iterator[Caveat]:
    yield from _about_steps(scopes, times)
    yield from _about_recording(traces, scopes)
    lacking = ["lines"] * (not matching.has_lines) + ["layers"] * (not matching.has_modules)
    if lacking:
        what = " and ".join(lacking)
        yield Caveat("no_stacks", f"Only one run's operators have {what}: those are not compared.")
    if matching.has_lines and matching.lacks_source:
        yield Caveat(
            "no_source",
            "Lines are matched by their order in each function, for want of the source.",
        )
    for side, one in zip(_SIDES, traces, strict=True):
        yield from (Caveat(found.code, f"In {side}: {found.message}") for found in problems(one))
    if max(run.core_wait_share for run in times) >= BUSY:
        yield BUSY_MACHINE
    if any(run.doubtful_ns > _DOUBTFUL * run.ns.mean() for run in times):
        yield OVERSUBSCRIBED


def _about_steps(
    scopes: tuple[Scope, Scope], times: tuple[StepTimes, StepTimes]
) -> Iterator[Caveat]:
    before, after = (scope.loop for scope in scopes)
    if not before or not after:
        who = " and ".join(side for side, s in zip(_SIDES, scopes, strict=True) if not s.loop)
        yield Caveat(
            NO_STEPS,
            f"No steps were found in {who}, so the whole run stands for one, and noise cannot "
            "be judged. Call tapeline.step() at the end of each.",
        )
        return
    old, new = (len(run.ns) for run in times)
    if min(old, new) < LEAST_STEPS:
        yield Caveat(
            TOO_FEW_STEPS,
            f"Past warm-up, BEFORE has {plural(old, 'step')} and AFTER has "
            f"{new:,}. Record at least {LEAST_STEPS} in each; 30 is better.",
        )
    if before.found_by != after.found_by:
        yield Caveat(
            DIFFERENT_STEPS,
            f"Steps were found by {before.found_by} in BEFORE and by {after.found_by} in AFTER, "
            "and may not hold the same work. Mark them the same way in both.",
        )


def _about_recording(
    traces: tuple[Events, Events], scopes: tuple[Scope, Scope]
) -> Iterator[Caveat]:
    a, b = (one.processes[s.process] for one, s in zip(traces, scopes, strict=True))
    old, new = a.config or {}, b.config or {}
    options = {name: (old[name], new.get(name)) for name in old if name not in _SAME_COST}
    options["operators"] = a.operator_tids != frozenset(), b.operator_tids != frozenset()
    options["imported"] = traces[0].is_imported, traces[1].is_imported
    if differences := _differences(options):
        yield Caveat(
            DIFFERENT_OPTIONS,
            f"The runs were recorded differently ({differences}), and recording itself takes "
            "time. Record both alike.",
        )
    if differences := _differences({"host": (a.host, b.host), "cores": (a.cores, b.cores)}):
        yield Caveat(
            "different_machines",
            f"The runs were on different machines ({differences}). Other hardware speeds up "
            "some operators more than others, which looks like a change in the program.",
        )
    ranks = [{process.rank for process in one.processes} - {None} for one in traces]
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
