"""Writes a trace in the format that a file's suffix names."""

from pathlib import Path

from tapeline.errors import ArgumentError
from tapeline.events import Events
from tapeline.model.run import Run
from tapeline.model.selected import Selected
from tapeline.model.selection import Selection
from tapeline.readers.opening import check_apart
from tapeline.schema.stream import EXPORT_SUFFIXES
from tapeline.writers import chrome, folded, parquet
from tapeline.writers.timeline import Timeline
from tapeline.writing import whole_or_not_at_all, write_chunks

_LOCAL_TABLES = ("spans", "flows", "samples", "marks", "counters")


def export(
    run: Run,
    source: Path,
    path: Path,
    force: bool,
    selection: Selection,
    table: str | None,
) -> None:
    suffix = suffix_of(path)
    check_apart(source, path)
    if table is not None and suffix != ".parquet":
        raise ArgumentError(f"Only Parquet holds a table. Leave it out, or end {path} in .parquet.")
    selected = Selected(run, selection)
    with whole_or_not_at_all(path, force) as partial:
        if suffix == ".parquet":
            parquet.write(selected, "spans" if table is None else table, partial)
        elif suffix == ".folded":
            write_chunks(folded.chunks(selected), partial)
        elif suffix == ".pftrace":
            # Here, so that other commands do not wait for Perfetto's schema to load.
            from tapeline.writers import perfetto

            write_chunks(perfetto.chunks(Timeline(selected)), partial)
        else:
            write_chunks(chrome.chunks(Timeline(selected)), partial, suffix == ".json.gz")


def needs_only_its_steps(events: Events, path: Path, table: str | None) -> bool:
    """Whether an export of some steps is the same when the others are not read."""
    if suffix_of(path) != ".parquet":
        return True
    # The id of a kernel counts all kernels before it.
    has_device = any(thread.device for thread in events.threads)
    return not has_device and str(table or "spans").lower() in _LOCAL_TABLES


def suffix_of(path: Path) -> str:
    for suffix in EXPORT_SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    choices = ", ".join(EXPORT_SUFFIXES)
    raise ArgumentError(f"Cannot tell a format from {path}. End it in {choices}.")
