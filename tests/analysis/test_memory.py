"""Allocations, and what is alive at the peak, against counts done by hand."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, cli, execute, line_of, record, rows, value

import tapeline
from tapeline.readers.tape import lifetimes


def grouped(alive, key):
    return {row[key]: row["bytes"] for row in alive[f"by_{key}"]}


def test_the_peak_equals_a_count_by_hand(script):
    program = script("""
        import torch
        a = torch.empty(1000, dtype=torch.uint8)  # a
        b = torch.empty(30_000, dtype=torch.uint8)
        del b
        c = torch.empty(20_000, dtype=torch.uint8)  # c
        view = c[5:]
        d = torch.empty(15_000, dtype=torch.uint8)  # d
        del c, d, view
        a.resize_(4000)
    """)
    trace = record(program)
    found = trace.memory().data
    assert found["peak"]["bytes"] == max(point["bytes"] for point in found["curve"]) == 36_000
    assert grouped(found["peak"], "line") == {
        line_of(program, name): size for name, size in (("a", 1000), ("c", 20_000), ("d", 15_000))
    }
    assert found["end"]["bytes"] == 4000
    assert found["peak"]["resident_bytes"] > 50 * MIB
    assert value(trace, "select sum(alloc_bytes) from lines") == 70_000
    assert sum(row["alloc_bytes"] or 0 for row in trace.top().data) == 70_000


TRAINING = """
    import torch, tapeline
    from torch import nn
    model = nn.Sequential(nn.Linear(100, 200, False), nn.Tanh(), nn.Linear(200, 100, False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    batch = torch.ones(50, 100)

    def step():
        loss = model(batch).sum()
        torch.empty(1_000_000)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.mark.parametrize("starts_late", [False, True])
def test_roles_at_the_peak(script, starts_late):
    if starts_late:
        execute(sys.executable, script(TRAINING + "    step(); tapeline.start('run.tape'); step()"))
        trace = tapeline.load("run.tape")
    else:
        trace = record(script(TRAINING + "    step(); step()"))
    peak = trace.memory().data["peak"]
    weights = 2 * 100 * 200 * 4
    assert grouped(peak, "role") == {
        "temporary": 4_000_000,
        "parameter": weights,
        "gradient": weights,
        "optimizer": weights,
        "activation": 50 * 200 * 4 + 4,
        "other": 50 * 100 * 4,
    }
    for key in ("role", "line", "module"):
        assert sum(row["bytes"] for row in peak[f"by_{key}"]) == peak["bytes"]
    assert grouped(peak, "module")["1"] == 50 * 200 * 4
    parameters = "select module, bytes from allocations where role = 'parameter' order by 1"
    assert rows(trace, parameters) == [("0", weights // 2), ("2", weights // 2)]
    assert "parameter" in str(trace.memory())


def test_earlier_tensors_and_other_threads(torch):
    held = [torch.empty(123_457, dtype=torch.uint8)]

    def work():
        held[0] = torch.empty(123_459, dtype=torch.uint8)  # on the thread

    with tapeline.profile() as recording:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    held.clear()
    found = """select bytes, alloc_ns is null, free_ns is null, line from allocations
        where bytes in (123457, 123459) order by bytes"""
    assert rows(recording.trace, found) == [
        (123_457, True, False, None),
        (123_459, False, True, line_of(__file__, "on the thread")),
    ]


def test_an_earlier_tensor_that_grows_and_a_model_that_never_ran(torch):
    buffer = torch.empty(1, dtype=torch.uint8)
    with tapeline.profile() as recording:
        buffer.resize_(123_461)
        model = torch.nn.Linear(1009, 3, bias=False).double()
    found = "select bytes, role from allocations where alloc_ns > 0 and bytes > 1000 order by 1"
    weights = model.weight.numel()
    assert rows(recording.trace, found) == [
        (4 * weights, "parameter"),
        (8 * weights, "parameter"),
        (123_461, "other"),
    ]


def test_weights_mapped_from_a_file_are_counted_and_not_kept_alive(torch):
    torch.save({"weight": torch.ones(111, 7)}, "weights.pt")
    with tapeline.profile() as recording:
        model = torch.nn.Linear(7, 111, bias=False, device="meta")
        model.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
        model(torch.ones(7))
        del model
        assert "weights.pt" not in Path("/proc/self/maps").read_text()
    weights = "select role, model, alloc_ns < free_ns from allocations where bytes = 111 * 7 * 4"
    assert rows(recording.trace, weights) == [("parameter", "Linear", True)]


def test_a_killed_program_shows_what_was_alive_at_its_end(script):
    program = script("""
        import os, torch
        torch.empty(9 << 20, dtype=torch.uint8)
        kept = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range(7)]  # kept
        os.kill(os.getpid(), 9)
    """)
    trace = record(program, status=-9)
    assert grouped(trace.memory().data["end"], "line") == {line_of(program, "kept"): 7 * MIB}
    shown = cli("memory", "run.tape").stdout.partition("At the end")[2]
    assert "7.00 MiB" in shown
    assert "program.py:3" in shown


def test_without_allocations_memory_says_how_to_get_them():
    with tapeline.profile(memory=False) as recording:
        pass
    with pytest.raises(tapeline.Error, match="--no-memory"):
        recording.trace.memory()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), max_size=60), st.integers(1, 9))
def test_frees_match_as_in_a_plain_replay(events, block):
    allocs = [(time, address) for time, (is_alloc, address) in enumerate(events) if is_alloc]
    frees = [(time, address) for time, (is_alloc, address) in enumerate(events) if not is_alloc]
    expected, alive = [-1] * len(allocs), {}
    for time, (is_alloc, address) in enumerate(events):
        if is_alloc:
            alive[address] = allocs.index((time, address))
        elif address in alive:
            expected[alive.pop(address)] = frees.index((time, address))
    columns = [
        column for side in (allocs, frees) for column in np.array(side, int).reshape(-1, 2).T
    ]
    assert lifetimes.match(*columns, block=block).tolist() == expected
