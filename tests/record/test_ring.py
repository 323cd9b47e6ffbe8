"""`ring` and `max_size`."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from support import TAPELINE, cli_json, column, line_of, numbers_in, record, rows, value, wait_until

import tapeline

NUMBERED = """
    import itertools, os, sys, tapeline
    confirmed = os.open("confirmed", os.O_WRONLY | os.O_CREAT)
    with tapeline.span("job"):
        for number in itertools.count():
            with tapeline.span(f"item {number}"):  # item
                pass
            if number % 50 == 0:
                os.pwrite(confirmed, b"%12d" % number, 0)
"""


def size_of(tape):
    (file,) = Path(tape).glob("*.tapeline")
    return file.stat().st_size


def confirmed():
    return int(Path("confirmed").read_bytes() or 0) if Path("confirmed").exists() else 0


@pytest.fixture
def numbered_job(script):
    command = [TAPELINE, "run", "-q", "-o", "run.tape", "--ring", "2MB", script(NUMBERED)]
    with subprocess.Popen(command) as job:
        try:
            wait_until(lambda: confirmed() > 100_000)
            yield job
        finally:
            job.terminate()


def test_a_ring_keeps_the_latest_spans_through_kill_9(numbered_job):
    os.kill(value(tapeline.load("run.tape"), "select pid from processes"), signal.SIGKILL)
    numbered_job.wait()
    trace = tapeline.load("run.tape")
    numbers = numbers_in(trace)
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
    assert numbers[0] > 50_000
    assert numbers[-1] >= confirmed()
    assert len(numbers) > 8000
    assert size_of("run.tape") <= 2_000_000
    assert column(trace, "select code from health order by code") == ["died", "ring"]
    # The span that has been open all along keeps its name and line, and is still the parent.
    assert rows(
        trace,
        """select distinct parent.name, parent.line, parent.finished, child.line, child.thread
        from spans child join spans parent on child.parent_id = parent.id
        where child.name like 'item %'""",
    ) == [("job", 3, False, line_of("program.py", "item"), "MainThread")]


def test_a_ring_can_be_read_while_it_turns(numbered_job):
    firsts = set()
    for _ in range(5):
        trace = tapeline.load("run.tape")
        numbers = numbers_in(trace)
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        assert column(trace, "select code from health order by code") == ["live", "ring"]
        assert value(trace, "select count(*) from spans where name = '(unknown)'") == 0
        firsts.add(numbers[0])
    assert len(firsts) > 1


def test_memory_stays_bounded_when_every_span_has_a_new_name(script):
    program = script("""
        import tapeline
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = resident()
        for number in range(2_000_000):
            with tapeline.span(f"a name that is long enough to count, and new: {number}"):
                pass
        print(resident() - before, len(open("/proc/self/maps").readlines()))
    """)
    done = subprocess.run(
        [TAPELINE, "run", "-q", "-o", "run.tape", "--ring", "8MB", program],
        capture_output=True,
        check=True,
    )
    growth, mappings = map(int, done.stdout.split())
    # It levels off at 5 to 8 MB, depending on which threads happen to drop the oldest events.
    assert growth < 12_000_000
    assert mappings < 500
    assert size_of("run.tape") <= 8_000_000


def test_a_ring_remembers_old_tensors_layers_and_step_numbers(torch):
    with tapeline.profile("run.tape", ring="2MB") as recording:
        model = torch.nn.Sequential(torch.nn.Linear(50, 70), torch.nn.Linear(70, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        kept = torch.zeros(123_456, dtype=torch.uint8)  # kept
        dropped = torch.zeros(654_321, dtype=torch.uint8)
        for step in range(1000):
            tapeline.counter("step", step)
            model(torch.ones(1 + step, 50)).sum().backward()
            optimizer.step()
            dropped = None if step == 100 else dropped
    del kept
    trace = recording.trace
    assert size_of("run.tape") <= 2_000_000
    assert set(column(trace, "select code from health")) - {"slow_steps_dropped"} == {"ring"}
    alive = "select bytes, module from allocations where free_ns is null"
    assert rows(trace, f"{alive} and role = 'parameter' and line > 0 order by all") == [
        (4, "1"),
        (280, "0"),
        (280, "1"),
        (14_000, "0"),
    ]
    large = "select line from allocations where bytes in (123456, 654321)"
    assert column(trace, f"{large} and free_ns is null") == [line_of(__file__, "kept")]
    steps = rows(
        trace,
        """select step, value::int from steps join counters
        on time_ns between start_ns and start_ns + dur_ns order by step""",
    )
    in_full = column(trace, "select step from steps where in_full order by step")
    assert in_full[12] > 500
    assert in_full[12:] == list(range(in_full[12], 1000))
    assert steps == [(step, step) for step in in_full if step]  # 0 begins at its call
    assert rows(
        trace,
        """select module, count(*) from spans where name = 'aten::linear' and step > 0
        group by all order by all""",
    ) == [("0", len(steps)), ("1", len(steps))]


def test_a_thread_that_hangs_is_still_seen_after_the_ring_has_turned():
    release = threading.Event()

    def hang():
        with tapeline.span("stuck"):
            release.wait()  # hangs

    with tapeline.profile("run.tape", ring="1MB") as recording:
        thread = threading.Thread(target=hang, name="sleeper")
        thread.start()
        for number in range(100_000):
            with tapeline.span("busy", number=number % 10):
                pass
        thread.join(0.3)
        places = recording.trace.where().data
        release.set()
        thread.join()
    (place,) = [place for place in places if place["thread"] == "sleeper"]
    assert [span["name"] for span in place["inside"]] == ["stuck"]
    assert place["line"] == line_of(__file__, "hangs")


def test_threads_that_come_and_go_do_not_fill_a_ring():
    def work(number):
        for _ in range(100):
            with tapeline.span(f"item {number}"):
                pass

    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for number in range(1000):
            thread = threading.Thread(target=work, args=(number,), name=f"item {number}")
            thread.start()
            thread.join()
    trace = recording.trace
    assert column(trace, "select code from health") == ["ring"]
    assert column(trace, "select distinct name = thread from spans where kind = 'user'") == [True]
    assert numbers_in(trace)[-100:] == [999] * 100


def test_a_ring_that_its_threads_fill_says_so():
    together = threading.Barrier(100)

    def work():
        with tapeline.span("work"):
            together.wait()
        together.wait()

    with tapeline.profile("run.tape", ring="1MB") as recording:
        threads = [threading.Thread(target=work) for _ in range(100)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert "ring_too_small" in column(recording.trace, "select code from health")
    assert size_of("run.tape") <= 1_000_000


def test_max_size_keeps_the_first_spans_and_the_program_runs_on(script):
    program = script("""
        import tapeline
        for number in range(50_000):
            with tapeline.span(f"item {number}"):
                pass
        open("done", "w").close()
    """)
    trace = record("--max-size", "1.5mb", program)
    numbers = numbers_in(trace)
    assert numbers == list(range(len(numbers)))
    assert 1_400_000 < size_of("run.tape") <= 1_500_000
    assert 12_000 < len(numbers) < 20_000
    assert Path("done").exists()
    assert [row["code"] for row in cli_json("summary", "run.tape")["health"]] == ["size_limit"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ring": "lots"}, "a size such as 256MB"),
        ({"ring": "-5MB"}, "a size such as 256MB"),
        ({"ring": True}, "a size such as 256MB"),
        ({"max_size": 256}, "from 1MB"),
        ({"ring": "1GB", "max_size": "1GB"}, "Choose one"),
        ({"ring": "1GB", "lines": True}, "Choose one"),
        ({"ring": "1GB", "engine": "kineto"}, "native engine"),
        ({"steps": "soon"}, "as in 100:110"),
        ({"steps": "0:10:2"}, "neither skips"),
        ({"steps": "-5:"}, "which is the last"),
        ({"steps": "5:5"}, "no step"),
    ],
)
def test_bad_limits_are_refused(options, message):
    with pytest.raises(tapeline.Error, match=message):
        tapeline.Config(**options)
