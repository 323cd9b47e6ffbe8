"""`pause` and `resume`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from tapeline import _native, units
from tapeline.cli.output import console
from tapeline.errors import Error, TraceError
from tapeline.liveness import tape_behind
from tapeline.record import switch
from tapeline.record.engines import ENGINES
from tapeline.render.text import plain
from tapeline.schema.layout import PROCESS_SUFFIX
from tapeline.schema.stream import tape_named_in

TapeArgument = Annotated[str, typer.Argument(metavar="TRACE", help="The tape of a running job.")]
_PATIENCE_SECONDS = 5


def pause(path: TapeArgument) -> None:
    """Stop a running job's recording, until it is resumed."""
    _turn(Path(path), is_on=False)


def resume(path: TapeArgument) -> None:
    """Start a paused job's recording."""
    _turn(Path(path), is_on=True)


def _turn(tape: Path, is_on: bool) -> None:
    files = sorted(Path(folder := tape_behind(tape) or tape).glob(f"*{PROCESS_SUFFIX}"))
    if not (files or tape_named_in(tape)):
        raise TraceError(f"{tape} holds no recording. Give the NAME.tape folder of a running job.")
    if not _are_paused(files):
        raise TraceError(f"The job that wrote {tape} has ended. Give the tape of a running job.")
    _check_can_follow(files)
    try:
        switch.turn(str(folder), is_on)
    except OSError as error:
        raise TraceError(f"Cannot write to {tape}: {error.strerror}. Act as its owner.") from None

    deadline = time.monotonic() + _PATIENCE_SECONDS
    while is_on in (paused := _are_paused(files)) and time.monotonic() < deadline:
        time.sleep(0.05)
    late = paused.count(is_on)
    said = f"{'Resumed' if is_on else 'Paused'} {units.plural(len(paused) - late, 'process')}."
    if late:
        said += (
            f" {late:,} more had not followed after {_PATIENCE_SECONDS} s: busy without releasing"
            " the GIL, stopped, outside its --steps, or behind a network filesystem's cache."
        )
    console().print(plain(said))


def _check_can_follow(files: list[Path]) -> None:
    from tapeline.readers.tape import Tape

    if not _native.IS_NATIVE:
        raise TraceError("Pausing needs the native recorder, and so Linux. Record with --steps.")
    # The processes of a job share their options.
    running = [file for file in files if _are_paused([file])][:1]
    config = Tape(running, only_latest=True).processes[0].config if running else None
    engine = ENGINES.get(str((config or {}).get("engine")))
    if engine and not engine.can_pause:
        raise TraceError("The Kineto engine cannot pause, and records on. Next time, use --steps.")


def _are_paused(files: list[Path]) -> list[bool]:
    """For each process that has not ended."""
    from tapeline.readers.tape.file import FileHeader

    paused = []
    for file in files:
        with contextlib.suppress(Error):
            header = FileHeader(file)
            if header.is_live:
                paused.append(bool(header.is_paused))
    return paused
