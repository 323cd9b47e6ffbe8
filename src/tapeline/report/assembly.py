"""Making a trace's page: what it shows, and as much of the timeline as fits."""

import os
from pathlib import Path
from typing import NamedTuple

from tapeline import progress
from tapeline.errors import ArgumentError
from tapeline.model.choosing import choose, described
from tapeline.model.run import Run
from tapeline.model.selected import Selected
from tapeline.model.selection import Selection
from tapeline.readers.opening import check_apart
from tapeline.report.contents import report_of
from tapeline.report.contents.detail import Timeline, chosen_timeline, fitted_timeline, span_count
from tapeline.report.page import framed, page
from tapeline.report.page.packing import packed
from tapeline.writing import check_free, explaining_errors, whole_or_not_at_all

# The most spans that are shown one by one, and the most bytes for the page's data.
_SMALL_FILE = (1_000_000, 14_500_000)
_LARGE_FILE = (1_500_000, 29_000_000)
_NOTEBOOK = (100_000, 3_000_000)  # a notebook saves it with every cell that shows it
_FEWEST_SPANS = 10_000


class Subject(NamedTuple):
    run: Run
    path: str
    process: int | None = None  # the one that the views are of, if not all

    @property
    def viewed(self) -> Run:
        if self.process is None:
            return self.run
        return self.run.only(Selection(processes=[self.process]))

    @property
    def name(self) -> str:
        """The page goes to people who have no use for the folders above it."""
        return _name(self.path)


def target_of(trace_path: str, path: "str | os.PathLike[str] | None", force: bool) -> Path:
    """By default, `run.html` in the current folder for `any/where/run.tape`."""
    if path is None:
        name = _name(trace_path)
        for suffix in (".gz", ".json", ".tape"):
            name = name[: -len(suffix)] if name.lower().endswith(suffix) else name
        path = f"{name or 'report'}.html"
    target = Path(path)
    if target.suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(f"A report is a web page. End {target} in .html.")
    check_apart(Path(trace_path), target)
    with explaining_errors(target):
        check_free(target, force)
    return target


def write(
    subject: Subject, path: Path, force: bool, steps: str | None, before: Subject | None
) -> None:
    if before:
        check_apart(Path(before.path), path)
    with whole_or_not_at_all(path, force) as partial:
        room = _SMALL_FILE if span_count(subject.run) <= _SMALL_FILE[0] else _LARGE_FILE
        partial.write_text(_page(subject, *room, steps, before), encoding="utf-8")


def inline(subject: Subject) -> str:
    return framed(_page(subject, *_NOTEBOOK))


def _name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _page(
    subject: Subject, spans: int, room: int, steps: str | None = None, before: Subject | None = None
) -> str:
    run, selection = subject.run, choose(subject.run, steps, subject.process)
    chosen = None if steps is None else _packed(chosen_timeline(Selected(run, selection)))
    comparison = _comparison(before, subject)
    about = {"name": subject.name, "chosen_steps": steps, "comparison": comparison}
    about["whose"] = described(run, Selection(processes=selection.processes))
    views = packed(about | vars(report_of(subject.viewed)))
    timeline = chosen or _packed(fitted_timeline(run, spans))
    # Spans that each have a name or arguments of their own take far more room than most.
    while not chosen and len(views) + len(timeline) > room and spans > _FEWEST_SPANS:
        spans = min(spans, span_count(run)) // 2
        timeline = _packed(fitted_timeline(run, spans))
    return page(subject.name, views, timeline)


def _packed(timeline: Timeline) -> str:
    progress.announce("packing the timeline")
    return packed({"timeline": timeline})


def _comparison(before: Subject | None, after: Subject) -> dict[str, object] | None:
    if not before:
        return None
    from tapeline.analysis.diff import compare
    from tapeline.render import diff

    names = (before.name, after.name) if before.name != after.name else (before.path, after.path)
    found = compare(before.viewed, after.viewed, names)
    return {"diff": found, "headline": diff.headline(found), "remarks": diff.remarks(found)}
