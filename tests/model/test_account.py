"""The account of time and the units of work, on traces with chosen times."""

from dataclasses import dataclass

import numpy as np
import pytest
from export_support import made, span
from support import rows

from tapeline.analysis.time.costs import costs_of
from tapeline.analysis.time.step_parts import PartsOfUnits
from tapeline.events import NONE, Frame, Label, Module, Process, Samples, SpanFlag, Thread, nesting
from tapeline.events.sums import Sums
from tapeline.events.traits import TURN, UNIT
from tapeline.model.account.entries import is_measured
from tapeline.model.run import Reduction
from tapeline.model.selection import Selection
from tapeline.model.window import Need
from tapeline.report.contents.flame import flames
from tapeline.schema.layout import Origin

MM, STEP = Label("op", "aten::mm"), Label("step", "step")
NODE = Label("op", "MmBackward0", is_autograd_node=True)
NEW_CALL = SpanFlag.STARTS_MODEL_CALL
# Stack N is line N of train.py. Lines 4 and 5 are in a model.
WAITING = 6  # for another thread, from line 1
FRAMES = [Frame(0, "train.py", "main", n, Origin.USER, int(n > 3)) for n in range(1, 6)]
FRAMES.append(Frame(1, "/lib/threading.py", "wait", 9, Origin.RUNTIME))


def run_of(spans, step_ends=(), threads=1, samples=None):
    trace = made(
        spans,
        processes=[Process(0, pid=10, end_ns=10_000)],
        threads=[Thread(0, 10 + index, f"thread {index}") for index in range(threads)],
        frames=FRAMES,
        points=[(STEP, end, 0) for end in step_ends],
        samples=samples,
    )
    trace._events.modules.add(Module("Net", "", "Net"))
    return trace


def per_line(found, key="self_ns"):
    return {row["line"]: row[key] for row in found}


@dataclass(frozen=True)
class ByUnit(Reduction):
    needs = Need.ACCOUNT

    def reduce(self, window):
        entries = window.account.take(is_measured(window.account.reason))
        keys = {"unit": entries.unit, "site": entries.site}
        return Sums(keys, ns=entries.ns, elapsed_ns=entries.elapsed_ns)

    def finish(self, partial, skeleton):
        return {(row.unit, row.site): (row.ns, row.elapsed_ns) for row in partial.rows()}


def test_an_operator_that_crosses_a_steps_end_is_divided_between_the_steps():
    trace = run_of([span(MM, 1500, 3500, stack=1)], step_ends=(1000, 2000, 3000, 4000))
    assert rows(trace, "select forward_ns, other_ns from steps") == [
        (0, 1000),
        (500, 500),
        (1000, 0),
        (500, 500),
    ]
    one_step = trace._run.only(Selection("2"))
    assert [row.ns for row in costs_of(one_step).time] == [1000]


def test_threads_that_work_side_by_side_make_no_line_longer_than_its_step():
    spans = [
        span(MM, start + 100, start + 900, stack=4, thread=thread, flags=NEW_CALL)
        for thread in (1, 2, 3, 4)
        for start in (0, 1000, 2000)
    ]
    waiting = Samples.of(time_ns=np.arange(49, 3000, 50), weight_ns=50, stack=WAITING)
    trace = run_of(spans, (1000, 2000, 3000), threads=5, samples=waiting)
    summary = trace.summary().data
    assert per_line(summary["lines"]) == {4: 800, 1: 200}
    assert summary["steps"]["parts_ns"]["forward"] == summary["modules"][0]["total_ns"] == 800
    # Each thread's own time is still whole.
    assert per_line(trace.top("line").data) == {4: 4 * 3 * 800, 1: pytest.approx(3000, abs=1)}
    assert per_line(trace.top("line").data, "self_per_step_ns") == {4: 800, 1: 200}


def test_a_thread_in_the_background_takes_none_of_the_steps_time():
    running = Samples.of(time_ns=np.arange(100, 3001, 100), weight_ns=100, running=True, stack=1)
    background = [span(MM, 0, 3000, stack=2, thread=1)]
    trace = run_of(background, (1000, 2000, 3000), threads=2, samples=running)
    assert per_line(trace.summary().data["lines"]) == {1: 1000}
    assert per_line(trace.top("line").data)[2] == 3000


@pytest.mark.parametrize("running", [True, False], ids=["python", "sleep"])
def test_a_model_that_the_loop_does_not_wait_for_takes_none_of_it_either(running):
    samples = Samples.of(time_ns=np.arange(100, 3001, 100), weight_ns=100, running=running, stack=1)
    background = [span(MM, start, start + 400, stack=4, thread=1) for start in range(0, 3000, 500)]
    summary = run_of(background, (1000, 2000, 3000), threads=2, samples=samples).summary().data
    assert per_line(summary["lines"]) == {1: 1000}
    assert summary["steps"]["parts_ns"]["other"] == 1000


def test_the_python_of_a_model_that_the_loop_waits_for_is_the_steps():
    times = np.tile(np.arange(50, 3001, 50), 2)
    helper = np.repeat([0, 1], len(times) // 2)
    columns = {"thread": helper, "running": helper, "stack": np.where(helper, 5, WAITING)}
    spans = [span(MM, start + 900, start + 1000, stack=4, thread=1) for start in (0, 1000, 2000)]
    samples = Samples.of(time_ns=times, weight_ns=50, **columns)
    summary = run_of(spans, (1000, 2000, 3000), threads=2, samples=samples).summary().data
    assert per_line(summary["lines"]) == {5: 900, 4: 100}


def test_concurrent_ranges_keep_their_own_time_and_share_the_steps():
    spans = [span("request", start, 5000, flags=SpanFlag.OVERLAPS) for start in range(500)]
    trace = run_of(spans, range(10, 5001, 10))
    (row,) = trace.top().data
    assert (row["self_ns"], row["self_per_step_ns"]) == (sum(range(4501, 5001)), 10)

    class Size(ByUnit):
        def reduce(self, window):
            return len(window.account)

        def finish(self, partial, skeleton):
            return partial

    assert trace._run.result(Size(), 0) < 10 * len(spans)


def test_samples_are_scaled_to_the_time_between_operators():
    # Operators leave 300 of 1,000. By luck, three of four samples fall there.
    samples = Samples.of(
        time_ns=[250, 500, 750, 999], weight_ns=250, running=True, stack=[1, 3, 1, 2]
    )
    spans = [span(MM, 0, 200, stack=3), span(MM, 300, 700, stack=3), span(MM, 800, 900, stack=3)]
    trace = run_of(spans, samples=samples)
    assert per_line(trace.top("line").data) == {3: 700, 1: 199, 2: 99}
    (thread,) = trace.top("thread").data
    assert (thread["operator_ns"], thread["python_ns"]) == (700, 299)


def test_time_in_which_a_thread_was_not_sampled_goes_to_no_line():
    """As on autograd's thread, which runs Python only for a hook."""
    ms = 1_000_000
    samples = Samples.of(time_ns=[4 * ms, 900 * ms], weight_ns=4 * ms, running=True, stack=1)
    assert per_line(run_of([], samples=samples).top("line").data) == {1: 8 * ms}


def test_operators_that_overlap_on_one_thread_count_each_moment_once():
    spans = [span(MM, 0, 1000, stack=1, flags=SpanFlag.OVERLAPS), span(MM, 200, 500, stack=2)]
    assert per_line(run_of(spans).top("line").data) == {1: 700, 2: 300}


def test_a_backward_pass_that_the_loop_does_not_wait_for_is_none_of_its_phases():
    samples = Samples.of(time_ns=np.arange(100, 3001, 100), weight_ns=100, running=True, stack=1)
    background = [span(NODE, start, start + 400, thread=1) for start in range(0, 3000, 500)]
    trace = run_of(background, (1000, 2000, 3000), threads=2, samples=samples)
    assert rows(trace, "select distinct backward_ns, other_ns from steps") == [(0, 1000)]


def test_forward_between_two_backward_passes_on_autograds_thread_is_forward():
    spans = [span(MM, start, start + 200, stack=4, flags=NEW_CALL) for start in (0, 500)]
    spans += [span(NODE, start, start + 100, thread=1) for start in (200, 350, 700, 850)]
    trace = run_of(spans, (1000,), threads=2)
    assert rows(trace, "select forward_ns, backward_ns, other_ns from steps") == [(400, 500, 100)]


def test_what_autograds_thread_does_between_nodes_is_backward():
    spans = [span(MM, 0, 200), span(NODE, 200, 500, thread=1), span(MM, 500, 600, thread=1)]
    trace = run_of(spans, (1000,), threads=2)
    trace._events.threads.add(Thread(0, 7, None, "cuda:0", 7))
    assert rows(trace, "select forward_ns, backward_ns from steps") == [(200, 400)]


def test_every_view_gives_a_compilation_the_same_time():
    spans = [span(Label("compile", "compile"), 0, 600, stack=4), span(MM, 100, 200, 0, stack=4)]
    trace = run_of([*spans, span(MM, 600, 1000, stack=4)])
    (line,), (layer,) = trace.top("line").data, trace.top("module").data
    assert (line["self_ns"], line["compile_ns"]) == (layer["total_ns"], layer["compile_ns"])
    assert (line["self_ns"], line["compile_ns"]) == (1000, 600)
    operators = {row["name"]: row["self_ns"] for row in trace.top().data}
    assert operators == {"compile": 600, "aten::mm": 400}
    assert flames(trace._run)[0].total_ns[0] == 1000
    assert [row["after_ns"] for row in trace.diff(trace).data["time"]["lines"]] == [1000]


def stated(category, number, start, end, thread):
    label = Label("other", "request", category=category)
    return span(label, start, end, thread=thread, link=number, flags=SpanFlag.OVERLAPS)


def test_a_batch_is_shared_among_the_overlapping_units_that_it_serves():
    """Two requests arrive on threads of their own. A third thread runs both, and then one."""
    spans = [
        *(stated(category, 7, 0, 1000, thread=0) for category in (UNIT, TURN)),
        stated(UNIT, 9, 200, 1500, thread=1),
        stated(TURN, 7, 400, 900, thread=2),
        stated(TURN, 9, 400, 1400, thread=2),
        span(MM, 400, 1400, stack=4, thread=2),
    ]
    run = run_of(spans, threads=3)._run
    assert run.skeleton(0).units.number.tolist() == [7, 9]
    found = run.result(ByUnit(), 0)
    # The thread's time is shared, and each request waited for the whole of its part.
    assert (found[0, 4], found[1, 4]) == ((250, 500), (750, 1000))
    assert found[0, 0] == (1000, 500)
    assert (NONE, 4) not in found
    parts = run.result(PartsOfUnits(), 0)
    assert (parts["forward"].tolist(), parts["other"].tolist()) == ([500, 1000], [500, 300])


def test_two_threads_that_each_train_a_model_have_a_loop_each():
    spans = []
    for thread, length, line in ((0, 1000, 4), (1, 400, 5)):
        for start in range(0, 4000, length):
            spans.append(
                span(MM, start, start + length - 100, stack=line, thread=thread, flags=NEW_CALL)
            )
            times = start + length - 100, start + length
            spans.append(span("Optimizer.step#SGD.step", *times, thread=thread, link=thread))
    trace = run_of(spans, threads=2)
    steps = "select tid, count(*), avg(dur_ns), avg(forward_ns) from steps group by 1 order by 1"
    assert rows(trace, steps) == [(10, 4, 1000, 900), (11, 10, 400, 300)]
    summary = trace.summary().data
    assert (summary["steps"]["mean_ns"], per_line(summary["lines"])) == (400, {5: 300})
    assert per_line(trace.top("line").data, "self_per_step_ns") == {4: None, 5: 300}


def test_one_optimizer_that_a_pools_threads_step_in_turn_is_one_loop():
    spans = [
        span("Optimizer.step#SGD.step", start + 900, start + 1000, thread=thread)
        for thread in range(3)
        for start in range(1000 * thread, 9000, 3000)
    ]
    assert rows(run_of(spans, threads=3), "select max(step), max(dur_ns) from steps") == [(8, 1000)]


def test_a_reduction_gets_only_what_it_declares():
    class Undeclared(ByUnit):
        needs = Need.SITES

    with pytest.raises(TypeError, match="must declare"):
        run_of([span(MM, 0, 10)])._run.result(Undeclared(), 0)


@pytest.mark.parametrize("runs", [1, 5, 200])
@pytest.mark.parametrize("edge_count", [0, 3, 300, 30_000])
def test_counting_passed_edges_by_runs_is_the_same_as_searching(runs, edge_count):
    random = np.random.default_rng(runs + edge_count)
    edges = np.sort(random.integers(100, 900, edge_count))
    times = np.sort(random.integers(0, 1000, (runs, 10_000 // runs))).ravel()
    assert np.array_equal(nesting.passed(edges, times), edges.searchsorted(times, "right"))
