"""Finds the Pythons under a command that tapeline did not reach, and says so in the tape."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tapeline import _native, system
from tapeline.record import notes
from tapeline.schema.layout import SKIPPED_SUFFIX
from tapeline.units import plural

_SOONEST_SECONDS = 0.1
_SHARE_OF_A_CORE = 0.002
PYTHON_NAME = re.compile(r"(python|pypy)[0-9.]*[a-z]?")


@contextlib.contextmanager
def noting(program: int, tape: str, *, aloud: bool) -> Iterator[None]:
    """Looks at the program's descendants from time to time, and so can miss a very brief one."""
    if not _native.IS_NATIVE:  # only that shows in a process's mappings
        yield
        return
    search, ended = _Search(program), threading.Event()

    def keep_looking() -> None:
        pause = _SOONEST_SECONDS
        while not ended.wait(pause):
            before = time.thread_time()
            search.look()
            pause = max(_SOONEST_SECONDS, (time.thread_time() - before) / _SHARE_OF_A_CORE)

    with contextlib.suppress(RuntimeError):  # the job has used up its threads
        threading.Thread(target=keep_looking, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    with contextlib.suppress(OSError):
        _note(search.missed.copy(), tape, aloud)


class _Search:
    def __init__(self, program: int) -> None:
        self.missed: dict[int, str] = {}  # each one's interpreter
        self._program = program
        self._suspects: set[int] = set()
        self._reached: set[int] = set()

    def look(self) -> None:
        pids = set(system.with_descendants(self._program))
        self._reached &= pids
        suspects = set()
        for pid in pids - self._reached:
            with contextlib.suppress(OSError):
                interpreter = os.readlink(f"/proc/{pid}/exe")
                if not PYTHON_NAME.fullmatch(os.path.basename(interpreter)):
                    continue
                mappings = Path(f"/proc/{pid}/maps").read_bytes()
                if b"/tapeline/_native." in mappings:
                    self._reached.add(pid)
                    self.missed.pop(pid, None)
                elif mappings:
                    # Seen only once, it may be starting.
                    suspects.add(pid)
                    if pid in self._suspects:
                        self.missed[pid] = interpreter
        self._suspects = suspects


def _note(missed: dict[int, str], tape: str, aloud: bool) -> None:
    host = system.host_in_file_names()
    # One that has a file was only slow to start, or has given its own reason.
    names = " ".join(os.listdir(tape))
    known = set(map(int, re.findall(rf"{re.escape(host)}-([0-9]+)", names)))
    by_interpreter: dict[str, list[int]] = {}
    for pid in sorted(missed.keys() - known):
        by_interpreter.setdefault(missed[pid], []).append(pid)
    for interpreter, pids in by_interpreter.items():
        message = (
            f"Missed {plural(len(pids), 'process')} of {interpreter}, first pid {pids[0]}. Start "
            "it without -S and with the TAPELINE_ variables kept. If PYTHONPATH is replaced or "
            "ignored, install tapeline for that Python."
        )
        if aloud:
            notes.say(message)
        note = Path(tape, f"{host}-{pids[0]}{SKIPPED_SUFFIX}")
        note.touch(0o600)
        note.write_bytes(os.fsencode(message))
