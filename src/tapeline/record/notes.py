"""Facts that the Python side writes into the tape, and notices that it prints."""

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Iterator

from tapeline import _native
from tapeline.errors import Error
from tapeline.escaping import printable
from tapeline.schema.health import HealthCode
from tapeline.schema.layout import NoteKind

is_muted = False  # in a program that did not ask to be recorded

_told: dict[str, str] = {}


def say(message: str) -> None:
    if is_muted:
        return
    # The program may have closed or removed its stderr, and stdout is never ours.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"tapeline: {printable(message)}\n")
        sys.stderr.flush()


def describe_process(**facts: object) -> None:
    # These notes are never dropped, so a long job must not pile up the same ones.
    texts = {name: json.dumps(value) for name, value in facts.items()}
    if news := {name: facts[name] for name, text in texts.items() if _told.get(name) != text}:
        _told.update(texts)
        _native.note(NoteKind.PROCESS, 0, json.dumps(news), "")


def fact(name: str) -> object:
    return json.loads(_told.get(name, "null"))


def begin_file() -> None:
    _told.clear()


def name_thread(tid: int, name: str) -> None:
    _native.note(NoteKind.THREAD_NAME, tid, name, "")


def describe(error: BaseException) -> str:
    """An exception's text can hold any of the program's values, so a tape gets little of it."""
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return f"{type(error).__name__}: {os.strerror(error.errno)}"
    frames = list(traceback.walk_tb(error.__traceback__))
    place = "".join(f" at {os.path.basename(f.f_code.co_filename)}:{n}" for f, n in frames[-1:])
    return type(error).__name__ + place


def report(code: HealthCode, message: str, *, aloud: bool = False) -> None:
    """Add a row to the `health` table."""
    _native.note(NoteKind.HEALTH, 1, code, message)
    if aloud:
        say(message)


@contextlib.contextmanager
def contained(what: str) -> Iterator[None]:
    """For code that runs inside the program's own imports and forks, which must not fail."""
    try:
        yield
    except Exception as error:
        report_fault(what, error)


def report_fault(what: str, error: Exception) -> None:
    report(HealthCode.INTERNAL_ERROR, f"Could not {what}: {describe(error)}")
    say(f"Could not {what}: {type(error).__name__}: {error}")
