"""Opens a JSON file for a recording, starts the process that writes it, and waits for that."""

import contextlib
import errno
import json
import os
import re
import stat
import subprocess
import sys
import time
from collections.abc import Iterator

from tapeline import scratch
from tapeline.errors import RecordingError
from tapeline.liveness import tape_behind
from tapeline.record import folder, notes
from tapeline.record.config import Config, limit_of
from tapeline.schema.stream import CUT_KEY, DONE_SUFFIX, OWNER_SUFFIX
from tapeline.scratch import owners

_START_SECONDS = 30  # that a rank waits while another starts the writer
_SILENCE_SECONDS = 10  # that a process waits for a writer that writes nothing
# The writer is nobody's child, so the program's `wait` never meets it, and a signal to the
# program's group leaves it time to finish the file.
_DETACH = """
import os, subprocess, sys
flags = getattr(subprocess, "DETACHED_PROCESS", 0)
streams = {"stdin": subprocess.DEVNULL, "stdout": 1, "stderr": 1}
writer = subprocess.Popen(sys.argv[1:], start_new_session=True, creationflags=flags, **streams)
os._exit(0)
"""
_WRITE = """
import sys
sys.path.append(sys.argv.pop(1))
from tapeline.writers.stream import main
main(*sys.argv[1:])
"""
_REASON = re.compile(rb'"%b":("(?:[^"\\]|\\.)*")\}\n\Z' % CUT_KEY.encode())


@contextlib.contextmanager
def claim(path: str, config: Config, existing: folder.Existing, remedy: str) -> Iterator[str]:
    """The tape behind the file, as `folder.claim` gives it."""
    with contextlib.ExitStack() as held:
        try:
            with folder.locked(os.path.dirname(os.path.realpath(path)), _START_SECONDS):
                if not (tape := tape_behind(path)):
                    _empty(path, existing, remedy)
                    tape, existing = _start_writer(path, config), folder.Existing.REFUSE
                elif not folder.may_join(tape, existing):
                    raise folder.in_use(path)
                else:
                    existing = folder.Existing.APPEND
                    open(_owner_file(tape), "wb").close()
                held.push(lambda kind, *_: finish(path, tape) if kind else None)
                held.enter_context(folder.claim(tape, existing, remedy))
        except OSError as error:
            raise folder.unwritable(path, error) from None
        yield tape


def finish(path: str, tape: str) -> None:
    done = _owner_file(tape, DONE_SUFFIX)
    with contextlib.suppress(OSError):
        os.replace(_owner_file(tape), done)
        size, deadline = -1, 0.0
        while os.path.exists(done) and not scratch.is_unused(os.path.dirname(tape)):
            if size != (size := os.path.getsize(path)):
                deadline = time.monotonic() + _SILENCE_SECONDS
            if time.monotonic() > deadline:
                return notes.say(f"{path} is still being written.")
            time.sleep(0.005)
    if why := _why_incomplete(path):
        notes.say(f"{path} ends early. {why}")


def _why_incomplete(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2048))
            end = file.read()
    except OSError:
        return None  # the user has moved it
    if reason := _REASON.search(end):
        return str(json.loads(reason[1]))
    if not end.endswith(b"}\n") and not tape_behind(path):
        return "The process that wrote it was killed. Record to a tape, which needs none."
    return None


def _owner_file(tape: str, suffix: str = OWNER_SUFFIX) -> str:
    return os.path.join(os.path.dirname(tape), owners.this_process() + suffix)


def _empty(path: str, existing: folder.Existing, remedy: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "It is not a regular file")
        if status.st_size and existing is folder.Existing.APPEND:
            raise RecordingError(
                f"{path} is finished, and only a tape can be added to. Choose another path."
            )
        if status.st_size and existing is not folder.Existing.REPLACE:
            raise RecordingError(f"{path} exists already. {remedy}")
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))


def _start_writer(path: str, config: Config) -> str:
    """Returns the tape once the writer follows it, so that the file is never far behind."""
    limit, size = limit_of(config)
    packages = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    arguments = [packages, os.path.realpath(path), owners.this_process(), limit.name, str(size)]
    detach = [sys.executable, "-I", "-S", "-c", _DETACH]
    variables = {key: one for key, one in os.environ.items() if not key.startswith("TAPELINE_")}
    printed = subprocess.run(
        [*detach, sys.executable, "-P", "-c", _WRITE, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**variables, "OPENBLAS_NUM_THREADS": "1"},
        check=False,
    ).stdout
    if tape := tape_behind(path):
        return tape
    os.remove(path)
    last_line = os.fsdecode(printed).strip().rpartition("\n")[2]
    raise OSError(errno.ECHILD, f"Its writer did not start ({last_line})")
