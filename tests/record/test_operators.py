"""Operators, ranges, steps and phases, from real torch."""

import collections
import json
import sys
import threading
import time
from pathlib import Path

import pytest
from support import MS, cli, column, execute, record, rows, value, wait_until

import tapeline

pytestmark = pytest.mark.usefixtures("torch")


@pytest.fixture
def model(torch):
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))


def train(torch, model, steps):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()


def test_names_shapes_and_counts_equal_torchs_in_the_same_run(torch, model):
    with tapeline.profile() as recording, torch.profiler.profile(record_shapes=True) as theirs:
        train(torch, model, 2)
    expected = collections.Counter(
        (event.name(), json.dumps(event.shapes()))
        for event in theirs.profiler.kineto_results.events()
        if "aten::" in event.name() or "Backward" in event.name()
    )
    found = rows(
        recording.trace, "select name, shapes from spans where name ~ '.*(aten::|Backward).*'"
    )
    assert len(found) > 100
    assert collections.Counter((name, json.dumps(json.loads(s))) for name, s in found) == expected


def test_shapes_and_dtypes_of_lists_scalars_and_odd_tensors(torch):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    parts = [torch.ones(2, 3, dtype=torch.half), torch.ones(1, 3, dtype=torch.half)]
    sparse = torch.eye(2).to_sparse()
    with tapeline.profile() as recording:
        torch.cat(parts, 0)
        nested.relu()
        sparse.neg()
    outermost = "select name, shapes, dtypes from spans where kind = 'op' and parent_id is null"
    assert rows(recording.trace, outermost + " order by id") == [
        ("aten::cat", "[[[2,3],[1,3]],[]]", '[["float16","float16"],null]'),
        ("aten::relu", "[[]]", '["float32"]'),
        ("aten::neg", "[[2,2]]", '["float32"]'),
    ]


def test_options_that_are_off_leave_null(torch):
    with tapeline.profile(shapes=False, stacks=False, memory=False, sample=False) as recording:
        torch.ones(2, 2) @ torch.ones(2, 2)
    trace = recording.trace
    assert rows(trace, "select shapes, flops, line from spans where name = 'aten::mm'") == [
        (None,) * 3
    ]
    assert rows(
        trace, "select count(*) from allocations union all select count(*) from samples"
    ) == [(0,), (0,)]


def test_record_function_with_its_argument_and_ending_elsewhere(torch):
    with tapeline.profile() as recording:
        with torch.profiler.record_function("stage", 'say "hi"'):
            torch.ones(1)
        handed_over = torch.profiler.record_function("handed over").__enter__()
        closer = threading.Timer(0.02, handed_over.__exit__, (None, None, None))
        closer.start()
        closer.join()
        torch.zeros(1)
    trace = recording.trace
    assert rows(trace, "select kind, args->>'args' from spans where name = 'stage'") == [
        ("user", 'say "hi"')
    ]
    parent = "select b.name from spans a left join spans b on a.parent_id = b.id where a.name = "
    assert value(trace, parent + "'aten::ones'") == "stage"
    assert value(trace, parent + "'aten::zeros'") is None
    assert value(trace, "select finished and dur_ns >= 2e7 from spans where name = 'handed over'")


def test_threads_that_began_before_and_ended_early(torch):
    go = threading.Event()

    def work():
        torch.ones(1)
        go.wait()
        for _ in range(10):
            torch.zeros(1)

    early = threading.Thread(target=work, name="early")
    early.start()
    with tapeline.profile() as recording:
        go.set()
        late = threading.Thread(target=work, name="late")
        late.start()
        early.join()
        late.join()
    zeros = "select thread, count(*) from spans where name = 'aten::zeros' group by 1 order by 1"
    assert rows(recording.trace, zeros) == [("early", 10), ("late", 10)]
    threads = {row["thread"]: row for row in recording.trace.top("thread").data}
    assert threads["early"]["operator_ns"] > 0


def test_starting_and_stopping_under_busy_threads(torch, model):
    done, calls = threading.Event(), []

    def work():
        while not done.is_set():
            with torch.profiler.record_function("range"), torch.no_grad():
                calls.append(model(torch.ones(4, 8)).shape)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for number in range(29):
            with tapeline.profile(f"{number}.tape"):
                time.sleep(0.002)
        with tapeline.profile("last.tape") as recording:
            calls.clear()
            # Each thread may first finish a call that began before the recording.
            wait_until(lambda: len(calls) > len(threads))
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert value(recording.trace, "select count(*) from spans where name = 'aten::linear'") > 0
    assert value(recording.trace, "select count(*) from spans where name = '(unknown)'") == 0


def test_nothing_is_left_in_torch_when_off(torch):
    program = """
import ctypes, glob, gc, os, torch, tapeline
from torch.utils.data._utils.fetch import _MapDatasetFetcher
loaded = [line.split()[-1] for line in open("/proc/self/maps") if "libtorch_cpu" in line]
has_callbacks = ctypes.CDLL(loaded[0])._ZN2at12hasCallbacksEv
has_callbacks.restype = ctypes.c_bool
state = lambda: (has_callbacks(), list(gc.callbacks), _MapDatasetFetcher.fetch)
before = state()
with tapeline.profile():
    during = state()
print(before[0], during[0], state() == before)"""
    assert execute(sys.executable, "-c", program).stdout == "False True True\n"


def test_results_are_the_same_bit_for_bit(script):
    program = script("""
        import hashlib, torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
        optimizer = torch.optim.Adam(model.parameters())
        torch.multiprocessing.set_start_method("fork")
        data = torch.utils.data.DataLoader(torch.randn(8, 3, 8, 8), 2, shuffle=True, num_workers=1)
        for batch in data:
            model(batch).square().mean().backward()
            optimizer.step()
        copy = torch._lazy_clone(model[0].weight.detach())
        copy += 1
        print(hashlib.sha256(repr([copy.tolist(), model[0].weight.tolist()]).encode()).hexdigest())
    """)
    expected = execute(sys.executable, program)
    found = cli("run", "-q", "-o", "run.tape", program)
    assert (found.stdout, found.stderr) == (expected.stdout, expected.stderr)
    trace = tapeline.load("run.tape")
    assert rows(trace, "select name, complete from processes") == [
        ("program.py", True),
        ("DataLoader worker 0", True),
    ]
    assert column(trace, "select distinct phase from spans where process = 1 and kind = 'op'") == [
        "data"
    ]


def test_torchrun_ranks_with_ddp(script):
    program = script("""
        import threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for step in range(4):
            loss = model(torch.ones(2, 4)).sum()
            if dist.get_rank() == 1:
                threading.Event().wait(0.1)
            loss.backward()
            optimizer.step()
        dist.barrier()
        dist.destroy_process_group()
    """)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    trace = record(
        "--",
        *launcher,
        "--standalone",
        "--local-addr=127.0.0.1",
        program,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    linear = """select rank, model, module, count(*) from spans s join processes using (process)
        where s.name = 'aten::linear' group by all order by rank"""
    assert rows(trace, linear) == [(0, "Sequential", "0", 4), (1, "Sequential", "0", 4)]
    waits = (
        "select median(comm_ns) from steps join processes using "
        "(process) group by rank order by rank"
    )
    early, late = column(trace, waits)
    assert early > 50 * MS > late
    assert value(trace, "select bool_and(finished) from spans where name like 'gloo:%'")


def test_doctor_passes_here():
    checks = json.loads(cli("doctor", "--json").stdout)
    assert {check["status"] for check in checks if check["name"] != "gpu"} == {"ok"}
    assert Path(next(check["detail"] for check in checks if check["name"] == "shim")).is_file()
