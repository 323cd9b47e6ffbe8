"""The stages of a run, and what took the time in each."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from tapeline.analysis.time import startup
from tapeline.analysis.time.stages import StageTime
from tapeline.analysis.time.startup import Startup, StartupPart
from tapeline.render import top
from tapeline.render.text import Column, Paragraph, Table, bar, file_names, heading
from tapeline.units import duration, place, plural, share

_NOTABLE = 0.15  # of the run
_NOTABLE_PART = 0.03  # of start-up
_PACKAGES = 4
_NAMES = {
    "startup": "start-up",
    "train": "training",
    "checkpoint": "checkpoints",
    "other": "the rest",
}
_PART_NAMES = {
    startup.IMPORTS: "imports",
    startup.WEIGHTS: "loading weights",
    startup.COMPILE: "compiling",
    startup.FIRST_CALL: "the first call",
    startup.SETUP: "other set-up",
}


def stage_name(kind: str, stages: Sequence[StageTime] = ()) -> str:
    if kind == "generation" and any(one.kind == "train" for one in stages):
        return "generation or rollouts"
    return _NAMES.get(kind, kind)


def overview(stages: Sequence[StageTime]) -> Iterator[RenderableType]:
    whole = sum(row.total_ns for row in stages)
    if len(stages) > 1:
        yield Table(
            stages,
            [
                Column("", lambda row: f"  {stage_name(row.kind, stages)}", is_text=True),
                Column("", lambda row: duration(row.total_ns)),
                Column("", lambda row: share(row.total_ns, whole)),
                Column("", lambda row: bar(row.total_ns, whole, 40), True, style="cyan"),
            ],
        )


def details(stages: Sequence[StageTime], shown: str | None, main: int) -> Iterator[RenderableType]:
    """Of those that took the time, but for the one that the rest of the screen is about."""
    whole = sum(row.total_ns for row in stages)
    for row in stages:
        if row.total_ns < _NOTABLE * whole or row.kind == shown:
            continue
        if row.startup:
            yield Text()
            yield heading("Start-up", f"takes {duration(row.total_ns)}")
            yield from _startup(row.startup, row.total_ns, main)
        elif row.lines and shown:
            yield Text()
            yield _lines(row)


def _lines(stage: StageTime) -> RenderableType:
    names = file_names(row.file for row in stage.lines)
    title = f"Lines in {stage_name(stage.kind)}"
    return Table(
        [
            row
            for row in stage.lines
            if row.device_ns or row.self_ns >= _NOTABLE_PART * stage.total_ns
        ]
        or stage.lines,
        [
            Column(title, lambda row: f"{names[row.file]}:{row.line}", is_text=True),
            Column("device", lambda row: duration(row.device_ns)),
            Column(
                "host" if top.on_device(stage.lines) else "in all",
                lambda row: duration(row.self_ns),
            ),
            top.source_column(),
        ],
    )


def _startup(found: Startup, whole_ns: int, main: int) -> Iterator[RenderableType]:
    totals: Counter[str] = Counter()
    for part in found.parts:
        totals[part.kind] += part.total_ns
    yield Table(
        [kind for kind in startup.KINDS if totals[kind] >= _NOTABLE_PART * whole_ns],
        [
            Column("", lambda kind: f"  {_PART_NAMES[kind]}", is_text=True),
            Column("", lambda kind: duration(totals[kind])),
            Column(
                "",
                lambda kind: _where([p for p in found.parts if p.kind == kind]),
                True,
                keeps_start=True,
            ),
        ],
    )
    if (
        ns := sum(p.total_ns for p in found.parts if p.process != main)
    ) >= _NOTABLE_PART * whole_ns:
        yield Paragraph(f"Of that, {duration(ns)} passes before the main process starts.")
    processes = {part.process for part in found.beside}
    each: Counter[str] = Counter()
    for part in found.beside:
        each[_PART_NAMES[part.kind]] += part.total_ns // len(processes)
    if each.total() >= _NOTABLE_PART * whole_ns:
        notable = (
            f"{name} {duration(ns)}" for name, ns in each.most_common() if ns * 10 >= each.total()
        )
        who = plural(len(processes), "other process") + ", on average" * (len(processes) > 1)
        yield Paragraph(f"In {who}: {', '.join(notable)}.")


def _where(parts: list[StartupPart]) -> str:
    packages: Counter[str] = Counter()
    for part in parts:
        if part.package:
            packages[part.package] += part.total_ns
    if packages:
        notable = (
            one
            for one in packages.most_common(_PACKAGES)
            if one[1] >= _NOTABLE_PART * packages.total()
        )
        return ", ".join(f"{name} {duration(ns)}" for name, ns in notable)
    return f"most at {place(parts[0].file, parts[0].line)}" * bool(parts[0].file)
