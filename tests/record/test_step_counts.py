"""Steps that torch's own ranges do not show: of a compiled optimizer, and of an update by hand."""

import gc
import json
import sys
import weakref

import pytest
from point_support import points
from support import codes, column, execute, rows, value

import tapeline
from tapeline.events.kinds import Kind

STEP_RANGES = "select name from spans where name like 'Optimizer.step#%' order by start_ns"


def counts(sign):
    events, found = points("run.tape", Kind.STEP_COUNT)
    named = zip(found.label, found.value.tolist(), strict=True)
    return sorted({count for label, count in named if events.labels[label].name == f"{sign} 0"})


@pytest.fixture
def optimizers(torch):
    class Plain(torch.optim.Optimizer):
        """With no graph break in its step, which torch's own have."""

        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad, alpha=self.defaults["lr"])

    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    torch.optim.SGD([torch.ones(1)], lr=1)  # so that the base class's step has hooks too
    torch._dynamo.reset()
    yield {"SGD": torch.optim.SGD, "Plain": Plain, "Derived": Derived}
    torch._dynamo.reset()


def compiled_loop(torch, optimizer_class, compiled, backend="eager"):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = optimizer_class(model.parameters(), lr=1.0)

    def train(update):
        model(torch.ones(2)).backward()
        update()
        optimizer.zero_grad()

    if compiled == "all":
        return model, torch.compile(lambda: train(optimizer.step), backend=backend)
    update = optimizer.step if compiled == "step" else lambda: optimizer.step()
    update = torch.compile(update, backend=backend)
    return model, lambda: train(update)


@pytest.mark.parametrize("compiled", ["step", "caller", "all"])
@pytest.mark.parametrize("name", ["SGD", "Plain", "Derived"])
def test_a_compiled_optimizer_is_counted_and_not_compiled_again(torch, optimizers, name, compiled):
    model, train = compiled_loop(torch, optimizers[name], compiled)
    train(), train()
    with torch._dynamo.config.patch(error_on_recompile=True):
        with tapeline.profile("run.tape", steps="2:5") as recording:
            for _ in range(7):
                train()
        train()
    assert model.weight.tolist() == [[-10, -10]]
    assert column(recording.trace, "select step from steps") == [2, 3, 4]
    assert counts("optimizer_steps") == [2, 3, 4, 5]
    assert set(column(recording.trace, STEP_RANGES)) == {f"Optimizer.step#{name}.step"}
    assert codes(recording.trace) == []
    if name != "Plain":
        updates = (
            "select phase from spans where name = 'aten::_foreach_add_' or name = 'aten::add_'"
        )
        assert set(column(recording.trace, updates)) == {"optimizer"}


@pytest.mark.parametrize("name", ["SGD", "Plain"])
def test_inductors_update_is_in_the_optimizers_range(torch, optimizers, name):
    _, train = compiled_loop(torch, optimizers[name], "step", "inductor")
    train()
    with tapeline.profile() as recording:
        for _ in range(3):
            train()
    phases = "select phase, step from spans where name like 'compiled %' order by step"
    assert rows(recording.trace, phases) == [("optimizer", step) for step in range(3)]
    assert column(recording.trace, STEP_RANGES) == [f"Optimizer.step#{name}.step"] * 3


def test_the_compiler_makes_the_same_graphs_as_without_tapeline(script):
    program = script("""
        import json, sys, torch
        if sys.argv[1:]:
            import tapeline
            tapeline.start("run.tape")
        graphs = []
        def backend(graph, _):
            graphs.append(graph.code)
            return graph
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
        other = torch.optim.Adam([model.bias], lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        @torch.compile(backend=backend)
        def train(x):
            model(x).backward()
            optimizer.step()
            other.step()
            schedule.step()
        for _ in range(4):
            train(torch.ones(2))
        breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
        frames = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER
        print(json.dumps([graphs, model.weight.tolist(), frames.total(), breaks]))
    """)
    bare, recorded = (execute(sys.executable, program, *more) for more in ((), ("record",)))
    expected, found = json.loads(bare.stdout), json.loads(recorded.stdout)
    assert found[:2] == expected[:2]
    # With some Pythons, any hook makes the compiler leave out a frame that has no graph.
    assert found[2] <= expected[2]
    assert found[3] <= expected[3]
    assert counts("optimizer_steps") == [1, 1.5, 2, 2.5, 3, 3.5, 4]


def test_a_compiled_step_keeps_nothing_alive_and_needs_no_side_effects(torch, optimizers):
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    with tapeline.profile("run.tape"):
        for policy in ("silent", "error"):
            optimizer = optimizers["Plain"]([weight], lr=1)
            with torch._dynamo.config.patch(side_effect_replay_policy=policy):
                torch.compile(optimizer.step, backend="eager", fullgraph=True)()
            alive = weakref.ref(optimizer)
            del optimizer
            torch._dynamo.reset()
            gc.collect()
            assert alive() is None
    assert weight.item() == -2
    assert counts("optimizer_steps") == [1]


def test_a_compiled_step_that_raises_is_not_counted(torch, optimizers):
    def fail():
        raise KeyError

    weight = torch.nn.Parameter(torch.zeros(1))
    update = torch.compile(torch.optim.SGD([weight], lr=1).step, backend="eager")
    with tapeline.profile("run.tape") as recording:
        update()
        with pytest.raises(KeyError):
            update(torch.compiler.disable(fail))
        update(), update()
    assert counts("optimizer_steps") == [1, 2, 3]
    nested = """select count(*) from spans a join spans b on a.parent_id = b.id
        where a.name like 'Optimizer.step%' and b.name like 'Optimizer.step%'"""
    assert value(recording.trace, nested) == 0


def marked_steps():
    return points("run.tape", Kind.COUNTER)[1].value.tolist()


@pytest.mark.parametrize("gradients", ["backward", "grad", "checkpoint", "compiled"])
def test_updates_by_hand_are_counted_and_evaluations_are_not(torch, gradients):
    from torch.utils.checkpoint import checkpoint

    model, x = torch.nn.Linear(2, 1, bias=False), torch.ones(2, requires_grad=True)
    forward = {
        "checkpoint": lambda x: checkpoint(model, x, use_reentrant=True),
        "compiled": torch.compile(model, backend="aot_eager"),
    }.get(gradients, model)
    with tapeline.profile("run.tape", steps="3:6"):
        for step in range(8):
            with torch.no_grad():
                model(x), model(x)
            torch.autograd.grad(model(x), x)  # an attack
            torch.autograd.grad(model(x), model.weight, create_graph=True)  # a penalty
            tapeline.counter("step", step)
            if gradients == "grad":
                torch.autograd.grad(forward(x), model.weight)
            else:
                forward(x).backward()
    assert counts("backward_passes") == [3, 4, 5, 6]
    assert marked_steps()[-3:] == [3, 4, 5]


@pytest.mark.parametrize("steps", [range(2), range(1, 3), range(3, 5)])
def test_backward_passes_give_way_to_an_optimizer(torch, steps):
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=1)
    run = torch.autograd._engine_run_backward
    with tapeline.profile("run.tape", steps=f"{steps.start}:{steps.stop}") as recording:
        for step in range(6):
            for _ in range(6):
                tapeline.counter("step", step)
                (2 * weight).backward()
            optimizer.step()
    assert column(recording.trace, "select step from steps") == list(steps)
    assert marked_steps() == [step for step in steps for _ in range(6)]
    assert torch.autograd._engine_run_backward is run


def test_backward_passes_are_counted_only_for_chosen_steps(torch):
    with tapeline.profile("run.tape"):
        torch.ones(1, requires_grad=True).backward()
    assert counts("backward_passes") == []
