"""What happens to a tape, to its process or to the machine harms neither program nor recording."""

import os
import platform
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import (
    MS,
    TAPELINE,
    TESTS,
    cli,
    codes,
    column,
    driven,
    execute,
    numbers_in,
    record,
    refusal,
    rows,
    value,
    wait_until,
)

import tapeline
from tapeline import _native
from tapeline.record.invocation import Invocation, invocation


def process_file():
    (file,) = Path("run.tape").glob("*.tapeline")
    return file


@pytest.mark.parametrize("becomes", ["empty", "half", "an older copy", "noise"])
def test_a_file_that_is_changed_ends_the_recording_and_is_left_as_it_is(becomes):
    with driven("-o", "run.tape") as job:
        job.ask("[tapeline.push(name) for name in 'abc']")
        older = process_file().read_bytes()
        job.ask("items(20_000)")
        content = {"empty": b"", "an older copy": older, "noise": b"\xa5" * 3_000_000}.get(becomes)
        if content is None:
            os.truncate(process_file(), len(older))
        else:
            process_file().write_bytes(content)
        size = process_file().stat().st_size
        job.ask("[(tapeline.pop(), items(20_000)) for name in 'abc']")
        assert job.ask("tapeline.is_recording()") is False
    assert job.returncode == 0
    assert "truncated or overwritten" in job.errors
    assert process_file().stat().st_size == size


def test_a_later_handler_gets_the_programs_bus_errors_and_not_the_tapes():
    with driven("-o", "run.tape") as job:
        job.ask("!import faulthandler, mmap; faulthandler.enable(); items(1)")
        time.sleep(1)
        process_file().write_bytes(b"")
        assert job.ask("items(20_000)") == 20_000
        job.ask("!own = open('own', 'w+b'); own.truncate(4096); view = mmap.mmap(own.fileno(), 0)")
        assert job.ask("(own.truncate(0), view[0])") == "ended"
    assert job.returncode == -signal.SIGBUS
    assert job.errors.count("Fatal Python error: Bus error") == 1


def test_a_bus_signal_that_is_sent_still_ends_the_program():
    record("-c", "import os; os.kill(os.getpid(), 7); os._exit(0)", status=-signal.SIGBUS)


def threads_open_to_bus_errors(pid):
    masks = [
        int(status.read_text().partition("SigBlk:")[2].split()[0], 16)
        for status in Path(f"/proc/{pid}/task").glob("*/status")
    ]
    return sum(not mask >> (signal.SIGBUS - 1) & 1 for mask in masks)


def test_a_bus_signal_that_the_program_blocks_waits_for_it_and_the_guard_returns():
    with driven("-o", "run.tape") as job:
        job.ask("!import os, signal; bus = {signal.SIGBUS}")
        job.ask("!signal.pthread_sigmask(signal.SIG_BLOCK, bus)")
        pid, file = job.ask("os.getpid()"), process_file()
        wait_until(lambda: threads_open_to_bus_errors(pid) == 3)  # keeper, sampler and watcher
        os.kill(pid, signal.SIGBUS)
        wait_until(lambda: threads_open_to_bus_errors(pid) == 0)
        wait_until(lambda: job.ask("list(signal.sigpending())"))
        job.ask("os.waitpid(os.fork() or os._exit(0), 0)")  # starts tapeline's threads anew
        assert job.ask("list(signal.sigpending())") == [signal.SIGBUS]
        assert job.ask("signal.sigwaitinfo(bus).si_pid") == os.getpid()
        wait_until(lambda: threads_open_to_bus_errors(pid) == 3)
        file.write_bytes(b"")
        wait_until(lambda: job.ask("tapeline.is_recording()") is not True)
    assert job.returncode == 0


@pytest.mark.parametrize("options", [(), ("--ring", "16MB")])
def test_a_program_that_runs_out_of_descriptors_loses_no_span(options):
    with driven("-o", "run.tape", *options) as job:
        job.ask("!import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))")
        job.ask("items(30_000)")
        job.ask("resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))")
        last = job.ask("items(30_000)")
    trace = tapeline.load("run.tape")
    assert numbers_in(trace) == list(range(last + 1))
    assert codes(trace) == []


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="these share no extension modules")
def test_a_subinterpreter_leaves_the_recording_alone(script):
    program = script("""
        import _xxsubinterpreters as interpreters, tapeline
        other = interpreters.create()
        interpreters.run_string(other, "import tapeline; tapeline.mark('inside')")
        interpreters.destroy(other)
        tapeline.mark("after", text="needs the main interpreter's helpers")
    """)
    trace = record(program)
    assert column(trace, "select name from marks order by time_ns") == ["after"]
    assert codes(trace) == ["subinterpreter"]


def test_an_exec_is_no_death_and_one_that_fails_ends_nothing(script):
    program = script("""
        import os, sys, tapeline
        if sys.argv[1:]:
            tapeline.mark("second")
            os.execlp("sh", "sh", "-c", "exit 4")
        try:
            os.execvp("no-such-program", ["it"])
        except FileNotFoundError:
            tapeline.mark("first")
        os.execv(sys.executable, [sys.executable, sys.argv[0], "again"])
    """)
    trace = record(program, status=4)
    assert rows(trace, "select process, name from marks") == [(0, "first"), (1, "second")]
    assert column(trace, "select complete from processes") == [True, True]
    assert codes(trace) == []


def test_a_tape_is_its_owners_alone():
    before = os.umask(0)
    try:
        with driven("-o", "run.tape") as job:
            job.ask("worker('child', 1)")
            cli("pause", "run.tape")
            modes = {stat.S_IMODE(file.stat().st_mode) for file in Path("run.tape").iterdir()}
        cli("run", "-q", "-c", "pass")
    finally:
        os.umask(before)
    assert modes == {0o600}
    assert [stat.S_IMODE(tape.stat().st_mode) for tape in Path().glob("*.tape")] == [0o700] * 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-m job --token x", Invocation(module="job")),
        ("-uBmjob.train x", Invocation(module="job.train")),
        ("-X importtime -Wignore -W error dir/train.py -m x", Invocation(script="dir/train.py")),
        ("--check-hash-based-pycs never -Oc pass x", Invocation(command="pass")),
        ("-- -odd.py x", Invocation(script="-odd.py")),
        ("- x", Invocation()),
        ("-i", Invocation()),
    ],
)
def test_the_program_is_told_from_its_arguments(monkeypatch, words, expected):
    monkeypatch.setattr(sys, "orig_argv", ["python", *words.split()])
    assert invocation() == expected


@pytest.mark.parametrize("rest", [[], list("abcdefgh")])
@pytest.mark.parametrize("way", ["-m", "-c"])
def test_a_program_that_changes_its_arguments_is_not_named_by_one(script, way, rest):
    text = f"import sys, tapeline; sys.argv[1:] = {rest}; tapeline.start('run.tape')"
    script(text, "job/__main__.py")
    execute(sys.executable, way, "job" if way == "-m" else text, "--token", "made-up")
    name = value(tapeline.load("run.tape"), "select name from processes")
    assert name == ("job" if way == "-m" else "python")
    assert b"made-up" not in process_file().read_bytes()


def test_a_tape_that_is_being_written_is_not_replaced():
    with driven("-o", "run.tape") as job:
        assert "A running job" in refusal("run", "--force", "-o", "run.tape", "-c", "pass")
        with pytest.raises(tapeline.Error, match="A running job"):
            tapeline.start("run.tape", force=True)
        job.ask("items(3)")
    assert numbers_in(tapeline.load("run.tape")) == [0, 1, 2]
    assert os.listdir("run.tape") == [process_file().name]


def test_a_tape_is_taken_before_its_first_python_starts():
    command = [TAPELINE, "run", "-q", "-o", "run.tape", "--", "sh", "-c", "touch staging; read x"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as first:
        wait_until(Path("staging").exists)
        assert "A running job" in refusal("run", "-o", "run.tape", "-c", "pass")
        first.kill()
    cli("run", "-q", "-o", "run.tape", "-c", "pass")


def test_of_jobs_that_start_at_once_only_one_gets_the_tape():
    command = [TAPELINE, "run", "-q", "-o", "run.tape", "-c", "pass"]
    jobs = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(4)]
    assert sorted(job.wait() for job in jobs) == [0, 2, 2, 2]
    assert value(tapeline.load("run.tape"), "select count(*) from processes") == 1


@pytest.fixture(scope="module")
def moving_clocks(tmp_path_factory):
    library = tmp_path_factory.mktemp("clocks") / "moving_clocks.so"
    source = TESTS / "native" / "moving_clocks.cpp"
    execute("c++", "-shared", "-fPIC", source, "-o", library)
    return ["--", "env", f"LD_PRELOAD={library}", sys.executable]


SHIFT = """
    import ctypes, os, sys, time, tapeline
    def shift(clock, amount):
        ctypes.c_int64.in_dll(ctypes.CDLL(None), clock).value = amount
"""


def test_a_step_of_the_wall_clock_misplaces_no_process(script, moving_clocks):
    program = script(f"""{SHIFT}
    shift("wall_shift_seconds", -3600)
    with tapeline.span("parent"):
        if not os.fork():
            tapeline.mark("child")
            sys.exit()
        os.wait()
    """)
    trace = record(*moving_clocks, program)
    assert value(
        trace,
        """select time_ns between start_ns and start_ns + dur_ns
        from spans, marks where spans.name = 'parent'""",
    )
    before, after = column(trace, "select epoch_ns from processes order by process")
    assert before - after == pytest.approx(3600e9, abs=10 * MS)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not _native.USES_CPU_COUNTER, reason="needs the CPU's counter"
)
@pytest.mark.alone
@pytest.mark.parametrize("ticks", [-(1 << 43), 1 << 43])
def test_a_sleep_of_the_machine_is_left_out(script, moving_clocks, ticks):
    program = script(f"""{SHIFT}
    for number in range(6):
        with tapeline.span("work"):
            before = time.monotonic_ns()
            time.sleep(0.05)
            shift("counter_shift", {ticks} * (number >= 3))
            time.sleep(0.05)
            took = time.monotonic_ns() - before
        tapeline.counter("took", took)
    """)
    trace = record(*moving_clocks, program, env={"EMULATE_COUNTER": "1"})
    found = column(trace, "select dur_ns from spans where name = 'work' order by start_ns")
    truth = column(trace, "select value from counters order by time_ns")
    assert len(found) == 6
    assert found == pytest.approx(truth, abs=20 * MS)
    assert rows(trace, "select code, count from health") == [("clock_jumped", 1)]


def test_the_variable_joins_a_job_and_not_a_stranger():
    asked = {"launcher": [sys.executable], "env": os.environ | {"TAPELINE_TRACE": "run.tape"}}
    with driven(**asked), driven(**asked) as sibling, driven(**asked, process_group=0) as stranger:
        assert sibling.ask("tapeline.is_recording()")
        assert not stranger.ask("tapeline.is_recording()")
    assert "A running job is recording" in stranger.errors
    assert value(tapeline.load("run.tape"), "select count(*) from processes") == 2


def test_a_program_can_replace_its_own_tape_while_its_workers_live_on(script):
    program = script("""
        import os, tapeline
        ended, tell = os.pipe()
        for round in range(3):
            with tapeline.profile("run.tape", force=True):
                ready, say = os.pipe()
                if not os.fork():
                    os.write(say, b".")
                    os.close(tell)
                    os.read(ended, 1)
                    os._exit(0)
                os.read(ready, 1)
                tapeline.mark(str(round))
    """)
    execute(sys.executable, program)
    assert column(tapeline.load("run.tape"), "select name from marks") == ["2"]
