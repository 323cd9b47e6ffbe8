"""Finds the files that a TRACE argument stands for, and opens them."""

from pathlib import Path

from tapeline.errors import TraceError
from tapeline.layout import PROCESS_SUFFIX, is_tape_file
from tapeline.trace.events import Events, Health
from tapeline.trace.tape import Tape
from tapeline.trace.tape_format import MAGIC

_EXPECTED = "Give the NAME.tape folder that `tapeline run` wrote, or a Chrome trace JSON file."
_JSON_SUFFIXES = (".json", ".json.gz")
_SNIFFED_BYTES = 1 << 16


def open_trace(path: Path) -> Events:
    try:
        if path.is_dir():
            return _open_folder(path)
        if not path.exists():
            raise TraceError(f"{path} does not exist. {_EXPECTED}")
        if not path.is_file():
            raise TraceError(f"{path} is not a regular file. {_EXPECTED}")
        start = _start_of(path)
    except OSError as error:
        raise TraceError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    # One process's file of a tape will do too.
    if start.startswith(MAGIC):
        return _open_tape([path])
    _refuse_compressed_tape(path, f"gunzip {path}")
    return _import([path])


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFFED_BYTES)


def _open_tape(paths: list[Path]) -> Events:
    tape = Tape(paths)
    if tape.kineto_profiles:
        from tapeline.formats.kineto_tape import add_kineto_profiles

        add_kineto_profiles(tape)
    return tape


def _import(paths: list[Path], folder: Path | None = None) -> Events:
    # Imported late, so that reading a tape does not pay for it.
    from tapeline.formats.chrome_in.trace import ChromeTrace

    return ChromeTrace(paths, folder)


def _open_folder(folder: Path) -> Events:
    """A tape, a folder of tapes, or a folder with a JSON file for each rank."""
    own = sorted(folder.iterdir())
    entries = list(own)
    for tape in [entry for entry in own if entry.suffix.lower() == ".tape" and entry.is_dir()]:
        entries += sorted(tape.iterdir())
    for entry in entries:
        _refuse_compressed_tape(entry, f"gunzip -r {folder}")
    visible = [entry for entry in own if not entry.name.startswith(".") and entry.is_file()]
    if files := [entry for entry in entries if is_tape_file(entry.name) and entry.is_file()]:
        events = _open_tape(files)
        others = sum(entry.name.lower().endswith(_JSON_SUFFIXES) for entry in visible)
        if others and folder.suffix.lower() != ".tape":
            message = "JSON files beside the tapes were not read. Give them a folder of their own."
            events.health.append(Health(None, "not_read", others, message))
        return events
    if files := [entry for entry in visible if _may_be_json(entry)]:
        return _import(_without_copies(files), folder)
    raise TraceError(f"{folder} holds no recording. {_EXPECTED}")


def _refuse_compressed_tape(path: Path, remedy: str) -> None:
    if path.name.lower().endswith(PROCESS_SUFFIX + ".gz"):
        raise TraceError(f"{path} is compressed. Run `{remedy}` first.")


def _may_be_json(path: Path) -> bool:
    if path.name.lower().endswith(_JSON_SUFFIXES):
        return True
    start = _start_of(path).replace(b"\0", b"")
    is_json = start.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b"{", b"["))
    return start.startswith(b"\x1f\x8b") or (
        is_json and (b'"traceEvents"' in start or b'"ph"' in start)
    )


def _without_copies(files: list[Path]) -> list[Path]:
    """`gunzip -k` leaves a rank in the folder twice."""
    names = {file.name for file in files}
    return [file for file in files if file.suffix != ".gz" or file.stem not in names]
