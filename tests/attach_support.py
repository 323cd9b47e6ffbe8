"""Jobs that were started without tapeline, for `tapeline attach`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from support import TAPELINE, wait_until

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
# A thread answers each line of Python that the test sends. The rest of the job never waits for it.
_PRELUDE = """\
import json, os, sys, threading, time
def _serve():
    for line in iter(lambda: os.read(0, 4096), b""):
        os.write(1, json.dumps(eval(line, globals())).encode() + b"\\n")
    globals()["going"] = False
def ready():
    threading.Thread(target=_serve, daemon=True).start()
going = True
"""


@contextlib.contextmanager
def started(*command, env=None, **options):
    """In a group of its own, of which nothing outlives the block."""
    environment = {**os.environ, **(env or {})}
    with subprocess.Popen(
        list(map(str, command)), text=True, env=environment, process_group=0, **PIPES, **options
    ) as process:
        try:
            yield process
        except BaseException as error:
            _end_group(process)
            with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
                error.add_note(f"{command} said: {process.communicate(timeout=5)[1]}")
            raise
        _end_group(process)


def _end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def job(text, launcher=(sys.executable,), status=0, **options):
    """The text calls `ready()`, and works while `going`. It must end well, and print nothing."""
    Path("job.py").write_text(_PRELUDE + textwrap.dedent(text))
    with started(*launcher, Path("job.py").absolute(), **options) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or '"ended"')

        process.ask = ask
        assert ask("1") == 1, process.stderr.read()
        yield process
        printed = process.communicate(timeout=120)
        assert (process.returncode, *printed) == (status, "", ""), printed


def has_files(tape, count=1):
    return len(list(Path(tape).glob("*.tapeline"))) >= count


@contextlib.contextmanager
def attaching(process, *arguments, tape="run.tape"):
    """The command, once the job records."""
    with started(TAPELINE, "attach", process.pid, "-o", tape, *arguments) as command:
        wait_until(lambda: command.poll() is not None or process.ask(IS_SET_UP))
        assert command.poll() is None, command.communicate()
        yield command


_SESSION = "getattr(sys.modules.get('tapeline.record.session'), '_current', None)"
IS_SET_UP = f"bool({_SESSION})"
