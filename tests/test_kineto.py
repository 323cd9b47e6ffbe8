"""The engine that records through torch's own profiler."""

import threading

import pytest
from support import MS, cli, column, line_of, record, refusal, rows, value

import tapeline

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


def test_without_a_compiler_auto_falls_back_and_fills_the_same_tables(script):
    program = script(TRAINING)
    done = cli("run", "-q", "-o", "run.tape", program, env=NO_COMPILER)
    assert done.stdout == "trained\n"
    (notice,) = done.stderr.splitlines()
    assert "torch's own profiler" in notice
    assert "needs a C++ compiler" in notice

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
    assert value(trace, pause) == pytest.approx(150 * MS, rel=0.3)
    assert "aten::addmm" in str(trace.top(limit=0))
    assert "A step takes" in str(trace.summary())


def record_natively(program):
    cli("run", "-q", "-o", "native.tape", "--engine", "native", program)
    return "native.tape"


def test_without_a_compiler_the_native_engine_is_refused(script):
    assert "needs a C++ compiler" in refusal(
        "run", "--engine=native", script("pass"), env=NO_COMPILER
    )
    assert "needs a C++ compiler" in cli("doctor", env=NO_COMPILER, status=1).stdout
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
