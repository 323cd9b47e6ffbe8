"""Making a trace's page: what it shows, and as much of the timeline as fits."""

from pathlib import Path

from tapeline.analysis.report import report_of, timeline_of
from tapeline.errors import ArgumentError
from tapeline.formats.export import whole_or_not_at_all
from tapeline.formats.selection import Selection
from tapeline.render.page import framed, packed, page
from tapeline.trace import progress
from tapeline.trace.tables import Tables

# The most spans that are shown one by one, and the most bytes for the page's data.
_FILE_ROOM = (1_500_000, 29_000_000)
_NOTEBOOK_ROOM = (100_000, 3_000_000)  # a notebook saves it with every cell that shows it
_FEWEST_SPANS = 10_000
_SUFFIXES = (".html", ".htm")


def target_of(trace_path: str, path: Path | None) -> Path:
    """By default, `run.html` in the current folder for `any/where/run.tape`."""
    if path is None:
        name = Path(trace_path).absolute().name
        for suffix in (".gz", ".json", ".tape"):
            name = name[: -len(suffix)] if name.lower().endswith(suffix) else name
        return Path(f"{name or 'report'}.html")
    if path.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"A report is a web page. End {path} in .html.")
    return path


def write_report(
    tables: Tables, trace_path: str, path: Path, force: bool, steps: str | None
) -> None:
    with whole_or_not_at_all(path, force) as partial:
        partial.write_text(_page(tables, trace_path, steps, *_FILE_ROOM), encoding="utf-8")


def inline_report(tables: Tables, trace_path: str) -> str:
    return framed(_page(tables, trace_path, None, *_NOTEBOOK_ROOM))


def _page(tables: Tables, trace_path: str, steps: str | None, spans: int, room: int) -> str:
    selection = Selection(tables, steps, None)
    is_chosen = None if selection.is_everything else selection.spans
    selection.require(is_chosen is not None and is_chosen.any(), "spans")
    # Only the name: the page goes to people who have no use for the folders above it.
    name = Path(trace_path).absolute().name
    views = packed({"name": name, "chosen_steps": steps, **vars(report_of(tables))})
    while True:
        timeline = timeline_of(tables, spans, is_chosen)
        progress.announce("packing the timeline")
        tracks = packed({"timeline": timeline})
        # Spans that each have a name or arguments of their own take far more room than most.
        if len(views) + len(tracks) <= room or is_chosen is not None or spans <= _FEWEST_SPANS:
            return page(name, views, tracks)
        spans = min(spans, len(tables.events.spans)) // 2
