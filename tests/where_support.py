"""Jobs that hang until the test is over, and what `where` says of them."""

import contextlib
import os
import signal
import subprocess
import time

from support import cli_json

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def running(*command, env=(), **options):
    """Ends it with all that it has started, also in sessions of their own."""
    from tapeline.readers.running.processes import family_of

    environment = {**os.environ, **dict(env)}
    with subprocess.Popen(list(map(str, command)), env=environment, **options) as job:
        try:
            yield job
        finally:
            kill(one.pid for one in family_of(job.pid) if job.poll() is None)


def kill(pids):
    pids = list(pids)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def once(condition, *arguments, seconds=120):
    """The rows of `where`, as soon as the condition holds of them."""
    deadline = time.monotonic() + seconds
    while not ((rows := cli_json("where", *arguments)) and condition(rows)):
        assert time.monotonic() < deadline, rows
        time.sleep(0.2)
    return rows


def says(code):
    return lambda rows: rows[0]["verdict"]["code"] == code


def by_thread(rows):
    return {row["thread"]: row for row in rows if not row["is_coroutine"]}
