"""Phases, in programs that are no plain loop."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MS, column, rows, value

import tapeline

NAP_S, NAP_NS = 0.02, 20 * MS


def least(trace, part):
    """A stall of the machine lengthens some steps, and not all."""
    return value(trace, f"select min({part}_ns) from steps")


def test_micro_batches_with_the_backward_pass_on_its_own_thread(torch):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (time.sleep(NAP_S), x * 2)[1])
        backward = staticmethod(lambda _, gradient: gradient * 2)

    weight, seed = torch.ones(4, requires_grad=True), torch.ones(4)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with ThreadPoolExecutor(1) as engine, tapeline.profile() as recording:
        for _ in range(6):
            for _ in range(3):
                engine.submit(Slow.apply(weight).backward, seed).result()
            optimizer.step()
    assert least(recording.trace, "forward") >= 3 * NAP_NS
    assert least(recording.trace, "backward") < NAP_NS


@pytest.mark.parametrize("when", ["first", "between", "last"])
def test_a_closures_python_is_not_the_optimizers(torch, when):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure():
        time.sleep(NAP_S * (when == "first"))
        loss = model(torch.ones(8)).sum()
        time.sleep(NAP_S * (when == "between"))
        loss.backward()
        loss.detach().neg()
        time.sleep(NAP_S * (when == "last"))

    with tapeline.profile() as recording:
        for _ in range(10):
            optimizer.step(closure)
    trace = recording.trace
    assert 0 < least(trace, "optimizer") < NAP_NS / 2
    assert least(trace, "other") >= NAP_NS
    phases = dict(rows(trace, "select name, list(distinct phase) from spans group by name"))
    assert (phases["aten::neg"], "optimizer" in phases["aten::add_"]) == (["forward"], True)


def test_an_optimizer_of_the_users_keeps_its_own_work_beside_a_closures(torch):
    def direction(weight):
        time.sleep(NAP_S)
        return weight.grad.sign()

    class Signed(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            with torch.no_grad():
                model.weight.mul_(0.9)
                model.weight.sub_(direction(model.weight))

    model = torch.nn.Linear(8, 8)
    optimizer = Signed(model.parameters(), {})
    with tapeline.profile() as recording:
        for _ in range(4):
            optimizer.step(lambda: model(torch.ones(8)).sum().backward())
    assert least(recording.trace, "optimizer") >= NAP_NS
    assert column(
        recording.trace, "select distinct phase from spans where name = 'aten::sign'"
    ) == ["optimizer"]


def test_an_optimizer_that_steps_in_a_backward_hook(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2)))
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}
    for weight, optimizer in optimizers.items():
        optimizer.register_step_pre_hook(lambda *_: time.sleep(NAP_S))
        weight.register_post_accumulate_grad_hook(lambda one: optimizers[one].step())
    with tapeline.profile() as recording:
        for _ in range(6):
            model(torch.ones(8, 64)).sum().backward()
    trace = recording.trace
    assert value(trace, "select count(*) from steps") == 6
    assert least(trace, "optimizer") >= 2 * NAP_NS
    assert least(trace, "backward") < NAP_NS
    moments = "select count(*) from allocations where role = 'optimizer' and bytes = 4 * 64 * 64"
    assert value(trace, moments) == 4


def test_a_range_under_a_dispatch_mode_holds_the_forward_pass(torch):
    from torch.utils.flop_counter import FlopCounterMode

    class Slow(torch.nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            time.sleep(NAP_S)
            return x.relu()

    model = Slow(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for scope in (contextlib.nullcontext, torch.profiler.record_function):
        with FlopCounterMode(display=False), tapeline.profile() as recording:
            for _ in range(4):
                with scope("forward"):
                    loss = model(torch.ones(8)).sum()
                loss.backward()
                optimizer.step()
        assert least(recording.trace, "forward") >= NAP_NS


def test_all_that_a_loader_makes_the_loop_wait_for_is_data(torch):
    class Reshuffling(torch.utils.data.DataLoader):
        def __iter__(self):
            time.sleep(0.5)
            for batch in super().__iter__():
                yield batch.neg()

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tapeline.profile() as recording:
        for _ in range(2):
            for batch in Reshuffling(torch.ones(3, 2)):
                model(batch).sum().backward()
                optimizer.step()
    trace = recording.trace
    assert value(trace, "select data_ns / dur_ns from steps where step = 3") > 0.6
    assert column(trace, "select distinct phase from spans where name = 'aten::neg'") == ["data"]


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("hta/a100_nccl.json.gz", "torch.distributed.ddp.reducer::copy_bucket_to_grad"),
        ("kineto/resnet50_2021_06.json.gz", "aten::add"),
    ],
)
def test_all_on_autograds_thread_is_backward_in_an_imported_trace(shared, name, work):
    trace = tapeline.load(shared / "traces" / name)
    on_its_thread = (
        "tid in (select tid from spans where name like '%AccumulateGrad') and kind = 'op'"
    )
    assert (
        value(trace, f"select count(*) from spans where {on_its_thread} and name = '{work}'") > 90
    )
    assert column(trace, f"select distinct phase from spans where {on_its_thread}") == ["backward"]
    query = f"select sum(self_ns) from spans where {on_its_thread} and step is not null"
    assert value(trace, "select sum(backward_ns) from steps") >= value(trace, query)
