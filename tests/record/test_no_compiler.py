"""What `auto` records where the shim cannot be built: no operators, and nothing unbounded."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MIB,
    MS,
    TAPELINE,
    cli,
    column,
    execute,
    line_of,
    record,
    refusal,
    rows,
    value,
    verb,
    wait_until,
)

import tapeline

TRAINING = """
    import time, torch
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()
        @staticmethod
        def backward(context, gradient):
            time.sleep(0.04)
            return gradient
    class Layer(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.03)  # layer
            return Slow.apply(super().forward(x))
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 6
        def __getitem__(self, index):
            time.sleep(0.01)
            return torch.nn.Identity()(torch.ones(4))
    class Optimizer(torch.optim.SGD):
        def step(self):
            time.sleep(0.01)
            super().step()
    model = torch.nn.Sequential(torch.nn.ReLU(), Layer(4, 4))
    optimizers = [Optimizer([one], lr=0.1) for one in model.parameters()]
    for batch in torch.utils.data.DataLoader(Data()):
        with torch.profiler.record_function("mine"):
            model(batch).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
"""


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TAPELINE_CACHE", "cache")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_every_leaves_the_other_steps_without_spans(script):
    trace = record("--every", "3", script(TRAINING))
    assert column(trace, "select in_full from steps order by step") == [1, 1, 0, 1, 0, 0]
    assert column(trace, "select step from spans where name = 'mine' order by step") == [0, 1, 3]


def test_steps_phases_lines_and_layers_are_recorded(script):
    program = script(TRAINING)
    (notice,) = cli("run", "-q", "-o", "run.tape", program).stderr.splitlines()
    assert "needs a C++ compiler" in notice
    assert "--engine kineto" in notice
    trace = tapeline.load("run.tape")
    assert column(trace, "select code from health where code != 'torn_sample'") == ["no_operators"]
    assert column(trace, "select step from spans where name = 'mine'") == list(range(6))
    # No part is shorter than its sleep, and the parts add up, so none has another's time.
    planted = {"data": 10, "forward": 30, "backward": 40, "optimizer": 20}
    for part, ms in planted.items():
        assert value(trace, f"select min({part}_ns) from steps") >= ms * MS, part
    total = " + ".join(f"{part}_ns" for part in (*planted, "other"))
    assert value(trace, f"select bool_and({total} = dur_ns and other_ns >= 0) from steps")
    summary = trace.summary().data
    assert summary["modules"][0]["module"] == "1"
    assert line_of(program, "layer") in [line["line"] for line in summary["lines"][:2]]
    assert (summary["peak"], summary["overhead"]) == (None, None)
    verb("report", "run.tape", "-o", "page.html")


def test_chosen_steps_are_recorded(script):
    trace = record("--steps", "2:5", script(TRAINING))
    assert column(trace, "select step from steps") == [2, 3, 4]
    assert value(trace, "select min(forward_ns) from steps") >= 30 * MS
    assert value(trace, "select count(*) from spans where name = 'mine'") == 3


def test_time_in_an_operator_is_not_called_python(script):
    program = script("""
        import time, torch
        model, x = torch.nn.Linear(500, 500), torch.ones(500, 500)
        for _ in range(5):
            end = time.perf_counter() + 0.1
            model(x)
            while time.perf_counter() < end:
                x @ x  # product
    """)
    trace = record(program)
    assert value(trace, "select count(*) from steps") == 5
    assert "python_bound" not in column(trace, "select code from findings")
    assert rows(trace, "from samples where not in_operator") == []
    first = trace.summary().data["lines"][0]
    assert (first["line"], first["python_ns"]) == (line_of(program, "product"), None)


@pytest.mark.parametrize(
    "where", ["loop()", "t = threading.Thread(target=loop); t.start(); t.join()"]
)
def test_memory_stays_flat_with_no_module_and_no_optimizer(script, where):
    program = script(f"""
        import resource, threading, torch
        def loop():
            x = torch.ones(2)
            for _ in range(150_000):
                x.neg()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        {where}
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    assert int(cli("run", "-q", "--no-memory", program).stdout) * 1024 < 20 * MIB


def test_a_ring_keeps_the_latest_steps(script):
    program = script("""
        import torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for _ in range(12_000):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """)
    trace = record("--ring", "1MB", program)
    assert sum(file.stat().st_size for file in Path("run.tape").iterdir()) <= 1_000_000
    assert value(trace, "select max(step) from steps") == 11_999
    assert {"ring", "no_operators"} <= set(column(trace, "select code from health"))


def test_it_pauses_and_resumes(script):
    program = script("""
        import os, time, torch
        model = torch.nn.Identity()
        while not os.path.exists("stop"):
            model(1)
            open("ready", "w").close()
            time.sleep(0.005)
    """)
    command = [TAPELINE, "run", "-q", "-o", "run.tape", program]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        try:
            wait_until(Path("ready").exists)
            assert verb("pause", "run.tape").stdout == "Paused 1 process.\n"
            assert verb("resume", "run.tape").stdout == "Resumed 1 process.\n"
            for _ in range(20):
                Path("ready").unlink()
                wait_until(Path("ready").exists)
        finally:
            Path("stop").touch()
        assert len(job.stderr.readlines()) == 1
    trace = tapeline.load("run.tape")
    nested = "select count(parent_id) from spans where name = 'forward pass'"
    assert value(trace, nested) == 0
    assert {"paused", "no_operators"} <= set(column(trace, "select code from health"))


def test_the_program_does_what_it_does_alone(script):
    program = script("""
        import copy, pickle, sys, torch, torch.utils.checkpoint
        torch.manual_seed(0)
        class Net(torch.nn.Module):
            def __init__(self, breaks=False):
                super().__init__()
                self.a, self.b, self.breaks = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), breaks
            def forward(self, x):
                with torch.autograd.profiler.record_function("inside"):
                    x = self.a(x)
                    if self.breaks:
                        print("break")
                return self.b(x).relu()
        def backend(graph, inputs):
            print("graph", [str(node.op) for node in graph.graph.nodes])
            return graph
        x = torch.ones(2)
        print(torch.jit.script(Net())(x), torch.jit.trace(Net(), x)(x))
        print(torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.ReLU())).code)
        print(pickle.loads(pickle.dumps(copy.deepcopy(Net())))(x))
        print(torch.func.vmap(torch.func.grad(lambda x, net=Net(): net(x).sum()))(x[None]))
        for strict in (False, True):
            print(torch.export.export(Net(), (x,), strict=strict).module()(x))
        print(torch.compile(Net(), backend=backend, fullgraph=True)(x))
        in_place = Net()
        in_place.compile(backend=backend)
        print(in_place(x))
        model = Net(breaks=True)
        optimizer = torch.optim.Adam(model.parameters())
        @torch.compile(backend=backend)
        def train():
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(3):
            train()
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
        torch.__future__.set_swap_module_params_on_conversion(True)
        model = Net()
        print(model(x).tolist())
        print(model.double().b.weight, sys.getprofile(), torch.autograd._profiler_enabled())
        with torch.profiler.profile() as own:
            model(x.double())
        print([event.name for event in own.events()])
    """)
    quiet = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    alone = execute(sys.executable, Path(program).absolute(), env=quiet)
    recorded = cli("run", "-q", "-o", "run.tape", Path(program).absolute(), env=quiet)
    assert recorded.stdout == alone.stdout
    assert len(recorded.stderr.splitlines()) == len(alone.stderr.splitlines()) + 1


@pytest.mark.parametrize("options", [{"engine": "native"}, {"gpu": "events"}])
def test_what_needs_the_shim_is_refused_however_it_is_asked_for(script, options):
    program = script("import tapeline; print(tapeline.is_recording())")
    flags = [f"--{name}={chosen}" for name, chosen in options.items()]
    message = refusal("run", *flags, program).partition(": ")[2].strip()
    assert "needs a C++ compiler" in message or "no GPU" in message
    call = f"import tapeline; tapeline.start(**{options})"
    assert message in execute(sys.executable, "-c", call, status=1).stderr
    asked = {"TAPELINE_TRACE": "run.tape", "TAPELINE_OPTIONS": json.dumps(options)}
    done = execute(sys.executable, program, env=asked)
    assert (done.stdout, message in done.stderr) == ("False\n", True)
    assert not list(Path().glob("*.tape"))


def test_the_doctor_names_the_remedy():
    assert "needs a C++ compiler" in cli("doctor", status=1).stdout


def test_a_stand_in_for_torchs_profiler_still_has_operators(script):
    program = script("""
        import torch
        from tapeline.compat import profiler
        for _ in range(2):
            with profiler.profile(record_shapes=True) as found:
                torch.ones(3).exp()
            print([event.input_shapes for event in found.events() if event.name == "aten::exp"])
    """)
    for done in (execute(sys.executable, program), cli("run", "-q", "-o", "run.tape", program)):
        assert done.stdout == "[[[3]]]\n" * 2
    assert rows(tapeline.load("run.tape"), "from spans where kind = 'op'") == []


def test_the_gate_does_not_pass_a_run_that_lost_its_operators(script, monkeypatch):
    program = script("""
        import sys, time, torch, tapeline
        for _ in range(20):
            time.sleep(float(sys.argv[1]))
            tapeline.step()
    """)
    cli("run", "-q", "-o", "after.tape", program, 0.001)
    monkeypatch.delenv("CXX")
    monkeypatch.delenv("TAPELINE_CACHE")
    cli("run", "-q", "-o", "before.tape", program, 0.01)
    gate = tapeline.load("before.tape").diff("after.tape", fail_over=10).data["gate"]
    assert gate["verdict"] == "unknown"
    assert "operators: True, then False" in gate["message"]
