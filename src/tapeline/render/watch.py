"""A job as it stands: a view, the same fitted to a screen, and one line for a log."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.time.kinds import DEVICE_LAG
from tapeline.analysis.watch.rows import (
    DIED,
    LIVE,
    PAUSED,
    RUNNING,
    Member,
    Pace,
    Status,
    Stretch,
    Tensors,
)
from tapeline.analysis.watch.verdicts import key_of
from tapeline.events.identity import rank_list
from tapeline.model.choosing import listed
from tapeline.render.answer import Answer
from tapeline.render.summary import (
    describe_problem,
    finding_title,
    layers_table,
    lines_table,
    whose,
)
from tapeline.render.text import Column, Paragraph, Table, heading, plain, printable
from tapeline.render.whose import only
from tapeline.units import duration, place, plural, quantity, share, size

_STATES = {
    LIVE: "is running",
    PAUSED: "is paused",
    DIED: "has died",
    "exited": "has ended",
    "stopped": "was recorded",
}
_BLOCKS = "▁▂▃▄▅▆▇█"
_MEMBERS, _FINDINGS = 16, 5
_WORTH_SAYING = 20  # times less than the step
_SECOND_NS = 1_000_000_000


class _Section(NamedTuple):
    """On a short screen, sections get their `least` lines by `urgency`, and then share the rest."""

    parts: list[RenderableType]
    urgency: int  # 0 is first
    least: int
    is_apart: bool = True  # from the one above, by an empty line


def answer(status: Status, path: str, chosen: str | None = None) -> Answer:
    """`chosen` are the steps and the process that were asked for, in words."""
    return Answer(status, lambda: _view(status, path, chosen))


def _view(status: Status, path: str, chosen: str | None) -> Iterator[RenderableType]:
    if note := only(chosen):
        yield Paragraph(note, 0)
    for section in _sections(status, path, titles_first=False):
        yield from [Text()] * section.is_apart
        yield from section.parts


class Screen:
    """The view, with as much of each section as the terminal has room for."""

    def __init__(self, status: Status, path: str) -> None:
        self._sections = list(_sections(status, path, titles_first=True))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        unbounded = options.update(height=None)
        drawn = [
            console.render_lines(Group(*section.parts), unbounded, pad=False)
            for section in self._sections
        ]
        counts, is_spaced = _shared_out(self._sections, list(map(len, drawn)), options.size.height)
        for section, lines, count in zip(self._sections, drawn, counts, strict=True):
            if count and is_spaced and section.is_apart:
                yield Segment.line()
            for line in lines[:count]:
                yield from line
                yield Segment.line()


def _shared_out(
    sections: Sequence[_Section], wanted: list[int], room: int
) -> tuple[list[int], bool]:
    """How many lines each gets, and whether there is room for empty ones between them."""
    least = [min(count, one.least) for one, count in zip(sections, wanted, strict=True)]
    spaces = sum(one.is_apart for one in sections)
    is_spaced = sum(least) + 2 * spaces <= room
    room -= spaces * is_spaced
    order, counts = (
        sorted(range(len(sections)), key=lambda at: sections[at].urgency),
        [0] * len(least),
    )
    for at in order:
        if least[at] <= room or not sections[at].is_apart:
            counts[at] = min(least[at], room)
            room -= counts[at]
    while room and (short := [at for at in order if 0 < counts[at] < wanted[at]][:room]):
        for at in short:
            counts[at] += 1
        room -= len(short)
    return counts, is_spaced


def _sections(status: Status, path: str, titles_first: bool) -> Iterator[_Section]:
    if not (stretch := status.stretch):
        yield _Section([plain(_waiting(path))], 0, 1, False)
        return
    main = status.members[0]
    yield _Section([heading(printable(main.name or path), _standing(status))], 0, 1, False)
    if warnings := list(_warnings(status)):
        texts = [*warnings, f"To see where: tapeline where {shlex.quote(path)}"]
        yield _Section([plain(text, "bold red") for text in texts], 1, 3, False)
    if main.pace and len(main.pace.latest_ns) > 1:
        yield _Section([_rhythm(main.pace)], 8, 1, False)
    if memory := _memory(main, stretch):
        yield _Section([heading("Memory", memory)], 4, 1, False)
    yield _Section([_covered(status, stretch), *_steps(stretch)], 2, 3)
    if stretch.step and not stretch.per_step:
        text = f"The steps are a sliver of {duration(stretch.dur_ns)}, all of which is ranked here."
        yield _Section([plain(text)], 6, 1)
    if stretch.lines:
        in_library = any(row.package for row in stretch.lines)
        yield _Section([lines_table(stretch.lines, stretch.per_step, in_library)], 6, 2)
    if stretch.modules:
        yield _Section([layers_table(stretch.modules, stretch.per_step)], 7, 2)
    if len(status.members) > 1:
        yield _Section(list(_members(status, stretch)), 5, 3)
    if status.health:
        rows = [Paragraph(describe_problem(problem)) for problem in status.health]
        yield _Section([heading("Health"), *rows], 9, 2)
    if status.findings:
        least = 1 + min(3, len(status.findings))
        yield _Section(list(_findings(status.findings, stretch, titles_first)), 3, least)


def _waiting(path: str) -> str:
    return f"Waiting for a recording at {path}."


def _standing(status: Status) -> str:
    main, said = status.members[0], [_STATES.get(status.state, status.state)]
    if status.processes > 1:
        said[0] += f" in {plural(status.processes, 'process')}"
    if (pace := main.pace) and pace.count is not None:
        count = plural(pace.count, "model call" if pace.unit == "call" else "step")
        said.append(count + f", one every {duration(pace.usual_ns)}" * bool(pace.usual_ns))
    elif pace and pace.usual_ns:
        said.append(f"a step every {duration(pace.usual_ns)}")
    return ": ".join(said)


def _warnings(status: Status) -> Iterator[str]:
    if stalled := status.stalled:
        pace = min((one.pace for one in stalled if one.pace), key=lambda one: one.silent_ns or 0)
        on = f" on {_named(stalled)}" * (len(status.members) > 1)
        silent, usual = duration(pace.silent_ns), duration(pace.usual_ns)
        if pace.unit == "call":
            yield f"No model has been called{on} for {silent}. Calls are usually {usual} apart."
        else:
            calls = " A model is still being called, as in an evaluation." * pace.still_calls
            yield f"No step has ended{on} for {silent}. A usual one takes {usual}.{calls}"
    dead = [one for one in status.members if one.state == DIED]
    if dead and len(status.members) > 1:
        yield f"{_named(dead).capitalize()} died."


def _named(members: Sequence[Member]) -> str:
    ranks = [one.rank for one in members if one.rank is not None]
    return (
        rank_list(ranks)
        if len(ranks) == len(members)
        else listed("process", (one.process for one in members))
    )


def _rhythm(pace: Pace) -> Text:
    longest = max(1, *pace.latest_ns)
    bars = "".join(_BLOCKS[ns * (len(_BLOCKS) - 1) // longest] for ns in pace.latest_ns)
    return Text.assemble(
        (f"Last {len(bars)} ", "bold"),
        (bars, "cyan"),
        f" {duration(min(pace.latest_ns))} to {duration(longest)}",
        no_wrap=True,
        overflow="crop",
    )


def _tensors_of(member: Member, stretch: Stretch) -> Tensors | None:
    """On its fullest GPU, if it has any."""
    mine = (one for one in stretch.tensors if one.process == member.process)
    return min(mine, key=lambda one: (one.device == "cpu", -one.peak_bytes), default=None)


def _memory(member: Member, stretch: Stretch) -> str:
    said = [f"{size(member.resident_bytes)} resident"] if member.resident_bytes else []
    if held := _tensors_of(member, stretch):
        on = f" on {held.device}" * (held.device != "cpu")
        said.append(f"{size(held.bytes)} of tensors{on}, recent peak {size(held.peak_bytes)}")
    return "; ".join(said)


def _covered(status: Status, stretch: Stretch) -> Text:
    first, last = stretch.first_step, stretch.last_step
    if first is not None:
        title = f"Step {first:,}" if first == last else f"Steps {first:,} to {last:,}"
    elif stretch.step:
        title = plural(stretch.step.count, "step")
    else:
        title = f"{'All' if stretch.is_whole_run else 'The last'} {duration(stretch.dur_ns)}"
    main = status.members[0]
    said = [f"of {whose(main.process, main.rank)}"] * (len(status.members) > 1)
    if stretch.step and stretch.step.items_per_s:
        said.append(f"at {quantity(stretch.step.items_per_s)} items a second")
    # The pace above is as measured, and would else seem to disagree.
    if stretch.step and stretch.step.recording_ns * _WORTH_SAYING > stretch.step.mean_ns:
        said.append(f"less {duration(stretch.step.recording_ns)} each for recording")
    if stretch.age_ns >= _SECOND_NS and status.state in RUNNING:
        said.append(f"(as of {stretch.age_ns // _SECOND_NS:,} s ago)")
    return heading(title, " ".join(said))


def _steps(stretch: Stretch) -> Iterator[RenderableType]:
    """The newest first, since a short screen cuts at the bottom."""
    if not (mean := stretch.step):
        return
    title = "mean in full" if mean.in_full < mean.count else "mean"
    rows = [(title, mean.in_full_mean_ns, mean.parts_ns)]
    for back, one in enumerate(reversed(stretch.recent_steps)):
        name = f"{one.step:,}" if one.step is not None else f"last - {back}" if back else "last"
        name += " (host)" * (mean.paced_by == "device")
        rows.append((name, one.dur_ns, one.parts_ns))

    def part(name: str) -> Column[tuple[str, int, dict[str, int]]]:
        larger = sum(ns > mean.parts_ns[name] for ns in mean.parts_ns.values())
        title = "device lag" if name == DEVICE_LAG else name
        return Column(title, lambda row: duration(row[2].get(name) or None), spare=larger)

    yield Table(
        rows,
        [
            Column("step", lambda row: row[0], is_text=True),
            Column("time", lambda row: duration(row[1])),
            *map(part, mean.parts_ns),
        ],
    )


def _members(status: Status, stretch: Stretch) -> Iterator[RenderableType]:
    waits = {row.rank: row.wait_ns for row in stretch.ranks if stretch.step}
    shown = status.most_telling[:_MEMBERS]

    def of_pace(value: Callable[[Pace], str]) -> Callable[[Member], str]:
        return lambda one: value(one.pace) if one.pace else ""

    def remark(one: Member) -> str:
        if one.pace and one.pace.is_stalled:
            return f"stalled for {duration(one.pace.silent_ns)}"
        return one.state * (one.state != status.state)

    def tensors(one: Member) -> str:
        return size(held.peak_bytes) if (held := _tensors_of(one, stretch)) else ""

    units = {one.pace.unit for one in shown if one.pace}
    yield Table(
        shown,
        [
            Column(
                "Ranks" if shown[0].rank is not None else "Processes",
                lambda one: whose(one.process, one.rank),
                True,
            ),
            Column(
                "calls" if units == {"call"} else "steps",
                of_pace(
                    lambda pace: (
                        quantity(pace.count) + " calls" * (pace.unit == "call" and len(units) > 1)
                    )
                ),
            ),
            Column("each", of_pace(lambda pace: duration(pace.usual_ns))),
            Column(
                "waits", lambda one: duration(waits.get(one.rank)) if one.rank is not None else ""
            ),
            Column("peak", tensors, spare=1),
            Column("resident", lambda one: size(one.resident_bytes), spare=2),
            Column("", remark, is_text=True, style="bold red"),
        ],
    )
    if more := len(status.members) - len(shown):
        yield plain(f"and {more:,} more in --json", "dim")


def _findings(
    every: list[Finding], stretch: Stretch, titles_first: bool
) -> Iterator[RenderableType]:
    """With `titles_first`, a screen that cuts them short still names each."""
    yield heading("Findings")
    shown = list(enumerate(every[:_FINDINGS], 1))
    for number, finding in shown:
        yield Text(f"{number}. ") + finding_title(finding, stretch.per_step, stretch.process)
        if not titles_first or len(shown) == 1:
            yield Paragraph(finding.message, 3)
    if titles_first and len(shown) > 1:
        yield from (Paragraph(f"({number}) {one.message}", 3) for number, one in shown)
    if more := len(every) - len(shown):
        yield plain(f"and {more:,} more in --json", "dim")


def line(status: Status, earlier: Status, path: str) -> str:
    """Findings and health are named once, as they appear."""
    if not (stretch := status.stretch):
        return printable(_waiting(path))
    main = status.members[0]
    said = [f"{main.name or path} {_standing(status)}"]
    if step := stretch.step:
        parts = (
            (name, ns) for name, ns in step.parts_ns.items() if ns * 200 >= step.in_full_mean_ns
        )
        said.append(", ".join(f"{name} {share(ns, step.in_full_mean_ns)}" for name, ns in parts))
    said += [f"most at {place(row.file, row.line)}" for row in stretch.lines[:1]]
    said += [_memory(main, stretch).replace(";", ",")]
    said += [f"WARNING: {text}" for text in _warnings(status)]
    known = {*map(key_of, earlier.findings), *(one.code for one in earlier.health)}
    new = (one for one in status.findings if key_of(one) not in known)
    said += [
        f"FINDING: {finding_title(one, stretch.per_step, stretch.process).plain}" for one in new
    ]
    said += [f"HEALTH: {describe_problem(one)}" for one in status.health if one.code not in known]
    return printable(" | ".join(filter(None, said)))
