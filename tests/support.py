"""Helpers that tests share."""

import contextlib
import io
import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from unittest import mock

import pytest

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
MS = 1_000_000
MIB = 1 << 20
# A line that is sure to be sampled. On a busy machine the sampler can be a tenth of a second late.
NAP = "time.sleep(0.5)"
TAPELINE = str(Path(sys.executable).with_name("tapeline"))


def execute(*command, env=None, status=0, **options):
    """Run a command, and check its exit status unless `status` is None."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def installed(folder, **settings):
    """A new environment with its own build of tapeline, and this one's other packages."""
    execute(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [sysconfig.get_path("platlib"), str(Path(pytest.__file__).parents[1])]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    execute(folder / "bin/python", "-m", "pip", "install", *options, ROOT, env=settings)
    return packages


def cli(*arguments, **options):
    return execute(TAPELINE, *arguments, **options)


def verb(*arguments, status=0):
    """As `cli`, in this process, which saves the second that a new one takes to start."""
    from tapeline.cli.main import main

    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["tapeline", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    printed = (stream.buffer.getvalue().decode() for stream in (out, err))
    done = subprocess.CompletedProcess(arguments, ended.value.code, *printed)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def cli_json(*arguments):
    return json.loads(verb(*arguments, "--json").stdout)


def refusal(*arguments, **options):
    """The one line with which the command turns down bad input."""
    done = (cli if options or arguments[0] == "run" else verb)(*arguments, status=2, **options)
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr


def record(*arguments, **options):
    """`tapeline run` into run.tape, and the trace."""
    import tapeline

    cli("run", "-q", "--force", "-o", "run.tape", *arguments, **options)
    return tapeline.load("run.tape")


def rows(trace, query):
    return trace.sql(query).fetchall()


def column(trace, query):
    return [value for (value,) in rows(trace, query)]


def value(trace, query):
    (found,) = column(trace, query)
    return found


def line_of(file, marker):
    """The number of the one line that ends in `# marker`."""
    lines = Path(file).read_text().split("\n")
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return number


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def perfetto(shared, file, *queries):
    """Each query's rows from the real Perfetto, which must report no import error."""
    done = execute(sys.executable, shared / "tools" / "perfetto-sql", file, *queries, "--errors")
    return [json.loads(line) for line in done.stdout.splitlines()[: len(queries)]]


def codes(trace):
    return column(trace, "select distinct code from health order by code")


def numbers_in(trace):
    """Of the spans named "item N"."""
    return column(
        trace, "select name[6:]::int from spans where name like 'item %' order by start_ns"
    )


def bytes_in(folder):
    total = 0
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            total += entry.stat().st_size
    return total


@contextlib.contextmanager
def driven(*arguments, launcher=(TAPELINE, "run", "-q"), **options):
    """A job that runs each line of Python that it is sent, and answers with the line's value."""
    program = TESTS / "data" / "driven.py"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*launcher, *map(str, arguments), program]
    with subprocess.Popen(command, text=True, **pipes, **options) as job:

        def ask(line):
            print(line, file=job.stdin, flush=True)
            return json.loads(job.stdout.readline() or '"ended"')

        job.ask = ask
        try:
            assert ask("1") == 1
            yield job
        except BaseException:
            job.kill()
            raise
        job.errors = job.communicate(timeout=120)[1]
