"""Finds the files that a TRACE argument stands for, and opens them."""

from pathlib import Path

from tapeline.errors import TraceError
from tapeline.layout import PROCESS_SUFFIX, is_tape_file
from tapeline.trace.events import Events
from tapeline.trace.tape import Tape
from tapeline.trace.tape_format import MAGIC

_EXPECTED = "Give the NAME.tape folder that `tapeline run` wrote."


def open_trace(path: Path) -> Events:
    return Tape(_tape_files(path))


def _tape_files(path: Path) -> list[Path]:
    """Those of a tape, or of a folder of tapes. One process's file will do too."""
    try:
        if path.is_dir():
            return _in_folder(path)
        if not path.exists():
            raise TraceError(f"{path} does not exist. {_EXPECTED}")
        if not path.is_file():
            raise TraceError(f"{path} is not a regular file. {_EXPECTED}")
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(MAGIC):
        return [path]
    if start.startswith((b"\x1f\x8b", b"PK\x03\x04")) or start[257:262] == b"ustar":
        raise TraceError(f"{path} is an archive. Unpack it, and give the NAME.tape folder in it.")
    raise TraceError(f"{path} is not a trace. {_EXPECTED}")


def _in_folder(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    for tape in [entry for entry in entries if entry.suffix.lower() == ".tape" and entry.is_dir()]:
        entries += sorted(tape.iterdir())
    for entry in entries:
        if entry.name.lower().endswith(PROCESS_SUFFIX + ".gz"):
            raise TraceError(f"{entry} is compressed. Run `gunzip -r {folder}` first.")
    files = [entry for entry in entries if is_tape_file(entry.name) and entry.is_file()]
    if not files:
        raise TraceError(f"{folder} holds no recording. {_EXPECTED}")
    return files
