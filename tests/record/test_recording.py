"""Starting and stopping from Python, and what is refused."""

import os
import sys
import threading
from pathlib import Path

import pytest
from support import column, execute, rows, value

import tapeline


def names(trace):
    return column(trace, "select name from spans where kind = 'user' order by start_ns")


def record_one(path, name, **options):
    with tapeline.profile(path, **options) as recording, tapeline.span(name):
        pass
    return recording


def test_config_round_trips_and_refuses_nonsense():
    config = tapeline.Config(memory=False, calls=True)
    assert tapeline.Config.from_dict(config.to_dict()) == config
    assert tapeline.profile(config=config, calls=False).config == tapeline.Config(memory=False)
    with pytest.raises(tapeline.Error, match=r"no option 'shape'.*shapes"):
        tapeline.profile(shape=True)
    with pytest.raises(tapeline.Error, match="True or False"):
        tapeline.Config(memory="no")


def test_misuse_gets_a_clear_message_and_harms_no_recording():
    with pytest.raises(tapeline.Error, match="no recording to stop"):
        tapeline.stop()
    record_one("kept.tape", "kept")
    with tapeline.profile("first.tape") as recording:
        with pytest.raises(tapeline.Error, match=r"already recording to .*first\.tape"):
            tapeline.start("kept.tape", force=True)
        with pytest.raises(tapeline.Error, match="no push"):
            tapeline.pop()
        with tapeline.span("still on"):
            pass
    assert names(recording.trace) == ["still on"]
    assert names(tapeline.load("kept.tape")) == ["kept"]


def test_a_recording_is_replaced_or_joined_only_when_asked():
    record_one("run.tape", "first")
    with pytest.raises(tapeline.Error, match="already holds a recording"):
        tapeline.start("run.tape")
    assert names(record_one("run.tape", "second", append=True).trace) == ["first", "second"]
    Path("run.tape/notes.txt").write_text("mine")
    assert names(record_one("run.tape", "third", force=True).trace) == ["third"]
    assert Path("run.tape/notes.txt").read_text() == "mine"


def test_force_never_takes_what_is_not_a_tape():
    Path("work").mkdir()
    Path("work/model.pt").write_text("weights")
    for path in ("work", "work/model.pt"):
        with pytest.raises(tapeline.Error, match="Choose"):
            tapeline.start(path, force=True)
    assert os.listdir("work") == ["model.pt"]


def test_many_starts_and_stops_leak_no_mapping_descriptor_or_thread():
    def held():
        tapes = Path("/proc/self/maps").read_text().count(".tapeline")
        return tapes, len(os.listdir("/proc/self/fd"))

    before = held()
    for number in range(50):
        recording = record_one(f"{number}.tape", f"span {number}", memory=False)
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert names(recording.trace) == ["span 49"]
    threads = Path("/proc/self/task").glob("*/comm")
    assert "tapeline\n" not in [thread.read_text() for thread in threads]


def test_short_lived_threads_share_room_and_keep_their_names():
    def work():
        with tapeline.span(threading.current_thread().name):
            pass

    with tapeline.profile("run.tape", sample=False, source=False) as recording:
        for number in range(500):
            thread = threading.Thread(target=work, name=f"thread {number}")
            thread.start()
            thread.join()
    assert value(recording.trace, "select count(*) from spans where name = thread") == 500
    assert sum(file.stat().st_size for file in Path("run.tape").iterdir()) < 500 * 4096


def test_a_tape_can_be_read_while_it_is_written():
    stop = threading.Event()

    def work():
        while not stop.wait(0.0001):
            with tapeline.span("outer"):
                for _ in range(20):
                    with tapeline.span("inner"):
                        pass

    with tapeline.profile(sample=False) as recording, tapeline.span("open"):
        thread = threading.Thread(target=work)
        thread.start()
        try:
            traces = [recording.trace for _ in range(20)]
        finally:
            stop.set()
            thread.join()
    counts = [value(trace, "select count(*) from spans") for trace in traces[::4]]
    assert counts == sorted(counts)
    assert counts[-1] > counts[0]
    trace = traces[-1]
    assert rows(trace, "select finished from spans where name = 'open'") == [(False,)]
    assert value(trace, "select count(*) from spans where name = '(unknown)'") == 0
    assert column(trace, "select code from health") == ["live"]
    assert column(recording.trace, "select complete from processes") == [True]


def test_recording_loads_only_the_standard_library():
    program = """
import sys
before = set(sys.modules)
import tapeline
with tapeline.profile("run.tape"), tapeline.span("x"):
    pass
print(sorted({n.split(".")[0] for n in set(sys.modules) - before} - sys.stdlib_module_names))"""
    assert execute(sys.executable, "-c", program).stdout == "['tapeline']\n"


def test_the_environment_variable_records_a_program_that_imports_tapeline():
    command = (sys.executable, "-c", "import tapeline; tapeline.mark('hello')")
    execute(*command, env={"TAPELINE_TRACE": "env.tape"})
    again = execute(*command, env={"TAPELINE_TRACE": "env.tape"})
    assert "already holds a recording" in again.stderr
    assert column(tapeline.load("env.tape"), "select name from marks") == ["hello"]


def test_a_forked_child_stops_when_its_parent_does(script):
    program = script("""
        import os, tapeline
        tapeline.start("run.tape")
        stopped, tell = os.pipe()
        if os.fork() == 0:
            os.read(stopped, 1)
            for _ in range(100_000):
                tapeline.mark("late")
            os._exit(tapeline.is_recording())
        tapeline.stop()
        os.write(tell, b"x")
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    execute(sys.executable, program)
    assert value(tapeline.load("run.tape"), "select count(*) from marks") < 1000


@pytest.mark.parametrize(
    "before",
    [
        "pass",
        "os.register_at_fork(after_in_parent=lambda: [abs(n) for n in range(100)])",
        "import numpy",  # whose OpenBLAS ends its threads within the fork
    ],
)
def test_a_fork_warns_of_threads_only_if_it_does_without_tapeline(script, before):
    program = script(f"""
        import os, sys, warnings, tapeline
        if sys.argv[1:]:
            tapeline.start("run.tape")
        {before}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(20):
                os.waitpid(os.fork() or os._exit(0), 0)
        print(len(caught))
    """)
    alone = execute(sys.executable, program).stdout
    assert execute(sys.executable, program, "recorded").stdout == alone


@pytest.mark.parametrize("call", ["fork_and_wait()", "other.start(); other.join()"])
def test_a_parent_that_waits_straight_after_a_fork_has_tapelines_threads_back(script, call):
    program = script(f"""
        import os, time, tapeline
        from threading import Thread

        def threads_of(pid):
            return len(os.listdir(f"/proc/{{pid}}/task"))

        def leave_when_parent_has(threads):
            deadline = time.monotonic() + 60
            while threads_of(os.getppid()) < threads and time.monotonic() < deadline:
                time.sleep(0.01)
            os._exit(threads_of(os.getppid()) < threads)

        def fork_and_wait():
            threads = threads_of("self")
            print(os.waitpid(os.fork() or leave_when_parent_has(threads), 0)[1])

        tapeline.start("run.tape")
        os.register_at_fork(after_in_parent=lambda: None)
        other = Thread(target=fork_and_wait)
        {call}
    """)
    assert execute(sys.executable, program).stdout == "0\n"
