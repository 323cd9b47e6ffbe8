"""`tapeline run` leaves the program alone, and loses nothing however it ends."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    NAP,
    TAPELINE,
    cli,
    codes,
    column,
    execute,
    record,
    refusal,
    rows,
    value,
    wait_until,
)

import tapeline

REPORT = """
    import json, os, signal, sys, __main__
    print(json.dumps({
        "argv": sys.argv, "path": sys.path, "name": __name__, "file": __main__.__file__,
        "stdin": sys.stdin.read(), "torch": "torch" in sys.modules,
        "descriptors": sorted(os.listdir("/dev/fd")),
        "signals": [str(signal.getsignal(n)) for n in signal.valid_signals()],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "site": getattr(sys.modules.get("sitecustomize"), "MINE", None),
    }))
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "program", [["program.py"], ["-m", "program"], ["--", sys.executable, "program.py"]]
)
def test_the_program_sees_what_it_would_without_tapeline(script, program):
    script(REPORT)
    script("MINE = 'my own'", "site/sitecustomize.py")
    arguments = ["-o", "--force", "--", "two words", "--help"]
    options = {"input": "typed", "env": {"PYTHONPATH": "site"}, "status": 7}
    plain = program[1:] if program[0] == "--" else [sys.executable, *program]
    expected = execute(*plain, *arguments, **options)
    found = cli("run", "-o", "run.tape", *program, *arguments, **options)
    assert json.loads(found.stdout) == json.loads(expected.stdout)
    assert json.loads(found.stdout)["site"] == "my own"
    assert "program" in found.stderr
    assert "ran for" in found.stderr


def test_a_traceback_is_the_programs_own(script):
    program = script("raise KeyError('mine')")
    expected = execute(sys.executable, program, status=1).stderr
    assert cli("run", "-q", "-o", "run.tape", program, status=1).stderr == expected


DOOMED = """
    import ctypes, os, signal, sys, time, tapeline
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for number in range(3000):
        with tapeline.span("finished"):
            pass
    tapeline.push("open")
    tapeline.push("open within")
    time.sleep(0.05)
    tapeline.mark("last")
"""


@pytest.mark.parametrize(
    ("ending", "status", "complete"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, False),
        ("os._exit(3)", 3, False),
        ("ctypes.string_at(0)", -signal.SIGSEGV, False),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, True),
    ],
)
def test_any_ending_keeps_every_finished_span(script, ending, status, complete):
    trace = record(script(f"{DOOMED}    {ending}"), status=status)
    counts = (
        "select name, finished, count(*) from spans where kind = 'user' group by all order by 1"
    )
    assert rows(trace, counts) == [
        ("finished", True, 3000),
        ("open", False, 1),
        ("open within", False, 1),
    ]
    last = value(trace, "select time_ns from marks")
    assert value(trace, "select min(start_ns + dur_ns) from spans where not finished") >= last
    assert value(trace, "select complete from processes") is complete
    assert column(trace, "select code from health") == ([] if complete else ["died"])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_exactly_once(script, send, number):
    program = script(f"""
        import pathlib, signal, sys, time
        received = []
        signal.signal({number:d}, lambda *_: received.append(1))
        pathlib.Path("ready").touch()
        while not received:
            time.sleep(0.01)
        time.sleep(0.4)
        sys.exit(40 + len(received))
    """)
    command = [TAPELINE, "run", program]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE) as running:
        wait_until(Path("ready").exists)
        send(running.pid, number)
        assert b"ran for" in running.stderr.read()
    assert running.returncode == 41


def test_every_python_process_is_recorded(script):
    program = script("""
        import multiprocessing, os, subprocess, sys, warnings, tapeline

        def work(name):
            with tapeline.span(name):
                pass

        if __name__ == "__main__":
            warnings.simplefilter("always")
            with tapeline.span("parent"):
                if os.fork() == 0:
                    work("bare fork")
                    sys.exit()
                os.wait()
                for method in ("fork", "spawn", "forkserver"):
                    context = multiprocessing.get_context(method)
                    child = context.Process(target=work, args=(method,))
                    child.start()
                    child.join()
                subprocess.run([sys.executable, "-c", "import program; program.work('command')"])
    """)
    done = cli("run", "-q", "-o", "run.tape", program)
    assert done.stderr == ""
    found = rows(
        tapeline.load("run.tape"),
        """select s.name, pid, complete and finished and tid = pid
        from spans s join processes using (process) where kind = 'user' order by s.start_ns""",
    )
    names, pids, whole = zip(*found, strict=True)
    assert names == ("parent", "bare fork", "fork", "spawn", "forkserver", "command")
    assert len(set(pids)) == 6
    assert all(whole)


def test_a_pools_dismissed_workers_are_no_problem(script):
    trace = record(
        script("""
            import multiprocessing, subprocess, time
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(time.sleep, [0.05] * 2)
            subprocess.run(["true"], preexec_fn=lambda: time.sleep(0.02))
        """)
    )
    assert value(trace, "select count(*) from processes") == 4
    assert rows(trace, "from health") == []


def test_a_program_may_make_recordings_of_its_own(script):
    trace = record(
        script("""
            import tapeline
            tapeline.mark("before")
            tapeline.pop()
            tapeline.counter("loss", [1, 2])
            with tapeline.profile("own.tape"):
                tapeline.mark("inside")
            tapeline.mark("after")
        """)
    )
    assert column(trace, "select name from marks") == ["before", "after"]
    assert codes(trace) == ["bad_counter", "own_recording", "unmatched_pop"]
    assert column(tapeline.load("own.tape"), "select name from marks") == ["inside"]


def test_paths_are_checked_before_the_program_starts(script):
    program = script("open('ran', 'a').write('x')")
    assert "Can't open trace file /proc/run.tape" in refusal("run", "-o", "/proc/run.tape", program)
    cli("run", "-q", "-o", "run.tape", program)
    assert "--force" in refusal("run", "-o", "run.tape", program)
    assert "Choose one" in refusal("run", "-o", "run.tape", "--force", "--append", program)
    assert "no script" in refusal("run", "-o", "run.tape", "--force", "missing.py")
    assert "no such command" in refusal("run", "--", "no-such-command")
    assert "nothing to run" in refusal("run")
    assert Path("ran").read_text() == "x"
    cli("run", "-q", "-o", "run.tape", "--append", program)
    assert value(tapeline.load("run.tape"), "select count(*) from processes") == 2


def test_each_run_gets_a_new_name(script):
    for _ in range(2):
        assert "recorded to program-" in cli("run", "-q", script("pass")).stderr
    assert len(list(Path().glob("program-*.tape"))) == 2


def test_a_command_without_python_is_said_to_be_so():
    assert "nothing was recorded" in cli("run", "--", "sh", "-c", "exit 5", status=5).stderr
    assert os.listdir() == []


def test_a_python_that_cannot_load_tapeline_runs_on_and_is_reported(script):
    script("raise ImportError('built for another Python')", "broken/tapeline.py")
    # An editable install is found before any path, and -S would skip the bootstrap altogether.
    execute(sys.executable, "-m", "venv", "--without-pip", "other")
    child = "PYTHONPATH=$PYTHONPATH:broken other/bin/python -c 'print(1)'"
    done = cli("run", "-o", "run.tape", "--", "sh", "-c", f"{child}; {sys.executable} -c pass")
    assert done.stdout == "1\n"
    assert "built for another Python" in value(
        tapeline.load("run.tape"), "select message from health"
    )


BUSY = """
    import tapeline
    for _ in range(100_000):
        with tapeline.span("work"):
            pass
    print("done", tapeline.is_recording())
"""


def test_a_file_size_limit_stops_the_recording_and_not_the_program(script):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))"
    trace = record(script(f"    {limit}{BUSY}"))
    assert "File too large" in value(trace, "select message from health")


def test_a_deleted_tape_stops_the_recording_and_not_the_program(script):
    done = cli(
        "run", "-o", "run.tape", script(f"    import shutil; shutil.rmtree('run.tape'){BUSY}")
    )
    assert done.stdout == "done False\n"
    assert "stopped early" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_tape_holds_no_environment_variable_or_argument(script):
    record(script(f"import time; {NAP}"), "--token=hunter2", env={"SECRET": "hunter2"})
    (file,) = Path("run.tape").iterdir()
    assert NAP.encode() in file.read_bytes()
    assert b"hunter2" not in file.read_bytes()
    record("--no-source", "program.py")
    assert b"time.sleep" not in next(Path("run.tape").iterdir()).read_bytes()
