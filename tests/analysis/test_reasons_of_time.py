"""Time by reason, and who had the cores, on traces with chosen times."""

import numpy as np
import pytest
from export_support import made, span
from support import MS, TESTS, rows

import tapeline
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.cores import core_use, starved_of
from tapeline.analysis.time.reasons import ReasonTime, time_by_reason
from tapeline.events import NONE, CoreReadings, Frame, Label, Points, Process, Samples, Thread
from tapeline.render.answer import Answer
from tapeline.render.reasons import reasons
from tapeline.schema.layout import Origin, SampleReason

MM, STEP = Label("op", "aten::mm"), Label("step", "step")
RUNNING = ("python", "library", "autograd", "starved", "unknown")


def looping(*tenths, steps=10, processes=1, **columns):
    """Steps of 100 ms, with a sample for each tenth. An operator fills the first four."""
    times = np.arange(1, 10 * max(steps, 1) + 1) * 10 * MS - 1
    spans = [span(MM, at, at + 40 * MS, stack=1) for at in range(0, times[-1], 100 * MS)]
    trace = made(
        spans,
        processes=[Process(n, pid=10 + n, end_ns=times[-1] + 1) for n in range(processes)],
        threads=[Thread(n, 10 + n, "main") for n in range(processes)],
        frames=[Frame(0, "train.py", "main", 1, Origin.USER)],
        points=[(STEP, 100 * MS * (n + 1), 0) for n in range(steps)],
    )
    named = [one.partition(" ") for one in tenths * max(steps, 1)]
    trace._events.samples = Samples.of(
        time_ns=times,
        weight_ns=10 * MS,
        stack=1,
        running=[reason in RUNNING for reason, _, _ in named],
        reason=[SampleReason[reason.upper()] for reason, _, _ in named],
        library=[
            (name and trace._events.labels.add(Label("other", name))) or 0 for *_, name in named
        ],
        **columns,
    )
    return trace


def by_reason(trace):
    found = time_by_reason(trace._run, scopes(trace._run)[0])
    return {(row.reason, row.library): round(row.ns / MS) for row in found}


def said(trace):
    run, scope = trace._run, scopes(trace._run)[0]
    lines = reasons(time_by_reason(run, scope), core_use(run, scope), "a step")
    return " ".join(str(Answer(None, lambda: lines)).split())


TORCH = ("library torch",) * 4
MIXED = (*TORCH, "python", "library numpy", "library numpy", "disk", "lock tokenizers", "unknown")


@pytest.mark.parametrize("steps", [10, 0])
def test_reasons_divide_the_step_or_the_run(steps):
    assert by_reason(looping(*MIXED, steps=steps)) == {
        ("operator", None): 40,
        ("library", "numpy"): 20,
        ("python", None): 10,
        ("disk", None): 10,
        ("lock", "tokenizers"): 10,
        (None, None): 10,
    }


def test_the_table_tells_an_operator_from_the_rest_of_torch():
    trace = looping(
        "autograd torch", "library torch", "disk torch", "python", *TORCH, "autograd", "unknown"
    )
    query = "select reason, library from samples order by time_ns limit 10"
    assert rows(trace, query) == [
        *[("operator", "torch")] * 2,
        ("disk", "torch"),
        ("python", None),
        *[("library", "torch")] * 4,
        ("autograd", None),
        (None, None),
    ]


def test_a_tape_from_before_reasons_has_none():
    trace = tapeline.load(TESTS / "data" / "format-1.tape")
    assert rows(trace, "select distinct reason, library from samples") == [(None, None)]
    assert core_use(trace._run, scopes(trace._run)[0]) is None


def test_an_operator_that_has_no_core_or_waits_for_a_page_is_not_computing():
    trace = looping("starved torch", "disk", "lock", "library torch", "starved", *["python"] * 5)
    assert by_reason(trace) == {
        ("operator", None): 20,
        ("starved", None): 20,
        ("disk", None): 10,
        ("python", None): 50,
    }


def test_a_thread_says_what_it_waited_for():
    trace = looping(*TORCH, "sleep", "sleep", "sleep", "gil", "python", "python")
    (thread,) = trace.top("thread").data
    assert thread["waits_ns"] == {"sleep": pytest.approx(300 * MS), "gil": pytest.approx(100 * MS)}
    assert thread["starved_ns"] is None
    assert "sleep 75%" in str(trace.top("thread"))


def test_the_summary_speaks_only_of_what_is_notable():
    assert said(looping(*TORCH, *TORCH, "python", "sleep")) == ""
    assert said(looping(*MIXED)) == (
        "Waiting takes 20.0 ms, 20% of a step: 10.0 ms for the disk, 10.0 ms for a lock or thread "
        "of tokenizers. Native code takes 20.0 ms, 20% of a step, in numpy."
    )
    assert list(reasons([ReasonTime(None, None, 5)], None, "the run")) == []


def test_each_step_has_its_own_wait_for_a_core_also_in_operators():
    queued_ns = np.zeros(100, int)
    queued_ns[[21, 27, 55]] = 8 * MS
    trace = looping(*MIXED, queued_ns=queued_ns, knows_queued=np.arange(100) < 80)
    starved_ns = starved_of(trace._run, trace._run.loops[0])
    assert starved_ns.tolist() == [0, 0, 16 * MS, 0, 0, 8 * MS, 0, 0, NONE, NONE]
    unknown = looping(*MIXED)._run
    assert starved_of(unknown, unknown.loops[0]) is None


def test_a_sample_that_stands_for_several_steps_is_shared_among_them():
    trace = looping(*MIXED)
    trace._events.samples = Samples.of(
        1, time_ns=500 * MS, weight_ns=250 * MS, queued_ns=200 * MS, knows_queued=True, stack=1
    )
    assert starved_of(trace._run, trace._run.loops[0])[2:5].tolist() == [40 * MS, 80 * MS, 80 * MS]


def contended(own, busy, cores=1, threads=1, others=(), queued=0.5, stolen=0, throttled=None):
    """The loop runs for half of the time. Amounts are in cores, and `others` are processes'."""
    waits = {"cpu_ns": 5 * MS, "queued_ns": queued * 10 * MS, "knows_queued": True}
    trace = looping(*TORCH, *["python"] * 6, processes=1 + len(others), **waits)
    events, half = trace._events, 500 * MS
    events.core_readings = CoreReadings.of(
        process=np.repeat(range(1 + len(others)), 2),
        end_ns=[half, 2 * half] * (1 + len(others)),
        dur_ns=half,
        cores=cores,
        own_ns=np.repeat([own, *others], 2) * half,
        busy_ns=NONE if busy is None else busy * half,
        stolen_ns=NONE if busy is None else stolen * half,
        throttled_ns=NONE if throttled is None else throttled * half,
        quota_millicores=NONE if throttled is None else own * 1000,
    )
    census = Points.of(
        thread=range(1 + len(others)),
        time_ns=half,
        label=events.labels.add(Label("busy", "busy")),
        value=[threads, *[1] * len(others)],
    )
    events.points = Points.joined([events.points, census])
    return trace


CONTENTION = {
    "a neighbour": ({"own": 0.5, "busy": 1}, {"neighbours": 50}),
    "a neighbour on its core alone": (
        {"own": 1.5, "busy": 2, "cores": 2, "threads": 2},
        {"neighbours": 50},
    ),
    "its own threads": ({"own": 2, "busy": 2, "cores": 2, "threads": 4}, {"own": 50}),
    "its own worker": ({"own": 0.5, "busy": 1, "others": [0.5]}, {"own": 50}),
    "both": ({"own": 1.5, "busy": 2, "cores": 2, "threads": 3}, {"own": 33, "neighbours": 17}),
    "a quota, on a busy host": (
        {"own": 2, "busy": 30, "cores": 64, "threads": 4, "throttled": 2},
        {"throttled": 50},
    ),
    "a hypervisor": ({"own": 0.5, "busy": 0.5, "queued": 0, "stolen": 0.5}, {"stolen": 50}),
    "no word of the cores": ({"own": 0.5, "busy": None}, {}),
    "processes on different cores": ({"own": 0.5, "busy": 1, "others": [1]}, {}),
}


@pytest.mark.parametrize("case", CONTENTION)
def test_who_had_the_cores(case):
    given, expected = CONTENTION[case]
    run = contended(**given)._run
    use = core_use(run, scopes(run)[0])
    assert (round(use.starved_ns / MS), use.of_ns) == (50, 100 * MS)
    causes = ("neighbours", "own", "throttled", "stolen")
    found = {cause: round((getattr(use, f"{cause}_ns") or 0) / MS) for cause in causes}
    assert found == dict.fromkeys(causes, 0) | expected


def test_the_summary_names_who_had_the_cores():
    start = "Waiting for a core takes 50.0 ms, 50% of a step"
    assert said(contended(0.5, 1)) == f"{start}, lost to other programs."
    assert (
        said(contended(0.5, 1, throttled=0.5)) == f"{start}, lost to a cgroup's quota of 0.5 cores."
    )
    assert said(contended(0.5, None)) == f"{start}."
