"""The recorder's estimate of its own cost, and what the summary makes of it."""

import struct
import time

import pytest
from export_support import made, span
from support import record

import tapeline
from tapeline.events import Frame, Label, Process
from tapeline.schema.file_header import Header
from tapeline.schema.layout import FILE_HEADER, Origin, RecorderTask

US = 1000


def costing(each_ns):
    """Line 1 has an operator of 1,000 µs with 600 brief ones inside; line 2 one of 800 µs."""
    spans = [span(Label("op", "many"), 0, 1000 * US, stack=1)]
    spans += [span(Label("op", "brief"), n * US, n * US + 100, 0, stack=1) for n in range(600)]
    spans += [span(Label("op", "one"), 1100 * US, 1900 * US, stack=2)]
    return made(
        spans,
        processes=[Process(0, pid=10, end_ns=2000 * US, event_costs_ns={"operator": each_ns})],
        frames=[Frame(0, "/train.py", "main", line, Origin.USER) for line in (1, 2)],
    )


def test_rankings_go_by_the_programs_own_time_and_the_tables_by_the_measured():
    trace = costing(600)
    lines = [(row["line"], row["self_ns"]) for row in trace.top("line").data]
    assert lines == [(2, 800 * US), (1, 640 * US)]
    operators = [(row["name"], row["self_ns"], row["total_ns"]) for row in trace.top().data]
    assert operators[:2] == [("one", 800 * US, 800 * US), ("many", 580 * US, 640 * US)]
    measured = trace.sql("select line, self_ns from lines order by line").fetchall()
    assert measured == [(1, 1000 * US), (2, 800 * US)]

    summary = trace.summary()
    assert [row["line"] for row in summary.data["lines"]] == [2, 1]
    overhead = summary.data["overhead"]
    assert (overhead["ns"], overhead["of_ns"]) == (602 * 600, 2000 * US)
    assert overhead["events"] == [{"event": "operator", "count": 602, "each_ns": 600}]
    assert [(one["name"], one["ranks_below"]) for one in overhead["distortions"]] == [
        ("train.py:1", "train.py:2"),
        ("many", "one"),
    ]
    shown = " ".join(str(summary).split())
    assert "Overhead about 361 µs, 18% of the run: 602 operators at 600 ns" in shown


def test_a_ranking_that_stands_gets_none():
    overhead = costing(100).summary().data["overhead"]
    assert (overhead["ns"], overhead["distortions"]) == (60_200, [])


def test_the_tape_holds_the_timings_even_after_a_kill(torch, script):
    trace = record(
        script("""
            import os, torch, tapeline
            x = torch.ones(4)
            for _ in range(5):
                for _ in range(2000):
                    with tapeline.span("add"):
                        x + x
                tapeline.step()
            os.kill(os.getpid(), 9)
        """),
        status=None,
    )
    events = {one.pop("event"): one for one in trace.summary().data["overhead"]["events"]}
    assert {name: one["count"] for name, one in events.items()} == dict.fromkeys(
        ["operator", "allocation", "span"], 2000
    )
    assert all(one["each_ns"] > 0 for one in events.values())


def test_calls_and_lines_are_counted(script):
    program = script("""
        def nothing():
            pass
        for _ in range(5000):
            nothing()
    """)
    overhead = record("--calls", "--lines", program).summary().data["overhead"]
    counts = {one["event"]: one["count"] for one in overhead["events"]}
    assert counts["line"] == 3 * 5000 + 2
    assert 5000 <= counts["call"] < 6000


@pytest.mark.alone
def test_a_slow_hook_is_timed_as_it_really_runs():
    class Slow(dict):
        def items(self):
            until = time.perf_counter_ns() + 3 * US
            while time.perf_counter_ns() < until:
                pass
            return ()

    with tapeline.profile(sample=False, memory=False) as recording:
        start = time.thread_time_ns()
        for _ in range(20_000):
            with tapeline.span("work", argument=Slow()):
                pass
        whole_ns = (time.thread_time_ns() - start) / 20_000
    each_ns = recording.trace.summary().data["overhead"]["events"][0]["each_ns"]
    # Nearly all of the loop is the hook, which reads the argument.
    assert max(3 * US, whole_ns / 3) < each_ns < 2 * whole_ns


def test_a_hook_that_opens_a_chunk_is_not_timed_as_well_as_the_chunk(tmp_path):
    # A thread's first hook is always timed, and here it has to open a chunk.
    for _ in range(100):
        with tapeline.profile("run.tape", force=True, sample=False, stacks=False, memory=False):
            tapeline.mark("a lane")
            tapeline.push("first")
        (file,) = tmp_path.glob("run.tape/*.tapeline")
        tapeline.pop()
        costs = Header.unpack(file.read_bytes()).costs
        assert costs[RecorderTask.BEGIN_SPAN] == (0, 0)
        assert costs[RecorderTask.ADD_CHUNK][1] > 0


def test_timings_that_are_absent_or_damaged_give_no_estimate(tmp_path):
    with tapeline.profile("run.tape", sample=False, memory=False):
        for _ in range(1000):
            with tapeline.span("work"):
                pass
    (file,) = tmp_path.glob("run.tape/*.tapeline")
    data = bytearray(file.read_bytes())
    for cost in ((0, 0), (2**62, 1), (5, -1)):
        struct.pack_into("<2q", data, FILE_HEADER.size - 256 + 16 * RecorderTask.BEGIN_SPAN, *cost)
        file.write_bytes(data)
        assert tapeline.load("run.tape").summary().data["overhead"] is None
