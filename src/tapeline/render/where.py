"""The verdict, and then where threads are, a few lines for each group."""

import itertools
import json
import shlex
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tapeline.analysis.time.reasons import waited_for
from tapeline.analysis.where.rows import Code, Place
from tapeline.render.text import Column, Paragraph, Table, heading, plain
from tapeline.units import duration, place, plural

_MOST_SPANS = 6
_MOST_CALLERS = 3
_MOST_NATIVE = 6
_MOST_COROUTINES = 20
_FATES = {
    "live": "running, and in no span; no stack of it was sampled",
    "running": "in no span; no stack of it was sampled",
    "paused": "not being recorded",
    "died": "died, in no span",
    "exited": "exited",
    "stopped": "in no span when the recording stopped",
}


def recorded(rows: Sequence[Place], path: str) -> Iterator[RenderableType]:
    yield from _places(rows, "in no span and none of your code")
    if any(row.state == "paused" for row in rows):
        yield plain(f"To see inside a paused job: tapeline resume {shlex.quote(path)}", "dim")


def observed(rows: Sequence[Place], problems: Sequence[str]) -> Iterator[RenderableType]:
    yield from _places([row for row in rows if not row.is_whole_process], "in none of your code")
    if not any(row.holds_gil for row in rows):
        yield plain("No thread holds the GIL.", "dim")
    for problem in problems:
        yield Paragraph(problem, 0)


def _places(rows: Sequence[Place], left_out: str) -> Iterator[RenderableType]:
    blocks: list[list[RenderableType]] = []
    # The rows of a recording that has ended say just that.
    for verdict in (row.verdict for row in rows if row.verdict and row.verdict.code != Code.ENDED):
        blocks.append([Paragraph(verdict.message, 0)])
    shown = (row for row in rows if row.thread != "" or not row.is_idle)
    for who, group in itertools.groupby(shown, lambda row: row.is_coroutine and _who(row)):
        alike = list(group)
        blocks += [[*_coroutines(alike)]] if who else [[*_group(row)] for row in alike]
    for number, block in enumerate(blocks):
        yield from ["", *block] if number else block
    if idle := {one for row in rows if row.is_idle and row.thread == "" for one in row.processes}:
        yield plain(
            f"Idle threads {left_out} are left out ({plural(len(idle), 'process')}).", "dim"
        )


def _who(row: Place) -> tuple[str, str]:
    noun, numbers = ("rank", row.ranks) if row.ranks else ("process", row.processes)
    names = [row.program, (row.thread or "").removeprefix("MainThread")]
    # With no trace, the pid is all that there is to know a process by.
    if row.ranks and row.pids == row.processes:
        names.append(f"pid {_ranges(row.pids)}")
    title = f"{plural(len(numbers), noun).split()[1].capitalize()} {_ranges(numbers)}"
    return title, f"({', '.join(filter(None, names))})"


def _group(row: Place) -> Iterator[RenderableType]:
    title, names = _who(row)
    odd = "  <- unlike the other ranks" * row.is_odd
    yield heading(
        title, f"{names}: {_doing(row)}{', and holds the GIL' * bool(row.holds_gil)}{odd}"
    )
    if row.file:
        yield Paragraph(f"at      {place(row.file, row.line)} in {row.function}")
    awaited = waited_for(row.reason, row.library) if row.is_waiting and not row.is_stopped else None
    for label, text in (
        ("", row.source),
        ("from", _cut(row.callers, _MOST_CALLERS, " < ")),
        ("calling", row.call),
        ("waits", awaited and f"{'in' if row.reason == 'sleep' else 'for'} {awaited}"),
        ("waits", "for a core" * (row.reason == "starved")),
        ("module", row.module),
        ("inside", _spans(row)),
        ("with", _arguments(row)),
        ("after", not row.is_idle and row.after),
    ):
        if text:
            yield Paragraph(f"{label:8}{text}")
    native = [frame for frame, _ in itertools.groupby(row.native or ())] * (not row.is_idle)
    for number, frame in enumerate(native[:_MOST_NATIVE]):
        yield plain(f"  {'' if number else 'native':8}{frame}", "dim")


def _doing(row: Place) -> str:
    if row.is_whole_process:
        return "stopped" if row.is_stopped else _FATES[row.state]
    doing = {None: "here", True: "waiting", False: "running"}[row.is_waiting]
    if row.is_stopped:
        doing = "stopped" + "; came here" * (row.longest_ns is not None)
    elif row.is_idle and row.is_waiting and row.state in ("live", "running"):
        return "idle"
    ending = {"died": "died after ", "stopped": "last seen "}.get(row.state, "")
    times = " to ".join(dict.fromkeys(map(duration, (row.shortest_ns, row.longest_ns))))
    if row.is_stopped and times:
        return f"{doing} {times} ago"
    return f"{ending}{doing}" + f" for {times}" * bool(times)


def _coroutines(rows: list[Place]) -> Iterator[RenderableType]:
    title, names = _who(rows[0])
    yield heading(title, f"{names}: {plural(len(rows), 'coroutine')}")
    rows = sorted(rows, key=lambda row: -(row.longest_ns or 0))
    yield Table(
        rows[:_MOST_COROUTINES],
        [
            Column(
                "  span", lambda row: "  " + " > ".join(x.name for x in row.inside), is_text=True
            ),
            Column("with", _arguments, is_text=True),
            Column("for", lambda row: duration(row.longest_ns)),
            Column("at", lambda row: place(row.file, row.line) or row.call or "", is_text=True),
            Column("", lambda row: row.source or "", is_text=True, keeps_start=True, yields=True),
        ],
    )
    if more := rows[_MOST_COROUTINES:]:
        yield plain(f"  and {len(more):,} more, which --json lists", "dim")


def _arguments(row: Place) -> str:
    pairs = (row.args or {}).items()
    return ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in pairs)


def _spans(row: Place) -> str:
    texts = [f"{span.name} ({duration(span.for_ns)})" for span in row.inside]
    if len(texts) > _MOST_SPANS:
        texts[1 : 1 - _MOST_SPANS] = ["…"]
    return " > ".join(texts)


def _cut(texts: Sequence[str], most: int, between: str) -> str:
    return between.join([*texts[:most], *["…"] * (len(texts) > most)])


def _ranges(numbers: Sequence[int]) -> str:
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs))
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)
