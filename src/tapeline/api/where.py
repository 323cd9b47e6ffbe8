"""`where`, for a trace and for a process that runs without tapeline."""

from tapeline.analysis.where import places, recorded
from tapeline.analysis.where.stacks import Stacks
from tapeline.analysis.where.verdict import verdict_of
from tapeline.model.choosing import choose, described
from tapeline.model.run import Run
from tapeline.render import where as draw
from tapeline.render import whose
from tapeline.render.answer import Answer
from tapeline.render.text import Paragraph


def in_trace(run: Run, path: str, steps: str | None, process: int | None) -> Answer:
    selection, events = choose(run, steps, process), run.events
    processes, title = selection.among(run.processes), described(run, selection)
    if steps is not None:
        times = selection.times(run.loops, len(events.processes))
        events, processes = recorded.as_they_were(events, times), recorded.begun(events, times)
    stacks = Stacks(events)
    standings = recorded.standings(events, stacks)
    verdict = verdict_of(standings, (events, stacks)) if steps is None else None
    rows = places(standings, verdict, set(processes))
    note = whose.only(title) if steps is None else f"At the end of {title}."
    return Answer(
        rows, lambda: [*([Paragraph(note, 0)] if note else []), *draw.recorded(rows, path)]
    )


def in_process(pid: int) -> Answer:
    from tapeline.analysis.where.observed import standing_of
    from tapeline.readers.running import observe

    standings = [standing_of(one) for one in observe(pid)]
    rows = places(standings, verdict_of([one for one in standings if one.spots], None))
    problems = [one.problem for one in standings if one.problem]
    return Answer(rows, lambda: draw.observed(rows, problems))
