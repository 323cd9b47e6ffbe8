"""What follows a recording: its summary, or for a large one as much as ten seconds allow."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tapeline.cli.output import console, opened, showing_progress
from tapeline.errors import SHORT_OF_MEMORY, Error
from tapeline.record import notes

SECONDS = 9.5
# Up to the first size this process reads it, and up to the second another reads it whole. Each
# byte of JSON counts for so many of a tape's.
SMALL_BYTES, WHOLE_BYTES, _JSON_WEIGHT = 30_000_000, 250_000_000, 1.5
_MAIN = "import sys; sys.path[:] = sys.argv[4:]; from {} import main; main(*sys.argv[1:4])"


def tell_of(path: str, quiet: bool, is_named: bool, *, stderr: bool = True) -> None:
    """After `run`, standard output is the program's."""
    if quiet:
        return None if is_named else notes.say(f"recorded to {path}")
    if (size := _weight(Path(path))) <= SMALL_BYTES:
        return _show(path, is_whole=True, stderr=stderr)
    is_whole = size <= WHOLE_BYTES
    has_shown = (is_whole or os.path.isdir(path)) and _show_apart(path, is_whole, stderr)
    if not (has_shown and is_whole):
        said = "that is only the end of the run"
        said = said if has_shown else "it is too large to summarize quickly"
        notes.say(f"{said}. For all of it: tapeline summary {shlex.quote(path)}")


def _weight(path: Path) -> float:
    if path.is_file():
        return path.stat().st_size * _JSON_WEIGHT
    size = 0
    for file in path.glob("*"):
        with contextlib.suppress(OSError):  # a process that lives on can remove one
            size += file.stat().st_size
    return size


def _show_apart(path: str, is_whole: bool, stderr: bool) -> bool:
    """In a process that can be ended, also for its memory, at no cost to the job's exit status."""
    arguments = [path, "whole" * is_whole, "stderr" * stderr, *map(str, sys.path)]
    variables = {name: one for name, one in os.environ.items() if name != "TAPELINE_TRACE"}
    command = [sys.executable, "-P", "-c", _MAIN.format(__name__), *arguments]
    with subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL) as reader:
        try:
            return reader.wait(SECONDS) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            reader.kill()
            reader.wait()
            if reader.returncode and (errors := console(stderr=True)).is_terminal:
                errors.show_cursor()  # which its progress bar had hidden
                errors.line()


def main(path: str, is_whole: str, stderr: str) -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    with contextlib.suppress(KeyboardInterrupt, OSError):
        _show(path, bool(is_whole), bool(stderr))


def _show(path: str, is_whole: bool, stderr: bool) -> None:
    try:
        answer = _summary(path) if is_whole else _latest_stretch(path)
        console(stderr=stderr).print(*[""] * stderr, answer, crop=False)
    except Error as error:
        notes.say(str(error))
    except MemoryError:
        notes.say(f"recorded to {path}, but could not summarize it. {SHORT_OF_MEMORY}")
    except Exception as error:
        notes.say(f"recorded to {path}, but could not summarize it: {error!r}")


def _summary(path: str) -> object:
    with opened(path, warn=False) as trace:
        return trace.summary()


def _latest_stretch(path: str) -> object:
    from tapeline.analysis.watch import Watcher
    from tapeline.render.watch import answer

    with showing_progress():
        return answer(Watcher(Path(path)).status(at_once=True), path)
