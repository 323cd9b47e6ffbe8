"""Where threads are, a few lines for each group."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tapeline.analysis.where import Place
from tapeline.render.text import Paragraph, heading, plain
from tapeline.units import duration, place, plural

_MOST_SPANS = 6
_FATES = {
    "live": "running, and in no span; no stack of it was sampled",
    "running": "in no span; no stack of it was sampled",
    "paused": "not being recorded",
    "died": "died, in no span",
    "exited": "exited",
    "stopped": "in no span when the recording stopped",
}


def places(rows: Sequence[Place], path: str) -> Iterator[RenderableType]:
    for number, row in enumerate(row for row in rows if not row.is_idle):
        if number:
            yield ""
        yield from _group(row)
    if idle := sorted({process for row in rows if row.is_idle for process in row.processes}):
        yield plain(
            f"Threads that are in no span and none of your code are left out "
            f"({plural(len(idle), 'process')}).",
            "dim",
        )
    if any(row.state == "paused" for row in rows):
        yield plain(f"To see inside a paused job: tapeline resume {shlex.quote(path)}", "dim")


def _group(row: Place) -> Iterator[RenderableType]:
    noun, numbers = ("rank", row.ranks) if row.ranks else ("process", row.processes)
    who = f"{plural(len(numbers), noun).split()[1].capitalize()} {_ranges(numbers)}"
    names = ", ".join(filter(None, (row.program, (row.thread or "").removeprefix("MainThread"))))
    odd = "  <- unlike the other ranks" * row.is_odd
    if row.longest_ns is None:
        yield heading(who, f"({names}): {_FATES[row.state]}{odd}")
        return
    times = dict.fromkeys(map(duration, (row.shortest_ns, row.longest_ns)))
    doing = {None: "here", True: "waiting", False: "running"}[row.is_waiting]
    ending = {"died": "died after ", "stopped": "last seen "}.get(row.state, "")
    yield heading(who, f"({names}): {ending}{doing} for {' to '.join(times)}{odd}")
    if row.file:
        yield Paragraph(f"at      {place(row.file, row.line)} in {row.function}")
    for title, text in (
        ("", row.source),
        ("calling", row.call),
        ("module", row.module),
        ("inside", _spans(row)),
        ("after", row.after),
    ):
        if text:
            yield Paragraph(f"{title:8}{text}")


def _spans(row: Place) -> str:
    texts = [f"{span.name} ({duration(span.for_ns)})" for span in row.inside]
    if len(texts) > _MOST_SPANS:
        texts[1 : 1 - _MOST_SPANS] = ["…"]
    return " > ".join(texts)


def _ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs))
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)
