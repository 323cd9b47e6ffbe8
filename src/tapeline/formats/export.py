"""Writes a trace in the format that a file's suffix names."""

import contextlib
import gzip
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tapeline.errors import ArgumentError, TraceError
from tapeline.formats import chrome_out, folded_out, parquet_out
from tapeline.formats.selection import Selection
from tapeline.formats.timeline import Timeline
from tapeline.trace.tables import Tables

_SUFFIXES = (".json", ".json.gz", ".pftrace", ".folded", ".parquet")


def export(
    tables: Tables,
    path: Path,
    force: bool,
    *,
    steps: str | None = None,
    time: str | None = None,
    table: str | None = None,
) -> None:
    suffix = suffix_of(path)
    if table is not None and suffix != ".parquet":
        raise ArgumentError(f"Only Parquet holds a table. Leave it out, or end {path} in .parquet.")
    selection = Selection(tables, steps, time)
    with whole_or_not_at_all(path, force) as partial:
        if suffix == ".parquet":
            parquet_out.write(tables, selection, "spans" if table is None else table, partial)
        elif suffix == ".folded":
            _write(folded_out.chunks(tables, selection), partial)
        elif suffix == ".pftrace":
            # Here, so that other commands do not wait for Perfetto's schema to load.
            from tapeline.formats import perfetto_out

            _write(perfetto_out.chunks(Timeline(tables, selection)), partial)
        else:
            _write(chrome_out.chunks(Timeline(tables, selection)), partial, suffix == ".json.gz")


def suffix_of(path: Path) -> str:
    for suffix in _SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    raise ArgumentError(f"Cannot tell a format from {path}. End it in {', '.join(_SUFFIXES)}.")


def _write(chunks: Iterable[bytes], path: Path, compress: bool = False) -> None:
    with path.open("wb", 1 << 16) as file:
        if not compress:
            file.writelines(chunks)
            return
        # With no name, or some tools would unpack it under that of the partial file.
        with gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
            packed.writelines(chunks)


@contextlib.contextmanager
def whole_or_not_at_all(path: Path, force: bool) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if all goes well."""
    try:
        check_free(path, force)
        # Beside the target, since a rename cannot cross filesystems; its folder is made last.
        near = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
        with tempfile.TemporaryDirectory(prefix=".tapeline-", dir=near) as folder:
            partial = Path(folder, "partial")
            yield partial
            check_free(path, force)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
    except OSError as error:
        raise TraceError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def check_free(path: Path, force: bool) -> None:
    if path.is_dir():
        raise TraceError(f"{path} is a folder. Choose another path.")
    if os.path.lexists(path) and not force:
        raise TraceError(f"{path} exists. Choose another path, or pass --force to replace it.")
