"""Faults, repeated. `make stress` runs the whole counts, and CI a slice of each.

A full disk, a deleted tape and a file-size limit are in test_run.py; deep nesting and a huge name
in test_annotations.py.
"""

import array
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS, cli, column, execute, rows, value, wait_until

import tapeline
from tapeline.record.engines import shim

PROGRAMS = TESTS / "stress"
IS_WHOLE = bool(os.environ.get("STRESS"))
pytestmark = [pytest.mark.stress, pytest.mark.timeout(3600 if IS_WHOLE else 600)]


def times(whole, sliced):
    return whole if IS_WHOLE else sliced


def test_a_kill_at_any_moment_keeps_every_confirmed_span(torch):
    count = times(200, 12)
    execute(sys.executable, PROGRAMS / "kills.py", count)
    confirmed_in_all = 0
    for number in range(count):
        confirmed = array.array("q", Path(f"{number}.confirmed").read_bytes())
        confirmed_in_all += sum(confirmed)
        # Before the first file has its header, there is no recording yet.
        if not any(file.stat().st_size for file in Path().glob(f"{number}.tape/*")):
            assert not any(confirmed)
            continue
        trace = tapeline.load(f"{number}.tape")
        codes = set(column(trace, "select code from health"))
        assert codes <= {"died", "ring", "cut_short", "torn_sample"}
        found = dict(
            rows(
                trace,
                """select name[8:]::int, list(args.number::int order by start_ns) from spans
                where name like 'writer %' and finished group by 1""",
            )
        )
        for writer, finished in enumerate(confirmed):
            numbers = found.get(writer, [])
            first = (numbers or [finished])[0] if "ring" in codes else 0
            assert numbers in (list(range(first, finished)), list(range(first, finished + 1)))
        assert value(trace, "select count(*) from spans where name = '(unknown)'") == 0
        assert str(trace.where())
    assert confirmed_in_all > 1000


@pytest.mark.parametrize(
    ("what", "count"),
    [
        ("threads", times(10_000, 1000)),
        ("forks", times(1000, 40)),
        ("cycles", times(1000, 60)),
        ("pauses", times(300, 8)),
    ],
)
def test_nothing_crashes_hangs_or_grows(torch, what, count):
    done = execute(sys.executable, PROGRAMS / "churn.py", what, count)
    assert done.stderr == ""
    growth = json.loads(done.stdout)
    # Busy threads hold a few chunks and fill their caches, whatever the count.
    assert growth["bytes"] < 24 << 20
    assert growth["mappings"] < 25
    assert growth["descriptors"] <= 1
    assert growth["threads"] <= 2
    trace = tapeline.load("run.tape")
    assert value(trace, "select count(*) from spans where name = 'brief' and finished") == count
    assert set(column(trace, "select code from health")) <= {"paused", "died", "torn_sample"}


def test_daemon_threads_may_record_while_the_interpreter_shuts_down(torch, script):
    # Each child exits as a program does. torch itself aborts when a thread comes back from an
    # operator during shutdown, so these stay inside one, or in tapeline's own code.
    program = script(f"""
        import itertools, os, sys, threading, time, torch, tapeline
        def annotate():
            for number in itertools.count():
                with tapeline.span(f"item {{number}}", number=number):
                    tapeline.mark("mark")
        def stay_in_an_operator():
            torch.from_file("pipe", size=1)  # which nobody opens for writing
        os.mkfifo("pipe")
        torch.set_num_threads(1)
        for number in range({times(50, 4)}):
            if not (pid := os.fork()):
                threading.Thread(target=annotate, daemon=True).start()
                threading.Thread(target=stay_in_an_operator, daemon=True).start()
                time.sleep(0.1 + 0.003 * number)
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    """)
    done = cli("run", "-q", "-o", "run.tape", program, env={"PYTHONWARNINGS": "ignore"})
    assert (set(done.stdout.split()), done.stderr) == ({"7"}, "")
    trace = tapeline.load("run.tape")
    assert column(trace, "select distinct complete from processes") == [True]
    assert column(trace, "select distinct finished from spans where name like '%from_file'") == [
        False
    ]


def test_eight_processes_build_the_shim_at_once_and_one_is_killed(torch, script):
    real, built = shim.find_compiler(), Path("real.so")
    built.write_bytes(shim.ensure_built(shim.find_torch()).code)
    # The first compiler hangs with half its output written. The slice copies instead of compiling.
    compiler = script(
        f"""
        import os, shutil, sys, time
        output = sys.argv[sys.argv.index("-o") + 1]
        with open("compilers", "a") as log:
            print(os.getppid(), os.getpid(), file=log)
        if len(open("compilers").readlines()) == 1:
            open(output, "w").write("half")
            time.sleep(600)
        if {IS_WHOLE}:
            os.execvp({real[0]!r}, {real!r} + sys.argv[1:])
        shutil.copy({str(built)!r}, output)
        """,
        "compiler.py",
    )
    build = "from tapeline.record.engines.shim import *; print(ensure_built(find_torch()).path)"
    settings = {"TAPELINE_CACHE": "cache", "CXX": shlex.join([sys.executable, compiler])}
    builders = [
        subprocess.Popen(
            [sys.executable, "-c", build], env=os.environ | settings, stdout=subprocess.PIPE
        )
        for _ in range(8)
    ]
    wait_until(lambda: list(Path().glob("cache/*.partial")))
    builder, first_compiler = map(int, Path("compilers").read_text().split())
    os.kill(builder, 9)
    try:
        outputs = [one.communicate()[0].strip() for one in builders]
    finally:
        os.kill(first_compiler, 9)
    assert sorted(one.returncode for one in builders) == [-9] + [0] * 7
    assert len(Path("compilers").read_text().splitlines()) == 2
    (library,) = set(outputs) - {b""}
    assert Path(os.fsdecode(library)).read_bytes().startswith(b"\x7fELF")
    assert not list(Path().glob("cache/*.partial"))
