"""The sampler, the collector, and the exact modes. None of this needs torch, but one test."""

import asyncio
import ctypes
import gc
import itertools
import platform
import re
import sys
import threading
import time
import types

import pytest
from support import MS, cli, column, execute, line_of, record, rows, value

import tapeline


def here(marker):
    return line_of(__file__, marker)


def spin(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


@pytest.mark.alone
def test_running_is_told_from_waiting_on_every_thread():
    def sleeper():
        time.sleep(0.8)  # sleeps

    with tapeline.profile() as recording:
        thread = threading.Thread(target=sleeper)
        thread.start()
        spin(0.5)  # spins
        thread.join()  # joins
    trace = recording.trace
    seconds = "select sum(weight_ns) / 1e9 from samples where state = '{}' and function like '%{}'"
    assert value(trace, seconds.format("running", "spin")) == pytest.approx(0.5, abs=0.08)
    assert value(trace, seconds.format("waiting", "sleeper")) == pytest.approx(0.8, abs=0.08)
    time_of = dict(rows(trace, f"select line, time_ns / 1e9 from lines where file = '{__file__}'"))
    assert time_of[here("spins")] == pytest.approx(0.5, abs=0.08)
    assert time_of[here("joins")] == pytest.approx(0.3, abs=0.08)


@pytest.mark.alone
def test_samples_are_not_drawn_toward_operators(torch):
    x = torch.ones(64)

    def python():
        total = 0
        for number in range(4000):
            total += number * number

    def operators():
        for _ in range(40):
            x.exp()

    true_python = 0.0
    with tapeline.profile() as recording:
        start = time.perf_counter()
        while (before := time.perf_counter()) < start + 10:
            python()
            true_python += time.perf_counter() - before
            operators()
    sampled = (
        "select sum(weight_ns) filter (function like '%.python') / sum(weight_ns) from samples "
        f"where tid = {threading.get_native_id()}"
    )
    assert 0.3 < true_python / 10 < 0.9
    assert value(recording.trace, sampled) == pytest.approx(true_python / 10, abs=0.05)


LINUX = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@pytest.mark.alone
@pytest.mark.skipif(LINUX < (6, 12), reason="the sampler cannot ask for a short turn")
def test_samples_are_not_drawn_toward_waits_on_a_single_core(script):
    program = script("""
        import os, time, tapeline

        def burst():
            start = time.perf_counter()
            while (now := time.perf_counter()) < start + 0.001:
                pass
            return now - start

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with tapeline.profile("run.tape"):
            busy, deadline = 0, time.perf_counter() + 4
            while time.perf_counter() < deadline:
                busy += burst()
                time.sleep(0.0002)
        print(busy / 4)
    """)
    true_share = float(execute(sys.executable, program).stdout)
    sampled = "select sum(weight_ns) filter (function = 'burst') / sum(weight_ns) from samples"
    assert value(tapeline.load("run.tape"), sampled) == pytest.approx(true_share, abs=0.25)


def test_sampling_interrupts_no_system_call():
    with tapeline.profile() as recording:
        assert ctypes.CDLL(None).usleep(200_000) == 0
    assert value(recording.trace, "select sum(weight_ns) from samples") > 150 * MS


def test_sampling_survives_code_and_threads_that_come_and_go():
    def churn(number):
        exec(
            compile(
                f"def f{number}(n): return n and f{number}(n - 1)\n"
                f"for _ in range(20): f{number}(200)",
                f"made{number}",
                "exec",
            ),
            {},
        )

    # Samples come by the clock, so a fixed amount of work would get few on a quick machine.
    with tapeline.profile() as recording:
        numbers, deadline = itertools.count(), time.perf_counter() + 4
        while time.perf_counter() < deadline:
            thread = threading.Thread(target=churn, args=(next(numbers),))
            thread.start()
            thread.join()
    found = rows(recording.trace, "select file, function from samples where file like 'made%'")
    assert len(found) > 10
    assert all(function in ("<module>", "f" + file[4:]) for file, function in found)


def test_text_that_takes_the_memory_of_dead_code_is_not_taken_for_its_name():
    def link(rest):
        return rest[0](rest[1:]) if rest else sum(range(5000))

    def stay(_):
        time.sleep(0.3)

    def made(number):
        code = link.__code__.replace(co_filename=f"made{number:9}", co_qualname=f"name{number:9}")
        return types.FunctionType(code, globals())

    with tapeline.profile() as recording:
        # The others often die sooner than they can be read.
        link([*map(made, range(40)), stay])
        deadline = time.perf_counter() + 3
        while time.perf_counter() < deadline:
            link([made(number) for number in range(40)])
            private = [f"keep{number:9}" for number in range(200)]
            sum(range(20_000))
            del private
    names = {(frame.file, frame.function) for frame in recording.trace._events.frames[1:]}
    made_up = {(file, function) for file, function in names if not file.startswith(("/", "<"))}
    assert made_up == {(f"made{number:9}", f"name{number:9}") for number in range(40)}


def test_a_stack_that_is_overwritten_while_it_is_read_keeps_its_callers(script):
    program = script("""
        import time

        def inner():
            for _ in range(5): pass
        def middle(): inner()
        def outer(): middle()
        def wide():
            # Its locals lie where the frame of `middle` was, and end before that of `inner`.
            for _ in range(5): pass
            return
            a = b = c = d = e = f = g = 0

        deadline = time.perf_counter() + 2
        while time.perf_counter() < deadline:
            for _ in range(100): outer(); wide()
    """)
    events = record(program)._events
    innermost = (events.frames[stack] for stack in events.samples.stack)
    has_caller = [bool(frame.caller) for frame in innermost if frame.function == "inner"]
    assert has_caller
    # Other races lose a caller in a few samples of a million.
    assert has_caller.count(False) <= 1


def test_a_garbage_collection_is_a_span():
    with tapeline.profile() as recording:
        gc.collect()  # collects
    assert ("gc generation 2", here("collects")) in rows(
        recording.trace, "select name, line from spans where kind = 'gc' and finished"
    )


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)  # fib


def test_calls_counts_python_and_c_functions_on_old_and_new_threads():
    go = threading.Event()

    def work():
        go.wait()
        fib(5)

    async def task():
        await asyncio.sleep(0)
        fib(1)

    early = threading.Thread(target=work, name="early")
    early.start()
    with tapeline.profile(calls=True) as recording:
        late = threading.Thread(target=work, name="late")
        late.start()
        go.set()
        early.join()
        late.join()
        fib(10)
        asyncio.run(task())
        with tapeline.span("mine"), pytest.raises(ValueError, match="not in list"):
            [].index(time.sleep(0.01))
    assert (sys.getprofile(), threading.getprofile()) == (None, None)
    trace = recording.trace
    counts = (
        "select thread, count(*) from spans where name = 'fib' and finished group by 1 order by 1"
    )
    assert rows(trace, counts) == [("MainThread", 177 + 1), ("early", 15), ("late", 15)]
    inside = "select name from spans where parent_id = (select id from spans where name = 'mine')"
    assert {"time.sleep", "list.index"} <= set(column(trace, inside))
    assert value(trace, "select count(*) from spans where not finished") == 0
    assert value(trace, "select dur_ns from spans where name = 'time.sleep'") >= 10 * MS
    row = next(row for row in trace.top().data if row["name"] == "fib")
    assert row["total_ns"] == pytest.approx(row["self_ns"], rel=0.5)


def counted(limit):
    def odd_numbers():
        for number in range(limit):
            if number % 2:
                yield number

    total = 0
    for number in odd_numbers():
        try:
            total += 1 // (number % 3)
        except ZeroDivisionError:
            continue
    time.sleep(0.02)  # counted sleep
    return total + fib(6)


def test_hits_equal_line_profilers():
    import line_profiler

    theirs = line_profiler.LineProfiler(counted, fib)
    theirs.runcall(counted, 50)
    expected = {
        line: hits for found in theirs.get_stats().timings.values() for line, hits, _ in found
    }
    with tapeline.profile(lines=True) as recording:
        counted(50)
    assert sys.gettrace() is None
    trace = recording.trace
    found = dict(rows(trace, "select line, hits from lines where function in ('counted', 'fib')"))
    assert found == expected
    assert (
        value(trace, "select hits from lines where function like '%odd%' order by line limit 1")
        == 51
    )
    assert (
        value(trace, f"select time_ns from lines where line = {here('counted sleep')}") >= 20 * MS
    )
    # Recursion counts its time once.
    times = dict(rows(trace, "select line, time_ns from lines"))
    assert times[here("fib")] < times[here("counted sleep") + 1]


def test_line_counts_survive_a_kill_and_follow_a_fork(script):
    program = script("""
        import os
        child = os.fork()
        for _ in range(100):
            pass  # body
        if child:
            os.wait()
        os.kill(os.getpid(), 9)
    """)
    trace = record("--lines", program, status=-9)
    assert column(trace, f"select hits from lines where line = {line_of(program, 'body')}") == [
        100,
        100,
    ]
    assert "hits" in cli("lines", "run.tape").stdout


def test_another_tracer_is_left_in_place():
    def theirs(*_):
        return None

    sys.settrace(theirs)
    try:
        with tapeline.profile(lines=True) as recording:
            pass
        with pytest.raises(tapeline.Error, match="traced already"):
            tapeline.LineProfile().enable()
        assert sys.gettrace() is theirs
    finally:
        sys.settrace(None)
    assert column(recording.trace, "select code from health") == ["hook_taken"]


def test_line_profile_accumulates_over_sections():
    profile = tapeline.LineProfile()
    profile.enable()
    fib(5)
    with pytest.raises(tapeline.Error, match="inside a section"):
        profile.dump_stats()
    profile.disable()
    fib(10)
    with profile:
        counted(0)
    assert (sys.gettrace(), threading.gettrace()) == (None, None)
    stats = {function.name: function for function in profile.dump_stats()}
    assert stats["fib"].lines[here("fib")].count == 15 + 25
    assert stats["fib"].source.startswith("def fib(n):\n")
    assert stats["counted"].lines[here("counted sleep")].duration_ns >= 20 * MS
    assert "time.sleep(0.02)" in str(profile.dump_stats())


@pytest.mark.filterwarnings("ignore")
def test_line_profile_counts_torchscript_instructions(torch):
    @torch.jit.script
    def scripted(n: int):
        total = 0
        for number in range(n):
            total += number  # scripted body
        return total

    def instructions(n):
        # Unrolling would change the number of instructions from one call to the next.
        with tapeline.LineProfile() as profile, torch.jit.optimized_execution(False):
            scripted(n)
        (function,) = [found for found in profile.dump_stats() if found.counts == "instructions"]
        assert (function.name, "instructions" in str(function)) == ("scripted", True)
        shown = next(row for row in str(function).split("\n") if "# scripted body" in row)
        assert shown.split()[0] == str(here("scripted body"))
        return function.lines[here("scripted body")].count

    assert instructions(200) == 2 * instructions(100) > 0
