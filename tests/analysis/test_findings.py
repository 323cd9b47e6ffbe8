"""Each rule finds its planted fault, at its line and near its cost, and spares a healthy loop."""

import collections
import gc
import os
import time

import pytest
import torch
from export_support import made, span
from support import MIB, MS, line_of, record, rows
from torch import nn

import tapeline
from tapeline.events import Label, Process, StatedSteps

pytestmark = [pytest.mark.alone, pytest.mark.usefixtures("torch")]
Found = collections.namedtuple("Found", "line cost_ns cost_bytes message")


def here(marker):
    return line_of(__file__, marker)


def findings_in(trace):
    found = rows(trace, "select code, line, cost_ns, cost_bytes, message from findings")
    return {code: Found(*rest) for code, *rest in reversed(found)}


def train(fault=lambda step, loss: None, *, widths=(64, 64, 64), collate=torch.stack):
    """A healthy loop, apart from what the arguments plant."""
    blocks = (nn.Sequential(nn.Linear(64, width), nn.Linear(width, 64)) for width in widths)
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    batches = torch.utils.data.DataLoader([torch.ones(256, 64)] * 12, collate_fn=collate)
    gc.collect()
    with tapeline.profile() as recording:
        for step, batch in enumerate(batches):
            loss = model(batch).mean()  # model call
            optimizer.zero_grad()
            loss.backward()
            time.sleep(0.03)
            fault(step, loss)
            optimizer.step()
    return findings_in(recording.trace)


CODES = "data_wait python_bound hot_module memory_peak memory_growth gc_pause tiny_ops"


@pytest.fixture(scope="module")
def healthy():
    recent, cache = collections.deque(maxlen=4), {}

    def harmless(step, loss):
        recent.append(loss.detach().clone())
        cache.setdefault(step % 3, torch.ones(100))

    return train(harmless)


@pytest.mark.parametrize("code", [*CODES.split(), "slow_step", "oversubscribed"])
def test_a_healthy_program_is_free_of(healthy, code):
    assert code not in healthy


@pytest.mark.parametrize(("again_ms", "cost_ms"), [(0, None), (1, None), (200, 10)])
def test_recompile_counts_only_what_was_compiled_again(again_ms, cost_ms):
    spans, edges = [span(Label("compile", "compile"), 0, 500 * MS)], [0]
    for step in range(20):
        now = edges[-1] + 500 * MS * (step == 0)
        if step == 10 and again_ms:
            spans.append(span(Label("compile", "recompile"), now, now := now + again_ms * MS))
        spans.append(span(Label("op", "aten::mm"), now, now + 10 * MS))
        edges.append(now + 10 * MS)
    steps = StatedSteps("tapeline.step()", 0, edges, list(range(20)))
    trace = made(spans, processes=[Process(0, pid=10, end_ns=edges[-1], stated_steps=steps)])
    found = findings_in(trace).get("recompile")
    assert (found and found.cost_ns / MS) == cost_ms


def test_data_wait():
    spent = []

    def collate(items):
        before = time.perf_counter_ns()
        time.sleep(0.04)  # slow collate
        spent.append(time.perf_counter_ns() - before)
        return torch.stack(items)

    found = train(collate=collate)["data_wait"]
    assert found.line == here("slow collate")
    assert found.cost_ns == pytest.approx(sum(spent[1:]) / 11, rel=0.2)


def test_python_bound():
    def fault(step, loss):
        deadline = time.perf_counter() + 0.04
        while time.perf_counter() < deadline:  # spin
            pass

    found = train(fault)["python_bound"]
    assert found.line in (here("spin"), here("spin") + 1)
    assert found.cost_ns == pytest.approx(40 * MS, rel=0.2)


def test_hot_module():
    found = train(widths=(64, 16384, 64))["hot_module"]
    assert found.message.startswith("Sequential.1 takes")
    assert found.line == here("model call")


def test_layers_that_are_meant_to_differ_are_not_hot():
    model = nn.Sequential(nn.Linear(2048, 512), nn.Linear(512, 64), nn.Linear(64, 10))
    with tapeline.profile() as recording:
        for _ in range(4):
            model(torch.ones(256, 2048))
    assert "hot_module" not in findings_in(recording.trace)


def test_memory_peak():
    def fault(step, loss):
        torch.empty(1 << 30, dtype=torch.uint8)  # temporary

    found = train(fault)["memory_peak"]
    assert found.line == here("temporary")
    assert found.cost_bytes == pytest.approx(1024 * MIB, rel=0.01)


def test_four_bytes_a_step_are_not_worth_a_finding():
    losses = []
    assert "memory_growth" not in train(lambda step, loss: losses.append(loss))


def test_memory_growth_from_concatenating():
    kept = [torch.ones(1000)]

    def fault(step, loss):
        kept[0] = torch.cat([kept[0], torch.ones(1000)])  # grows

    found = train(fault)["memory_growth"]
    assert (found.line, found.cost_bytes) == (here("grows"), 4000)


def test_gc_pause():
    spent = []

    def fault(step, loss):
        before = time.perf_counter_ns()
        gc.collect()  # collect
        spent.append(time.perf_counter_ns() - before)

    found = train(fault)["gc_pause"]
    assert found.line == here("collect")
    assert found.cost_ns == pytest.approx(sum(spent[1:]) / 11, rel=0.2)


def test_tiny_ops():
    x, spent = torch.ones(1), []

    def fault(step, loss):
        before = time.perf_counter_ns()
        for _ in range(20_000):
            x.neg()  # tiny
        spent.append(time.perf_counter_ns() - before)

    for _ in range(5):
        fault(0, None)
    unrecorded_ns, found = sorted(spent)[2], train(fault)
    assert found["tiny_ops"].line == here("tiny")
    assert 0.5 * unrecorded_ns < found["tiny_ops"].cost_ns < sum(spent[6:]) / 11
    assert "python_bound" not in found


def test_slow_step():
    def fault(step, loss):
        if step == 7:
            time.sleep(1.1)  # checkpoint

    found = train(fault)["slow_step"]
    assert found.line == here("checkpoint")
    assert found.message.startswith("Step 7 took")
    assert found.cost_ns == pytest.approx(1100 * MS / 11, rel=0.2)


def test_oversubscribed(script):
    program = script(f"""
        import hashlib, os, threading, tapeline
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])

        def work():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)

        def hog():
            while True:
                work()

        for _ in range(3):
            threading.Thread(target=hog, daemon=True).start()
        with tapeline.profile("own.tape"):
            for _ in range(8):
                work()
                tapeline.step()
    """)
    record(program)
    trace = tapeline.load("own.tape")
    found = findings_in(trace)["oversubscribed"]
    assert "on 1 core" in found.message
    assert found.cost_ns > 0.6 * trace.summary().data["steps"]["mean_ns"]


@pytest.mark.slow
def test_the_four_faults_of_slow_train_are_named_and_go_away(shared):
    program = shared / "workloads" / "slow_train.py"
    trace = record(program, env={"STEPS": "10"})
    found = findings_in(trace)
    for code, fault in (
        ("data_wait", "data"),
        ("memory_peak", "temporary"),
        ("memory_growth", "leak"),
    ):
        assert found[code].line == line_of(program, f"FAULT {fault}")
    assert found["memory_growth"].cost_bytes == 1.5 * MIB
    assert found["hot_module"].message.startswith("blocks.1 ")
    assert found["hot_module"].cost_ns == 0
    assert "hides" in found["hot_module"].message
    ((known, whole),) = rows(
        trace,
        """select sum(self_ns) filter (line is not null), sum(self_ns) from spans
        where kind = 'op' and phase in ('forward', 'backward')""",
    )
    assert known >= 0.95 * whole
    fixed = findings_in(record(program, env={"FIX": "all"}))
    assert not {"data_wait", "hot_module", "memory_peak", "memory_growth"} & set(fixed)
