"""The rules for a slow step, on traces with chosen times. Each has a case that is too mild."""

import itertools

import numpy as np
import pytest
from export_support import made, span
from support import MS, rows

from tapeline.events import Frame, Label, Module, Process, Samples, StatedSteps
from tapeline.events.kinds import Kind
from tapeline.schema.layout import Origin

MM = Label("op", "aten::mm")
STEPS = 11  # of which the first is warm-up
# Stack N is line N of train.py. Lines 3 to 5 are each in a block of the model.
FRAMES = [Frame(0, "train.py", "main", n, Origin.USER, max(0, n - 2)) for n in range(1, 6)]


def findings(step, **recorded):
    """`step(number)` lists (label, length, line), which follow one another. No label is no span."""
    spans, edges = [], [0]
    for number in range(STEPS):
        now = edges[-1]
        for label, ns, line in step(number):
            if label:
                spans.append(span(label, now, now + ns, stack=line))
            now += ns
        edges.append(now)
    stated = StatedSteps("tapeline.step()", 0, edges, list(range(STEPS)))
    process = Process(0, pid=10, end_ns=edges[-1], stated_steps=stated, cores=2)
    trace = made(spans, processes=[process], frames=FRAMES, **recorded)
    for block in range(3):
        trace._events.modules.add(Module("Net", f"blocks.{block}", "Block"))
    return rows(trace, "select code, line, round(cost_ns / 1e6, 3) from findings")


def running(step_ms, lines, cpu_ns=MS):
    """A sample at the end of each millisecond. `lines` has one for each millisecond of a step."""
    times = np.arange(1, STEPS * step_ms + 1) * MS - 1
    stacks = list(itertools.islice(itertools.cycle(lines), len(times)))
    return Samples.of(time_ns=times, weight_ns=MS, cpu_ns=cpu_ns, running=True, stack=stacks)


@pytest.mark.parametrize(("ms", "expected"), [(8, [("data_wait", 2, 8)]), (2, [])])
def test_data_wait(ms, expected):
    fetch = Label("user", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
    samples = running(ms + 10, [2] * ms + [1] * 10)
    assert findings(lambda _: [(fetch, ms * MS, 1), (MM, 10 * MS, 1)], samples=samples) == expected


@pytest.mark.parametrize(("ms", "expected"), [(20, [("python_bound", 2, 20)]), (7, [])])
def test_python_bound(ms, expected):
    samples = running(30 + ms, [1] * 30 + [2] * ms)
    assert findings(lambda _: [(MM, 30 * MS, 1), (None, ms * MS, 2)], samples=samples) == expected


@pytest.mark.parametrize(("ms", "expected"), [(40, [("hot_module", 4, 30)]), (25, [])])
def test_hot_module(ms, expected):
    assert findings(lambda _: [(MM, 10 * MS, 3), (MM, ms * MS, 4), (MM, 10 * MS, 5)]) == expected


@pytest.mark.parametrize(("count", "expected"), [(2000, [("tiny_ops", 2, 10)]), (500, [])])
def test_tiny_ops(count, expected):
    assert findings(lambda _: [(MM, 10 * MS, 1), *[(MM, 5000, 2)] * count]) == expected


@pytest.mark.parametrize(("ms", "expected"), [(6, [("gc_pause", 2, 6)]), (3, [])])
def test_gc_pause(ms, expected):
    collection = Label("gc", "gc generation 2")
    assert findings(lambda _: [(MM, 30 * MS, 1), (collection, ms * MS, 2)]) == expected


@pytest.mark.parametrize(("ms", "expected"), [(300, [("slow_step", 2, 30)]), (15, [])])
def test_slow_step(ms, expected):
    assert findings(lambda step: [(MM, 10 * MS, 1), *[(MM, ms * MS, 2)] * (step == 7)]) == expected


@pytest.mark.parametrize(("threads", "expected"), [(4, [("oversubscribed", 1, 5)]), (2, [])])
def test_oversubscribed(threads, expected):
    busy = [(Label(Kind.BUSY_THREADS, ""), 50 * MS, threads)]
    samples = running(10, [1], cpu_ns=MS // 2)
    assert findings(lambda _: [(MM, 10 * MS, 1)], samples=samples, points=busy) == expected
