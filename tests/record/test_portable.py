"""The package without its native part, as on macOS and Windows, which these tests imitate."""

import functools
import json
import os
import re
import signal
from pathlib import Path

import mounts
import pytest
from point_support import points
from stream_support import assert_as_the_tape, keeping_the_tape, phases_of
from support import (
    MS,
    ROOT,
    TESTS,
    bytes_in,
    codes,
    column,
    driven,
    execute,
    installed,
    line_of,
    numbers_in,
    rows,
    value,
    wait_until,
)

import tapeline
from tapeline.events.kinds import Kind
from tapeline.schema.file_header import Header
from tapeline.schema.layout import FileState

# What Python lacks on each. torch's Linux build needs the rest of what Windows lacks.
IMITATION = """
import os, signal, sys
del os.sched_getaffinity, signal.sigtimedwait, signal.sigwaitinfo
if os.environ.get("AS_WINDOWS"):
    import subprocess, numpy
    del os.uname, os.fork, os.register_at_fork, os.getuid, os.sysconf, os.pread, os.pwrite
    del signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
    del signal.SIGCHLD, signal.SIGKILL, signal.pthread_sigmask, signal.sigwait
    sys.modules["fcntl"] = sys.modules["resource"] = None
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """An installation that had no compiler."""
    env = tmp_path_factory.mktemp("portable")
    packages = installed(env, TAPELINE_NO_NATIVE="1", CXX="false")
    assert not list(packages.rglob("*.so"))
    assert "py3-none-any" in next(packages.glob("tapeline-*/WHEEL")).read_text()
    (packages / "imitation.py").write_text(IMITATION)
    (packages / "imitation.pth").write_text("import imitation")
    return env


@pytest.fixture
def portable(environment):
    return functools.partial(execute, environment / "bin/tapeline")


def test_the_annotation_tests_pass_with_this_recorder_too(environment):
    tests = TESTS / "record" / "test_annotations.py"
    options = ("-q", "-p", "no:cacheprovider", "-m", "not alone")
    done = execute(environment / "bin/python", "-m", "pytest", *options, tests)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 15


def test_every_leaves_the_other_steps_without_spans(portable, script):
    program = script("""
        import tapeline
        for step in range(6):
            with tapeline.span(f"item {step}"):
                pass
            tapeline.step()
    """)
    portable("run", "-q", "--every", "3", "-o", "run.tape", program)
    trace = tapeline.load("run.tape")
    assert column(trace, "select in_full from steps order by step") == [1, 1, 0, 1, 0, 0]
    assert numbers_in(trace) == [0, 1, 3]


def test_source_is_masked_and_is_what_ran(portable, script):
    script("import tapeline\ndef work():\n    with tapeline.span('a'): pass\n", "model.py")
    program = script("""
        import pathlib, model, tapeline
        with tapeline.span("edit"):
            pathlib.Path("model.py").write_text("\\n\\nimport os")
        model.work(); password = "made-up"
    """)
    portable("run", "-q", "-o", "run.tape", program)
    data = b"".join(file.read_bytes() for file in Path("run.tape").iterdir())
    assert b'model.work(); password = "***"' in data
    assert b"made-up" not in data
    message = value(tapeline.load("run.tape"), "select message from health where code like 'sou%'")
    assert message.startswith("No source is shown for model.py: the text is not")


def test_source_is_checked_quietly_in_a_program_that_has_not_imported_warnings(portable, script):
    program = script("""
        import os, sys, tapeline
        assert "warnings" not in sys.modules and sys is not 1
        os.utime(__file__)
        tapeline.mark("after a change")
    """)
    assert portable("run", "-q", "-o", "run.tape", program).stderr.count("SyntaxWarning") == 1
    assert any(b"os.utime" in file.read_bytes() for file in Path("run.tape").iterdir())


def test_a_spawned_process_records_for_as_long_as_its_parent(environment, script):
    program = script("""
        import multiprocessing, time, tapeline
        def wait_for_the_end():
            while tapeline.is_recording():
                time.sleep(0.01)
        if __name__ == "__main__":
            with tapeline.profile("run.tape"):
                pool = multiprocessing.get_context("spawn").Pool(1)
                assert pool.apply(tapeline.is_recording)
            pool.apply_async(wait_for_the_end).get(60)
            pool.terminate()
    """)
    assert execute(environment / "bin/python", program).stderr == ""
    assert column(tapeline.load("run.tape"), "select complete from processes") == [True, True]


def test_batches_and_items_are_recorded(portable, script):
    program = script("""
        import torch, tapeline
        model = torch.nn.Linear(4, 4).eval()
        for size in (2, 3):
            model(torch.ones(size, 4))
            tapeline.step(items=10 * size)
    """)
    portable("run", "-q", "-o", "run.tape", program)
    events, batches = points("run.tape", Kind.BATCH)
    described = [events.labels[label][1:4] for label in batches.label]
    assert described == [("eval", f"[[{size},4]]", '["float32"]') for size in (2, 3)]
    assert batches.value.tolist() == [2, 3]
    assert points("run.tape", Kind.STEP)[1].value.tolist() == [20, 30]


def test_operators_come_from_torchs_profiler(portable, script):
    program = script("""
        import torch, tapeline
        def forward(model, size):
            return model(torch.ones(size, 4)).sum()
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for size in range(1, 6):
            with tapeline.span("work", size=size):
                forward(model, size).backward()
            optimizer.step()
    """)
    done = portable("run", "--engine=kineto", "--steps", "1:4", "-o", "run.tape", program)
    assert "A step takes" in done.stderr
    assert "def forward(model, size):" in portable("lines", "run.tape").stdout
    trace = tapeline.load("run.tape")
    assert rows(
        trace,
        """select op.step, op.shapes->>'$[0][0]', work.args.size::int, op.function
        from spans op join spans work on work.name = 'work' and work.step = op.step
        where op.name = 'aten::linear' order by 1""",
    ) == [(step, str(step + 1), step + 1, "forward") for step in (1, 2, 3)]
    assert column(trace, "select code from health") == ["no_sampler"]


def test_by_default_steps_and_phases_are_recorded_without_torchs_profiler(portable, script):
    program = script("""
        import time, torch
        model = torch.nn.Linear(4, 4)
        model.register_forward_hook(lambda *_: time.sleep(0.02))
        model.bias.register_hook(lambda _: time.sleep(0.03))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            assert not torch.autograd._profiler_enabled()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    """)
    assert "--engine kineto" in portable("run", "-q", "-o", "run.tape", program).stderr
    parts = "select forward_ns >= 20e6, backward_ns >= 30e6, optimizer_ns > 0 from steps"
    assert rows(tapeline.load("run.tape"), parts) == [(True, True, True)] * 3


def test_annotations_are_recorded_and_every_verb_reads_them(portable, script):
    program = script("""
        import asyncio, gc, sys, threading, time, tapeline
        gc.disable()  # a collection would be one more child
        @tapeline.span("task")
        async def task():
            with tapeline.span("inner"):
                await asyncio.sleep(0.02)
        async def tasks():
            await asyncio.gather(task(), task())
        asyncio.run(tasks())
        for number in range(3):
            with tapeline.span("outer", number=number):  # outer
                tapeline.push("sleep")
                time.sleep(0.02)
                tapeline.pop()
            tapeline.counter("loss", number / 2)
            tapeline.step()
        threading.Thread(target=tapeline.mark, args=("\\N{SNOWMAN}",), name="other").start()
        tapeline.push("left open")
        sys.exit(3)
    """)
    windows = {"env": {"AS_WINDOWS": "1"}}
    portable("run", "-q", "-o", "run.tape", program, status=3, **windows)
    trace = tapeline.load("run.tape")
    assert rows(
        trace,
        """select parent.name, child.name, count(distinct parent.id), count(*),
            min(child.dur_ns) >= 20e6, bool_and(parent.self_ns = parent.dur_ns - child.dur_ns)
        from spans child join spans parent on child.parent_id = parent.id
        where child.kind = 'user' group by 1, 2 order by 1""",
    ) == [("outer", "sleep", 3, 3, True, True), ("task", "inner", 2, 2, True, True)]
    assert rows(trace, "select args.number::int, line, step from spans where name = 'outer'") == [
        (number, line_of(program, "outer"), number) for number in range(3)
    ]
    assert column(trace, "select name from spans where not finished") == ["left open"]
    assert column(trace, "select value from counters order by time_ns") == [0, 0.5, 1]
    assert column(trace, "select name from marks") == ["\N{SNOWMAN}"]
    assert value(trace, "select min(dur_ns) from steps") >= 20 * MS
    (member,) = json.loads(portable("watch", "run.tape", "--json", **windows).stdout)["members"]
    assert member["pace"]["count"] == 3
    for verb in ("summary", "where", "lines"):
        shown = portable(verb, "run.tape", "--json", **windows).stdout
        assert json.loads(shown) == getattr(trace, verb)().data


def test_other_machines_traces_are_read(portable, shared):
    for path in (ROOT / "tests/data/format-1.tape", shared / "traces/hta/a100_triton.json"):
        shown = portable("top", path, "--json", env={"AS_WINDOWS": "1"}).stdout
        assert json.loads(shown) == tapeline.load(path).top().data


@pytest.mark.parametrize(
    "option", ["--ring=9MB", "--paused", "--calls", "--lines", "--nvtx", "--engine=native"]
)
def test_what_needs_the_native_recorder_is_refused(portable, script, option):
    (message,) = portable("run", option, script("print()"), status=2).stderr.splitlines()
    assert "Linux" in message


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_bound_keeps_the_latest_events_and_workers(portable, script, mount, is_remote):
    disk = mount(mounts.small_disk(20_000_000))
    tape = (mount(mounts.remote(folder=disk))[0] if is_remote else disk) / "run.tape"
    program = script("""
        import subprocess, sys, tapeline
        worker = "import tapeline; [tapeline.mark('worker', n={}) for _ in range(8000)]"
        for number in range(12):
            subprocess.run([sys.executable, "-c", worker.format(number)])
        with tapeline.span("outer"):
            for number in range(50_000):
                with tapeline.span(f"item {number}"):
                    pass
    """)
    portable("run", "-q", "-o", tape, program)
    assert bytes_in(tape) <= 2_000_000
    trace = tapeline.load(tape)
    numbers = numbers_in(trace)
    assert numbers == list(range(numbers[0], 50_000))
    assert 2000 < len(numbers) < 25_000
    assert column(trace, "select name from spans where parent_id is null and kind = 'user'") == [
        "outer"
    ]
    assert codes(trace) == ["no_sampler", "processes_dropped", "ring"]
    assert "keeps nothing of the steps" in value(
        trace, "select message from health where code = 'ring'"
    )
    workers = column(trace, "select distinct args.n::int from marks order by 1")
    dropped = value(trace, "select count from health where code = 'processes_dropped'")
    assert workers == list(range(dropped, 12))


@pytest.fixture
def job_on(environment):
    def start(folder, *options):
        launcher = (environment / "bin/tapeline", "run", "-q")
        return driven("-o", folder / "run.tape", *options, launcher=launcher)

    return start


def losses(trace):
    return rows(trace, "select code, count from health where code != 'no_sampler'")


def test_on_a_local_disk_a_kill_loses_no_finished_span(job_on, mount):
    folder = mount(mounts.small_disk(20_000_000))
    with job_on(folder) as job:
        job.ask("items(100), os.kill(os.getpid(), 9)")
    trace = tapeline.load(folder / "run.tape")
    assert numbers_in(trace) == list(range(100))
    assert "spans are kept" in value(trace, "select message from health where code = 'died'")


def test_on_a_server_events_arrive_by_themselves_and_a_kill_is_owned_up_to(job_on, mount):
    folder, _ = mount(mounts.remote("--direct-io"))
    with job_on(folder) as job:
        last = job.ask("items(3000)")
        wait_until(lambda: last in numbers_in(tapeline.load(folder / "run.tape")))
        job.ask("items(3000), os.kill(os.getpid(), 9)")
    trace = tapeline.load(folder / "run.tape")
    numbers = numbers_in(trace)
    assert numbers == list(range(max(len(numbers), 3000)))
    assert "may not have reached" in value(trace, "select message from health where code = 'died'")


def test_the_program_and_its_forks_go_on_while_the_server_hangs(job_on, mount):
    folder, server = mount(mounts.remote())
    (folder / "model.py").write_text("import tapeline\ndef work(): tapeline.mark('model')\n")
    with job_on(folder, "--steps", "1:2") as job:
        job.ask(f"!import sys; sys.path.append({str(folder.absolute())!r}); import model")
        job.ask("!ready, tell = os.pipe()")
        server.send_signal(signal.SIGSTOP)
        last = job.ask("tapeline.step(), model.work(), items(5000)")[2]
        child = "(tapeline.mark('child'), os.write(tell, b'.'), os._exit(0))"
        assert job.ask(f"len(os.read(ready, 1)) if os.fork() else {child}") == 1
        assert not job.ask("tapeline.step() or tapeline.is_recording()")
        server.send_signal(signal.SIGCONT)
        job.ask("os.wait()")
    trace = tapeline.load(folder / "run.tape")
    assert numbers_in(trace) == list(range(last + 1))
    assert column(trace, "select name from marks order by 1") == ["child", "model"]
    assert any(b"def work()" in file.read_bytes() for file in (folder / "run.tape").iterdir())
    assert "stalled" not in codes(trace)


def test_a_long_hang_leaves_a_gap_that_is_counted(job_on, mount):
    folder, server = mount(mounts.remote())
    with job_on(folder) as job:
        job.ask("tapeline.step(), tapeline.push('cut')")
        server.send_signal(signal.SIGSTOP)
        job.ask("items(3000, padding=50_000), tapeline.pop()")
        assert not job.ask("tapeline.is_recording()")
        server.send_signal(signal.SIGCONT)
        wait_until(lambda: job.ask("tapeline.is_recording()"))
        last = job.ask("tapeline.step(), items(10), tapeline.step()")[1]
    trace = tapeline.load(folder / "run.tape")
    numbers = numbers_in(trace)
    assert numbers == [*range(len(numbers) - 10), *range(last - 9, last + 1)]
    assert 1300 < len(numbers) < 2000  # 64 MiB of them
    assert losses(trace) == [("stalled", 1)]
    assert column(trace, "select name from spans where not finished") == ["cut"]
    assert column(trace, "select step from steps") == [0, 2]


def test_the_end_gives_up_on_a_server_that_never_answers(environment, mount):
    folder, server = mount(mounts.remote())
    with driven(launcher=[environment / "bin/python"]) as job:
        job.ask(f"!tapeline.start({str(folder / 'run.tape')!r}); items(10)")
        job.ask("!tapeline.record.portable.writer._PATIENCE_SECONDS = 0.2")
        server.send_signal(signal.SIGSTOP)
        assert job.ask("tapeline.stop() and 'returned'") == "returned"
        server.send_signal(signal.SIGCONT)
    assert "its filesystem stopped answering" in job.errors


@pytest.mark.parametrize("leave", ["os.execv('/bin/true', ['true'])", "os._exit(0)"])
def test_leaving_without_exit_handlers_loses_no_finished_span(job_on, mount, leave):
    folder, _ = mount(mounts.remote("--flush-ms", "20"))
    with job_on(folder) as job:
        job.ask(f"items(500), {leave}")
    trace = tapeline.load(folder / "run.tape")
    assert numbers_in(trace) == list(range(500))
    assert losses(trace) == [("died", 1)] * ("_exit" in leave)


@pytest.mark.parametrize("is_remote", [False, True])
def test_handlers_finalizers_and_threads_record_at_once(portable, script, mount, is_remote):
    tape = (mount(mounts.remote())[0] if is_remote else Path()) / "run.tape"
    program = script("""
        import gc, signal, threading, tapeline
        handled = []
        def handle(*_):
            handled.append(tapeline.mark("signal"))
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        class Cycle:
            def __init__(self): self.me = self
            def __del__(self): tapeline.mark("finalizer")
        def work():
            for _ in range(2000):
                with tapeline.span("work"):
                    Cycle()
        signal.signal(signal.SIGALRM, handle)
        handle()
        other = threading.Thread(target=work)
        other.start(), work(), other.join()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        gc.collect()
        print(len(handled), threading.active_count())
    """)
    handled, threads = map(int, portable("run", "-q", "-o", tape, program).stdout.split())
    trace = tapeline.load(tape)
    assert threads == 1
    assert rows(trace, "select name, count(*) from marks group by 1 order by 1") == [
        ("finalizer", 4000),
        ("signal", handled),
    ]
    assert value(trace, "select count(*) from spans where name = 'work'") == 4000
    assert losses(trace) == []


def test_a_signal_handler_can_stop_the_recording_in_the_middle_of_a_write(environment, script):
    program = script("""
        import signal, tapeline
        signal.signal(signal.SIGALRM, lambda *_: tapeline.stop())
        for number in range(100):
            tapeline.start(f"{number}.tape", stacks=False, source=False)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while tapeline.is_recording():
                tapeline.mark("busy")
    """)
    assert execute(environment / "bin/python", program).stderr == ""
    files = Path().glob("*.tape/*.tapeline")
    assert [Header.unpack(file.read_bytes()).state for file in files] == [FileState.STOPPED] * 100


def test_a_signal_that_the_program_waits_for_is_not_taken_by_the_keeper(job_on, mount):
    with job_on(mount(mounts.remote())[0]) as job:
        job.ask("!import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])")
        job.ask("os.kill(os.getpid(), signal.SIGTERM)")
        assert job.ask("signal.sigwait([signal.SIGTERM])") == signal.SIGTERM


def test_where_python_warns_of_threads_a_fork_finds_none_of_tapelines(job_on, mount):
    folder, _ = mount(mounts.remote())
    with job_on(folder) as job:
        job.ask("!from tapeline.record import hidden_thread, portable")
        job.ask("!portable.keeper.FORK_WARNS_OF_THREADS = True")
        job.ask("!hidden_thread._SECONDS_BEFORE_FORK = 60; import gc; gc.disable()")
        threads = "len(os.listdir('/proc/self/task'))"
        assert job.ask(threads) == 2
        assert job.ask(f"tapeline.record.session._before_fork() or {threads}") == 1
        assert job.ask(f"tapeline.record.session._after_fork_in_parent() or {threads}") == 1
        last = job.ask("items(10)")
        wait_until(lambda: last in numbers_in(tapeline.load(folder / "run.tape")))


@pytest.mark.parametrize("system", ["macOS", "Windows"])
def test_json_is_streamed_with_its_open_spans(system, environment):
    variables = {**os.environ, "TAPELINE_TRACE": "t.json", "AS_WINDOWS": "1" * (system != "macOS")}
    with keeping_the_tape(), driven(launcher=[environment / "bin/python"], env=variables) as job:
        job.ask("!tapeline.push('outer'); items(300); tapeline.step()")
        wait_until(lambda: phases_of("outer") == ["B"])
        job.ask("tapeline.pop()")
    assert (job.errors, phases_of("outer"), phases_of("TRACE_END")) == ("", ["B", "E"], ["i"])
    assert numbers_in(assert_as_the_tape()) == list(range(300))


def test_a_kill_keeps_the_open_spans_and_their_names_also_past_the_bound(environment, mount):
    tape = Path(mount(mounts.small_disk("16m")), "run.tape")
    with driven("-o", tape, launcher=[environment / "bin/tapeline", "run", "-q"]) as job:
        job.ask("!tapeline.push('outer'); items(20_000); tapeline.push('inner'); items(1)")
        os.kill(job.ask("os.getpid()"), signal.SIGKILL)
    trace = tapeline.load(tape)
    assert codes(trace) == ["died", "no_sampler", "ring"]
    opened = "select name from spans where not finished order by start_ns"
    assert column(trace, opened) == ["outer", "inner"]
    inner = "select dur_ns - self_ns from spans where name = 'inner'"
    assert value(trace, inner) == value(trace, "select dur_ns from spans where name = 'item 20000'")
