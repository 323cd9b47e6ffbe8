"""Finds the files that a TRACE argument stands for, and opens them."""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tapeline.errors import TraceError
from tapeline.events import Events, Health
from tapeline.events.identity import settle_ranks
from tapeline.liveness import tape_behind
from tapeline.readers.each import EachFile, here
from tapeline.readers.tape import Tape
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import FILE_MAGIC, PROCESS_SUFFIX, is_tape_file

_EXPECTED = "Give the NAME.tape folder that `tapeline run` wrote, or a Chrome trace JSON file."
_JSON_SUFFIXES = (".json", ".json.gz")
_SNIFFED_BYTES = 1 << 16


class Files(NamedTuple):
    files: list[Path]
    are_tapes: bool
    folder: Path | None = None  # of JSON files, some of which may prove to be no traces
    health: tuple[Health, ...] = ()


def open_trace(path: Path, only_latest: bool = False, each: EachFile = here) -> Events:
    """With `only_latest`, a running job's older events may be left out, to spare its memory."""
    events = open_files(find_files(path), only_latest, each)
    # A launcher sees none either, so this cannot be said of one file among several.
    if events.processes and all(process.saw_no_step for process in events.processes):
        message = "The chosen steps never came: no step was seen. Mark each with tapeline.step()."
        events.health.append(Health(None, HealthCode.STEPS_NOT_REACHED, 1, message))
    return events


def open_files(found: Files, only_latest: bool = False, each: EachFile = here) -> Events:
    files = found.files
    events = (
        _open_tape(files, only_latest) if found.are_tapes else _import(files, found.folder, each)
    )
    events.health += found.health
    settle_ranks(events.processes)
    return events


def find_files(path: Path) -> Files:
    try:
        if (tape := tape_behind(path)) and any(Path(tape).glob(f"*{PROCESS_SUFFIX}")):
            path = Path(tape)
        if path.is_dir():
            return _in_folder(path)
        if not path.exists():
            raise TraceError(f"{path} does not exist. {_EXPECTED}")
        if not path.is_file():
            raise TraceError(f"{path} is not a regular file. {_EXPECTED}")
        start = _start_of(path)
    except OSError as error:
        raise TraceError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    _refuse_compressed_tape(path, f"gunzip {path}")
    # One process's file of a tape will do too.
    return Files([path], are_tapes=start.startswith(FILE_MAGIC))


def check_apart(trace: Path, output: Path) -> None:
    """Refuse an output that would replace the trace, or be read with it from then on."""
    try:
        files = [trace, *find_files(trace).files]
    except TraceError:  # it has gone since it was loaded, or loading will say what is wrong
        return
    # Folders that are still to be made may be left again by `..`.
    folder = Path(os.path.realpath(output.parent))
    if any(_is_same(file, folder / output.name) for file in files):
        raise TraceError(f"{output} is the trace that is being read. Choose another path.")
    is_json = output.name.lower().endswith(_JSON_SUFFIXES) and not output.name.startswith(".")
    ignores_json = folder.suffix.lower() == ".tape" and any(is_tape_file(f.name) for f in files)
    if is_json and _is_same(trace, folder) and not ignores_json:
        raise TraceError(
            f"{output} would be taken for a part of the trace {trace}. "
            "Choose a path outside that folder."
        )


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFFED_BYTES)


def _open_tape(paths: list[Path], only_latest: bool) -> Events:
    tape = Tape(paths, only_latest)
    if tape.kineto_profiles:
        from tapeline.readers.kineto import TapeWithProfiles

        return TapeWithProfiles(tape)
    return tape


def _import(paths: list[Path], folder: Path | None, each: EachFile) -> Events:
    # Imported late, so that reading a tape does not pay for it.
    from tapeline.readers.chrome.trace import ChromeTrace

    return ChromeTrace(paths, folder, each)


def _in_folder(folder: Path) -> Files:
    """A tape, a folder of tapes, or a folder with a JSON file for each rank."""
    own = sorted(folder.iterdir())
    visible = [entry for entry in own if not entry.name.startswith(".") and entry.is_file()]
    if files := _tape_files(folder, own):
        others = sum(entry.name.lower().endswith(_JSON_SUFFIXES) for entry in visible)
        if others and folder.suffix.lower() != ".tape":
            message = "JSON files beside the tapes were not read. Give them a folder of their own."
            return Files(files, True, health=(Health(None, HealthCode.NOT_READ, others, message),))
        return Files(files, True)
    if files := [entry for entry in visible if _may_be_json(entry)]:
        return Files(_without_copies(files), False, folder)
    # A folder for each host, as copying them together leaves it.
    inner = []
    for entry in own:
        with contextlib.suppress(PermissionError):
            if entry.is_dir() and not entry.name.startswith("."):
                inner += sorted(entry.iterdir())
    if files := _tape_files(folder, inner):
        return Files(files, True)
    raise TraceError(f"{folder} holds no recording. {_EXPECTED}")


def _tape_files(folder: Path, entries: list[Path]) -> list[Path]:
    """Those among the entries, and in the tapes among them."""
    tapes = [entry for entry in entries if entry.suffix.lower() == ".tape" and entry.is_dir()]
    entries = [*entries, *(entry for tape in tapes for entry in sorted(tape.iterdir()))]
    for entry in entries:
        _refuse_compressed_tape(entry, f"gunzip -r {folder}")
    files = [entry for entry in entries if is_tape_file(entry.name) and entry.is_file()]
    # A shared folder that was fetched from each host has every file twice. The longer is newer.
    names = Counter(file.name for file in files)
    distinct: dict[object, Path] = {}
    for file in files:
        key = (file.name, _recording_of(file)) if names[file.name] > 1 else file
        if key not in distinct or file.stat().st_size > distinct[key].stat().st_size:
            distinct[key] = file
    return list(distinct.values())


def _recording_of(file: Path) -> bytes:
    """The header's readings of the clocks at the start, which no other recording shares."""
    return _start_of(file)[24:72]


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
