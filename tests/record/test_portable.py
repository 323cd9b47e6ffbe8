"""The package without its native part, as on macOS and Windows, which these tests imitate."""

import functools
import json
import re
from pathlib import Path

import mounts
import pytest
from support import (
    MS,
    ROOT,
    TESTS,
    bytes_in,
    codes,
    column,
    execute,
    installed,
    line_of,
    numbers_in,
    rows,
    value,
)

import tapeline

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
        import asyncio, sys, threading, time, tapeline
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


def test_the_bound_keeps_the_latest_events_and_workers(portable, script, mount):
    tape = mount(mounts.small_disk(20_000_000)) / "run.tape"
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
    workers = column(trace, "select distinct args.n::int from marks order by 1")
    dropped = value(trace, "select count from health where code = 'processes_dropped'")
    assert workers == list(range(dropped, 12))
