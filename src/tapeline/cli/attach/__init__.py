"""`attach`. The process's side of it is in `record/attached.py`."""

import contextlib
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tapeline import system
from tapeline.cli import closing, run
from tapeline.cli.attach.preparer import Preparer
from tapeline.cli.attach.target import ForbiddenError, Target
from tapeline.cli.attach.visit import Attachment
from tapeline.cli.output import showing_progress
from tapeline.errors import ArgumentError, RecordingError
from tapeline.record import folder, notes
from tapeline.record.config import Config
from tapeline.schema.layout import SKIPPED_SUFFIX
from tapeline.schema.stream import EXPORT_SUFFIXES

_REMEDY = "Choose another path with -o, or pass --force to replace it."
# Beside two that differ here, they need the program's start or its own thread.
_ONLY_FOR_RUN = ("context", "output", "append", "paused", "steps", "every", "engine", "nvtx")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_LONGEST_SECONDS = 1000 * 3600
_MOST_NAMED = 3  # of the processes that were missed: a pool can have a hundred idle workers


def _with_options_of_run(verb: Callable[..., None]) -> Callable[..., None]:
    """They come to `verb` by name."""
    *own, _ = inspect.signature(verb).parameters.values()
    shared = inspect.signature(run.run).parameters.values()
    every = [*own, *(one for one in shared if one.name not in _ONLY_FOR_RUN)]
    vars(verb)["__signature__"] = inspect.Signature(every)
    verb.__annotations__ = {one.name: one.annotation for one in every}
    return verb


@_with_options_of_run
def attach(
    pid: Annotated[
        int, typer.Argument(metavar="PID", help="A job on Python 3.14 or newer, or its launcher.")
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="The tape. By default, a new name.")
    ] = None,
    length: Annotated[
        str, typer.Option("--for", metavar="TIME", help="How long to record. Ctrl-C ends it early.")
    ] = "10s",
    wait: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for the job to answer.")
    ] = "30s",
    **options: Any,
) -> None:
    """Record a running job that was started without tapeline. Then print the summary."""
    quiet, force = options.pop("quiet"), options.pop("force")
    seconds, patience = _seconds("--for", length), _seconds("--wait", wait)
    config = Config.from_dict(options)
    if sys.platform != "linux":
        raise RecordingError("Attaching needs Linux. Start the job with `tapeline run`.")
    if output and output.lower().endswith(EXPORT_SUFFIXES):
        raise ArgumentError(
            f"attach writes a tape, such as run.tape. `tapeline export` makes {output} of that."
        )
    targets = _pythons_under(pid)
    job = Attachment(targets, Preparer(config, quiet), patience)
    with contextlib.closing(job), showing_progress():
        job.get_ready()
        with _claimed(output, force, targets[0]) as tape:
            with _noting_signals() as signals:
                job.record(tape, seconds, lambda: bool(signals))
            late = job.end(tape)
            if not any(visit.file for visit in job.visits):
                raise KeyboardInterrupt if signals else job.first_failure()
            _note_missed(job, tape, quiet)
    for target in late:
        notes.say(
            f"process {target.pid} is stopped, or a thread keeps its GIL. It ends the recording "
            "by itself when it next runs."
        )
    if ended := [visit.target.pid for visit in job.visits if visit.has_exited]:
        notes.say(f"process {ended[0]} ended during the recording.")
    closing.tell_of(output or os.path.basename(tape), quiet, output is not None, stderr=False)


def _seconds(option: str, text: str) -> float:
    parts = re.fullmatch(r" *([0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+) *(ms|s|m|h)? *", text.lower())
    seconds = float(parts[1]) * _SECONDS[parts[2] or "s"] if parts else 0
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise ArgumentError(
            f"{option} takes a time such as 500ms, 10s or 2m, up to 1000h, and not {text!r}."
        )
    return seconds


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Ctrl-C ends the recording early, and what there is of it still gets its summary."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    earlier = [signal.signal(one, lambda number, _: caught.append(number)) for one in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


def _pythons_under(pid: int) -> list[Target]:
    """The process itself comes first, if it is one."""
    root = Target(pid)
    found = [root] * root.is_python
    refusals = []
    for child in system.with_descendants(pid)[1:]:
        try:
            target = Target(child)
            if target.is_python and child != os.getpid() and not target.is_helper():
                found.append(target)
        except ForbiddenError as error:
            refusals.append(error)
        except RecordingError:
            continue  # it has ended
    if not found and refusals:
        raise refusals[0]
    if not found:
        raise RecordingError(
            f"Process {pid} is no Python, and has started none. Give the number of a Python job."
        )
    return found


@contextlib.contextmanager
def _claimed(output: str | None, force: bool, writer: Target) -> Iterator[str]:
    """A tape that belongs to the job's user. One that stays empty is removed, if it was new."""
    existing, is_new = folder.Existing.chosen(force, False), not os.path.lexists(output or "")
    with contextlib.ExitStack() as stack:
        try:
            with writer.as_its_user():
                path = output or folder.new_path(f"pid-{writer.pid}")
                tape = stack.enter_context(folder.claim(path, existing, _REMEDY))
        except RecordingError as error:
            whose = f" Process {writer.pid} writes it, as its own user."
            raise RecordingError(f"{error}{whose * (writer.user != os.geteuid())}") from None
        try:
            yield tape
        finally:
            with writer.as_its_user(), contextlib.suppress(OSError):
                stack.close()
                if is_new:
                    os.rmdir(tape)


def _note_missed(attachment: Attachment, tape: str, aloud: bool) -> None:
    """One that has ended is no loss."""
    missed = [one for one in attachment.visits if one.failure and one.target.is_running()]
    for number, visit in enumerate(missed[:_MOST_NAMED], 1):
        message, target = str(visit.failure), visit.target
        if number == _MOST_NAMED < len(missed):
            message += f" {len(missed) - number:,} more were not recorded either."
        if aloud:
            notes.say(message)
        note = Path(tape, f"{system.host_in_file_names()}-{target.pid}{SKIPPED_SUFFIX}")
        with (
            contextlib.suppress(OSError),
            target.as_its_user(),
            open(note, "wb", opener=system.open_private) as file,
        ):
            file.write(os.fsencode(message))
