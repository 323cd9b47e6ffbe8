"""Writes a trace in the format that a file's suffix names."""

import gzip
import os
from pathlib import Path
from typing import BinaryIO, cast

from tapeline.errors import ArgumentError, TraceError
from tapeline.formats import chrome_out
from tapeline.trace.tables import Tables


def export(
    tables: Tables,
    path: Path,
    force: bool,
    *,
    steps: str | None = None,
    time: str | None = None,
    table: str | None = None,
) -> None:
    if steps or time or table:
        raise ArgumentError("Only whole traces can be exported.")
    name = path.name.lower()
    if not name.endswith((".json", ".json.gz")):
        raise ArgumentError(f"Cannot tell a format from {path}. End its name in .json or .json.gz.")
    if os.path.lexists(path) and not force:
        raise TraceError(f"{path} exists. Choose another path, or pass --force to replace it.")
    # Renamed at the end, so that a failed export leaves no half file.
    partial = path.with_name(f".tapeline-{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                gzip.open(partial, "wb", 3) if name.endswith(".gz") else partial.open("wb") as file
            ):
                chrome_out.write(tables, cast(BinaryIO, file))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise TraceError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
