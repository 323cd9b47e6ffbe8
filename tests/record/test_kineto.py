"""The engine that records through torch's own profiler."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import MS, TAPELINE, cli, column, line_of, record, refusal, rows, value, wait_until

import tapeline
from tapeline.record.engines import kineto, kineto_file

NO_COMPILER = {"CXX": "no-such-compiler", "TAPELINE_CACHE": "cache"}
TRAINING = """
    import time, torch, tapeline
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    torch.multiprocessing.set_start_method("fork")
    for batch in torch.utils.data.DataLoader(torch.ones(6, 4), 2, num_workers=1):
        with tapeline.span('say "é"', size=2):
            model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.05)  # pause
        tapeline.counter("loss", 1)
    print("trained")
"""


def test_it_needs_no_compiler_and_fills_the_same_tables(script):
    program = script(TRAINING)
    done = cli("run", "-q", "-o", "run.tape", "--engine=kineto", program, env=NO_COMPILER)
    assert (done.stdout, done.stderr) == ("trained\n", "")

    trace, native = tapeline.load("run.tape"), tapeline.load(record_natively(program))
    operators = """select name, shapes, phase, step, flops from spans
        where name in ('aten::addmm', 'aten::mm', 'aten::relu') order by start_ns"""
    assert rows(trace, operators) == rows(native, operators) != []
    around = """select b.name, b.args from spans a join spans b on a.parent_id = b.id
        where a.name = 'aten::linear'"""
    assert (
        value(trace, "select count(*) from spans where name like 'say%' and args->>'size' = 2") == 3
    )
    assert len(rows(trace, around)) == 3
    assert value(trace, "select count(*) from counters") == 3
    assert value(trace, "select count(module) from spans where name = 'aten::mm'") == 3
    assert value(trace, "select count(*) from allocations") > 0
    pause = f"select time_ns from lines where line = {line_of(program, 'pause')} and process = 0"
    assert value(trace, pause) > 100 * MS
    assert "aten::addmm" in str(trace.top(limit=0))
    assert "A step takes" in str(trace.summary())


def record_natively(program):
    cli("run", "-q", "-o", "native.tape", "--engine", "native", program)
    return "native.tape"


def test_an_unknown_engine_is_refused():
    assert "Choose from auto" in refusal("run", "--engine", "fast", "program.py")


def test_spans_enclose_their_operators_and_share_the_tapes_clock(torch):
    with tapeline.profile(engine="kineto", stacks=False) as recording:
        tapeline.mark("before")
        with tapeline.span("outer"):
            torch.ones(2)
        tapeline.mark("after")
    trace = recording.trace
    parent = (
        "select b.name from spans a join spans b on a.parent_id = b.id where a.name = 'aten::ones'"
    )
    assert value(trace, parent) == "outer"
    before, after = column(trace, "select time_ns from marks")
    assert (
        before - MS < value(trace, "select start_ns from spans where name = 'outer'") < after + MS
    )
    assert rows(trace, "from health") == []


def test_without_memory_it_sees_other_threads(torch):
    with tapeline.profile(engine="kineto", memory=False) as recording:
        thread = threading.Thread(target=torch.zeros, args=(2,))
        thread.start()
        thread.join()
    zeros = "select tid from spans where name = 'aten::zeros'"
    assert value(recording.trace, zeros) == thread.native_id


def test_it_gives_way_to_the_programs_own_profiler(torch):
    with tapeline.profile(engine="kineto") as recording:
        torch.ones(2)
        with torch.profiler.profile() as theirs:
            torch.zeros(2)
    assert "aten::zeros" in [event.name for event in theirs.events()]
    assert value(recording.trace, "select count(*) from spans where name = 'aten::ones'") == 1
    assert column(recording.trace, "select code from health") == ["no_operators"]


def test_a_kill_loses_the_operators_and_says_so(script):
    program = script("""
        import os, torch, tapeline
        with tapeline.span("kept"):
            torch.ones(2)
        os.kill(os.getpid(), 9)
    """)
    trace = record("--engine", "kineto", program, status=-9)
    assert column(trace, "select name from spans where kind in ('user', 'op')") == ["kept"]
    assert sorted(column(trace, "select code from health")) == ["died", "no_operators"]


def test_it_gives_way_to_the_legacy_profiler(torch):
    with (
        tapeline.profile(engine="kineto") as recording,
        torch.autograd.profiler_legacy.profile() as theirs,
    ):
        torch.zeros(2)
    assert "aten::zeros" in [event.name for event in theirs.function_events]
    assert "no_operators" in column(recording.trace, "select code from health")


def test_a_span_can_end_under_the_programs_own_profiler(torch):
    theirs = torch.profiler.profile()
    with tapeline.profile(engine="kineto") as recording:
        with tapeline.span("starting"):
            theirs.start()
        torch.zeros(2)
        theirs.stop()
    assert not [event.name for event in theirs.events() if "tapeline" in event.name]
    assert value(recording.trace, "select count(*) from spans where name = 'starting'") == 1


def test_it_leaves_the_programs_profile_hook_in_place(torch):
    def hook(*_):
        pass

    sys.setprofile(hook)
    try:
        with tapeline.profile(engine="kineto") as recording:
            torch.ones(2)
            assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert column(recording.trace, "select code from health") == ["hook_taken"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 2),
        ({"shapes": False}, 2),
        ({"stacks": False}, 2),
        ({"memory": False}, 2),
        ({"shapes": False, "stacks": False}, 5),
    ],
)
def test_tensors_can_be_swapped_and_only_steps_with_operators_count(torch, options, steps):
    model, other = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.zeros(2, 2))
    with tapeline.profile(engine="kineto", **options) as recording, torch.no_grad():
        for step in range(5):
            if step == 2:
                torch.utils.swap_tensors(model.weight, other)
            with tapeline.span("work"):
                model(torch.ones(2))
            tapeline.step()
    assert not model.weight.any()
    trace = recording.trace
    assert value(trace, "select count(*) from steps") == steps
    assert value(trace, "select count(*) from spans where name = 'aten::linear'") == steps
    assert value(trace, "select count(*) from spans where name = 'work'") == 5
    assert column(trace, "select code from health") == ["no_operators"] * (steps < 5)


def test_time_on_a_thread_that_it_cannot_see_is_not_called_python(torch):
    def work():
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            torch.ones(400, 400) @ torch.ones(400, 400)

    with tapeline.profile(engine="kineto", stacks=False) as recording:
        torch.ones(2)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    inside = f"select distinct in_operator from samples where tid = {thread.native_id}"
    assert column(recording.trace, inside) == [None]


def test_a_forked_child_gathers_no_operators(script):
    program = script("""
        import os, resource, torch
        x = torch.ones(2)
        if os.fork() == 0:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            for _ in range(200_000):
                x.neg_()
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert int(cli("run", "-q", "--engine=kineto", program).stdout) < 10_000


def test_it_refuses_to_pause(script):
    program = script("""
        import os, time
        open("ready", "w").close()
        while not os.path.exists("stop"):
            time.sleep(0.01)
    """)
    with subprocess.Popen([TAPELINE, "run", "-q", "--engine=kineto", "-o", "run.tape", program]):
        try:
            wait_until(Path("ready").exists)
            assert "cannot pause" in refusal("pause", "run.tape")
        finally:
            Path("stop").touch()
    assert "paused" not in column(tapeline.load("run.tape"), "select code from health")


PRIVATE = """
    import os, torch
    number, word = int(os.environ["NUMBER"]), os.environ["PT_PROFILER_JOB_NAME"]
    torch.autograd._add_metadata_json("note", f'"{word}"')
    with torch.profiler.record_function('a "quoted" name', word):
        torch.ones(2).add(torch.tensor(number).item())
    with torch._C._profiler._RecordFunctionFast("kernel", [number], {"option": word}):
        torch.nn.functional.conv2d(torch.ones(1, 1, 9, 9), torch.ones(1, 1, 3, 3), stride=2)
"""
SECRETS = {"NUMBER": "86420975311", "PT_PROFILER_JOB_NAME": "sesame"}


def leaks(*folders):
    files = [
        file for folder in folders for file in Path(folder).rglob("*") if not file.is_symlink()
    ]
    data = b"".join(file.read_bytes() for file in files if file.is_file())
    return [secret for secret in SECRETS.values() if secret.encode() in data]


def test_its_file_is_private_and_holds_no_values(script):
    trace = record("--engine=kineto", script(PRIVATE), env=SECRETS, umask=0)
    assert leaks("run.tape") == []
    (file,) = Path("run.tape").glob("*-kineto")
    assert file.stat().st_mode & 0o777 == 0o600
    assert json.loads(file.read_text())["traceEvents"]
    assert column(trace, "select name from spans where kind = 'user'") == ['a "quoted" name']
    assert value(trace, "select flops from spans where name = 'aten::convolution'") == 2 * 16 * 9


def test_a_kill_after_torch_has_written_leaves_no_values(script):
    kill = """
    export = torch.profiler.profile.export_chrome_trace
    torch.profiler.profile.export_chrome_trace = lambda *a: (export(*a), os.kill(os.getpid(), 9))
    """
    Path("temporary").mkdir()
    settings = SECRETS | {"TMPDIR": os.path.abspath("temporary")}
    record("--engine=kineto", script(PRIVATE + kill), env=settings, status=-9)
    assert leaks("run.tape", "temporary") == []


@pytest.mark.parametrize("fault", ["no room", "No space"])
def test_a_file_that_does_not_fit_leaves_nothing_and_says_so(torch, monkeypatch, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "no room":
        monkeypatch.setattr(kineto._native, "reserve_room", lambda *_: False)
    else:
        monkeypatch.setattr(kineto_file.os, "replace", fail)
    with tapeline.profile("run.tape", engine="kineto") as recording:
        torch.ones(2)
    assert [file.suffix for file in Path("run.tape").iterdir()] == [".tapeline"]
    assert fault in value(recording.trace, "select message from health")
