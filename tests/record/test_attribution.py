"""Each operator's line and layer, backward pass included."""

import copy
import gc
import pickle
import time
import weakref

import pytest
import torch
from support import MS, cli, column, line_of, record, rows, value
from torch import nn
from torch.utils.checkpoint import checkpoint

import tapeline

pytestmark = pytest.mark.usefixtures("torch")


def here(marker):
    return line_of(__file__, marker)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        x = self.fc(x)  # fc
        return x.tanh()  # tanh


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def places(trace, name, columns="model, module"):
    return rows(trace, f"select {columns} from spans where name = '{name}' order by start_ns")


X = torch.ones(2, 4, requires_grad=True)


def test_backward_time_lands_on_the_forward_line():
    with tapeline.profile() as recording:
        Net()(X).sum().backward()
    trace = recording.trace
    where = "module, line, function, phase"
    forward = [(f"blocks.{n}.fc", here("fc"), "Block.forward", "forward") for n in (0, 1)]
    assert places(trace, "aten::addmm", where) == forward
    assert places(trace, "aten::mm", where) == [(*forward[n][:3], "backward") for n in (1, 1, 0, 0)]
    assert places(trace, "aten::tanh_backward", "module, line, file") == [
        (f"blocks.{n}", here("tanh"), __file__) for n in (1, 0)
    ]
    flows = rows(
        trace,
        """select a.name, b.name from flows join spans a on a.id = from_id
        join spans b on b.id = to_id where flows.kind = 'backward'""",
    )
    assert {("aten::addmm", "AddmmBackward0"), ("aten::tanh", "TanhBackward0")} <= set(flows)
    stack = places(trace, "aten::tanh", "stack")[0][0]
    assert stack[-1] == f"Block.forward ({__file__}:{here('tanh')})"
    assert any(frame.startswith("Net.forward (") for frame in stack)


def test_the_model_is_not_changed_or_kept_alive():
    model = Net()
    before = pickle.dumps(model)
    with tapeline.profile():
        output = model(X)
        assert pickle.dumps(model) == before
        gone = [weakref.ref(item) for item in (model, model.blocks[0].fc.weight, output)]
        gc.disable()
        try:
            del model, output
            assert [reference() for reference in gone] == [None] * 3
        finally:
            gc.enable()


def test_several_models_and_shared_modules():
    first = Net()
    second = copy.deepcopy(first)
    second.blocks[1] = second.blocks[0]
    borrower = nn.Sequential(first.blocks[1])
    with tapeline.profile() as recording:
        for model in (first, second, borrower):
            model(X)
    assert places(recording.trace, "aten::tanh") == [
        ("Net", "blocks.0"),
        ("Net", "blocks.1"),
        *[("Net#2", "blocks.0")] * 2,
        ("Sequential", "0"),
    ]


def test_a_root_that_is_entered_by_a_method_and_a_child_called_alone():
    model = Net()
    with tapeline.profile() as recording:
        model.forward(X)
        model.blocks[1](X)
    assert places(recording.trace, "aten::tanh") == [("Net", f"blocks.{n}") for n in (0, 1, 1)]


def test_dead_modules_and_code_do_not_lend_their_names():
    class Outer(Block):
        def forward(self, x):
            return nn.Sigmoid()(x)

    kinds = [nn.ReLU, nn.Tanh, nn.ELU] * 10
    with tapeline.profile() as recording:
        for number, kind in enumerate(kinds):
            kind()(X)
            exec(compile("\n" * number + "X.cos()", f"cell{number:02}", "exec"))
        Outer()(X)
    trace = recording.trace
    activations = (
        "select model from spans where parent_id is null and name ~ 'aten::(relu|tanh|elu)'"
    )
    assert column(trace, activations + " order by id") == [kind.__name__ for kind in kinds]
    assert places(trace, "aten::cos", "file, line") == [(f"cell{n:02}", n + 1) for n in range(30)]
    assert places(trace, "aten::sigmoid") == [("Outer", "")]


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    with tapeline.profile() as recording:
        Checkpointed()(X).sum().backward()
    trace = recording.trace
    where = "module, line, phase"
    assert places(trace, "aten::addmm", where) == [
        (f"blocks.{n}.fc", here("fc"), phase)
        for n, phase in ((0, "forward"), (1, "forward"), (1, "backward"), (0, "backward"))
    ]
    assert places(trace, "aten::mm", where) == [
        (f"blocks.{n}.fc", here("fc"), "backward") for n in (1, 1, 0, 0)
    ]


def test_a_custom_function_and_double_backward():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.pow(3)  # cube

        @staticmethod
        def backward(ctx, gradient):
            return gradient.neg()

    with tapeline.profile() as recording:
        Cube.apply(X).sum().backward()  # apply
        y = X.sin()  # sin
        (slope,) = torch.autograd.grad(y.sum(), X, create_graph=True)
        slope.sum().backward()
    trace = recording.trace
    assert places(trace, "aten::pow", "line") == [(here("cube"),)]
    assert (
        places(trace, "CubeBackward", "line")
        == places(trace, "aten::neg", "line")[:1]
        == [(here("apply"),)]
    )
    assert places(trace, "CosBackward0", "line") == [(here("sin"),)]


def test_backward_on_another_thread_than_forward():
    from concurrent.futures import ThreadPoolExecutor

    with tapeline.profile() as recording, ThreadPoolExecutor(1) as pool:
        there = pool.submit(lambda: X.exp()).result()  # there
        (there + X.sin()).sum().backward()  # here
    assert places(recording.trace, "ExpBackward0", "line") == [(here("there"),)]
    assert places(recording.trace, "SinBackward0", "line") == [(here("here"),)]


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_module():
    model = torch.jit.script(Net())
    with tapeline.profile() as recording:
        for _ in range(3):
            model(X)
    trace = recording.trace
    assert places(trace, "aten::tanh", "model, module, line") == [
        ("Net", f"blocks.{n}", here("tanh")) for n in (0, 1) * 3
    ]
    assert places(trace, "aten::addmm", "module")[:2] == [("blocks.0.fc",), ("blocks.1.fc",)]
    assert column(trace, "select step from steps") == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_a_decorated_function_can_be_scripted():
    @tapeline.span("scripted")
    def double(x):
        return torch.add(x, x)

    assert torch.jit.script(double)(X).equal(2 * X)


@pytest.mark.alone
def test_python_time_in_a_layer_counts_for_it():
    class Sleepy(Block):
        def forward(self, x):
            x = self.fc(x)
            time.sleep(0.2)
            return x

    model = nn.Sequential(Block(), Sleepy(), Block())
    with tapeline.profile() as recording:
        model(X)
    python = {row["module"]: row["python_ns"] or 0 for row in recording.trace.top("module").data}
    assert python["1"] == pytest.approx(200 * MS, rel=0.15)
    assert python["0"] + python["2"] < 50 * MS


def test_annotations_break_no_graph_and_compiling_is_kept_apart():
    @tapeline.span("decorated")
    def helper(x):
        return x.cos()

    class Annotated(Net):
        def forward(self, x):
            with tapeline.span("block", size=2):
                tapeline.push("pushed")
                x = helper(super().forward(x))
                tapeline.pop()
            if tapeline.is_recording():
                tapeline.mark("m")
            tapeline.counter("c", 1)
            tapeline.step()
            return x

    with tapeline.profile() as recording:
        torch._dynamo.reset()
        model = torch.compile(Annotated(), backend="eager", fullgraph=True, dynamic=False)
        for size in (2, 2, 2, 3, 3):
            model(torch.ones(size, 4))  # compiled call
    trace = recording.trace
    assert rows(trace, "select name, line from spans where kind = 'compile' order by id") == [
        (name, here("compiled call")) for name in ("compile", "recompile")
    ]
    ran = "select distinct model from spans where name = 'aten::cos' and phase = 'forward'"
    assert column(trace, ran) == ["Annotated"]
    assert next(row["calls"] for row in trace.top().data if row["name"] == "aten::cos") == 5
    assert column(trace, "select step from steps where not warm_up") == [1, 2, 4]
    assert value(trace, "select line from findings where code = 'recompile'") == here(
        "compiled call"
    )


def test_annotations_change_nothing_else_about_compiling():
    outside = tapeline.span("made outside")
    functions = [tapeline.span("f")(eval(f"lambda x: x + {n}")) for n in range(10)]

    def uses_outside(x):
        with outside:
            return x + 1

    def falls_back(x):
        tapeline.push("compiled away")
        x = x + 1
        torch._dynamo.graph_break()
        for _ in range(2):
            torch._dynamo.graph_break()
        tapeline.pop()
        return x

    with tapeline.profile() as recording:
        for function in (*functions, uses_outside):
            assert torch.compile(function, backend="eager", fullgraph=True)(X).equal(function(X))
        assert torch.compile(falls_back, backend="eager")(X).equal(X + 1)
    assert value(recording.trace, "select count(*) from spans where name = 'recompile'") == 0


@pytest.mark.slow
def test_inductors_regions_appear_by_name(script):
    program = script("""
        import torch

        @torch.compile
        def squash(x):
            return x.sin().sum()

        for _ in range(3):
            squash(torch.ones(8, requires_grad=True)).backward()
    """)
    trace = record(program, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    regions = (
        "select name, phase, function, count(*) from spans where name "
        "like 'compiled %' group by all order by 1"
    )
    assert rows(trace, regions) == [
        ("compiled backward", "backward", "squash", 3),
        ("compiled squash", "forward", "squash", 3),
    ]


def test_a_librarys_lines_are_folded_until_asked_for(script):
    library = script(
        """
        import torch

        class Model(torch.nn.Module):
            def forward(self, x):
                return x.exp()  # inner
        """,
        "site-packages/zoo/modeling.py",
    )
    program = script("import torch, zoo.modeling\nzoo.modeling.Model()(torch.ones(1))\n")
    trace = record(program, env={"PYTHONPATH": "site-packages"})
    inner = line_of(library, "inner")
    assert places(trace, "aten::exp", "line, library_line") == [(2, inner)]
    assert "modeling.py" not in str(trace.top("line", library=False))
    assert f"modeling.py:{inner}" in str(trace.top("line", library=True, limit=0))
    assert "return x.exp()" in cli("lines", "run.tape", "modeling.py").stdout


def test_source_comes_from_the_tape_however_it_was_saved(tmp_path):
    text = "\ufeffimport torch\r\n\x0c\r\ntorch.ones(3).exp()  # größe\r\n"
    (tmp_path / "program.py").write_bytes(text.encode())
    record("program.py")
    (tmp_path / "program.py").unlink()
    shown = cli("lines", "run.tape", "PROGRAM.PY", env={"COLUMNS": "120"}).stdout
    assert "3 torch.ones(3).exp()  # größe" in shown


def test_code_without_a_file():
    program = """import torch, linecache
cell = "pass\\ntorch.ones(1).sin()\\n"
linecache.cache["<cell 1>"] = (0, None, cell.splitlines(True), "<cell 1>")
exec(compile(cell, "<cell 1>", "exec"))
torch.ones(1).cos()"""
    trace = record("-c", program)
    found = {(row["file"], row["line"]): row["source"] for row in trace.top("line").data}
    assert found["<cell 1>", 2] == "torch.ones(1).sin()"
    assert found["<string>", 5] == "torch.ones(1).cos()"


def test_rankings_agree_with_each_other_and_with_the_spans():
    with tapeline.profile(sample=False) as recording:
        Net()(X).sum().backward()
    trace = recording.trace
    trace._events.processes[0].event_costs_ns = {}  # so that nothing is taken out
    whole = value(trace, "select sum(dur_ns) from spans where parent_id is null")
    for by in ("op", "shape", "line", "function"):
        assert sum(row["self_ns"] for row in trace.top(by).data) == whole
    tree = {row["module"]: row for row in trace.top("module").data}
    assert list(tree)[:2] == ["", "blocks"]
    assert tree["blocks"]["total_ns"] == tree["blocks.0"]["total_ns"] + tree["blocks.1"]["total_ns"]
    assert tree["blocks.0.fc"]["flops"] == 3 * 2 * 2 * 4 * 4
    line = f"select forward_ns + backward_ns, flops from lines where line = {here('fc')}"
    assert rows(trace, line) == [(sum(tree[f"blocks.{n}.fc"]["total_ns"] for n in (0, 1)), 384)]
