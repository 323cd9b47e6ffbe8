"""Steps and phases, found without annotations."""

import itertools
import time

import pytest
from export_support import made, span
from support import MS, column, line_of, record, rows, value

import tapeline
from tapeline.events import Frame, Label, Process, StatedSteps
from tapeline.schema.layout import Origin

PARTS = "data_ns, forward_ns, backward_ns, optimizer_ns, comm_ns, other_ns"


@pytest.fixture
def nn(torch):
    return torch.nn


@pytest.mark.alone
def test_planted_sleeps_land_in_their_phases(torch, nn):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(0.03)
            return gradient

    class Model(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            time.sleep(0.02)
            return Slow.apply(x)

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            time.sleep(0.04)

    def collate(items):
        time.sleep(0.01)
        return torch.stack(items)

    with tapeline.profile() as recording:
        model = Model(2, 2)
        optimizer = Optimizer(model.parameters(), {})
        for batch in torch.utils.data.DataLoader(torch.ones(5, 2), collate_fn=collate):
            model(batch).sum().backward()
            time.sleep(0.05)
            optimizer.step()
    trace = recording.trace
    steps = rows(trace, f"select step, dur_ns, {PARTS} from steps")
    assert [step[0] for step in steps] == [0, 1, 2, 3, 4]
    assert all(total == sum(parts) for _, total, *parts in steps)
    least = [min(step[index] for step in steps) / MS for index in range(2, 8)]
    assert least == pytest.approx([12, 22, 32, 42, 0, 52], abs=3)
    phases = dict(rows(trace, "select distinct name, phase from spans"))
    expected = {"aten::stack": "data", "aten::addmm": "forward", "aten::mm": "backward"}
    assert expected.items() <= phases.items()
    assert phases["aten::uniform_"] is None


def test_without_an_optimizer_each_outermost_call_is_a_step(torch, nn):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Linear(2, 2)

        def forward(self, x):
            for _ in range(3):
                x = self.cell(x)
            return x

    model, head, x = Recurrent(), nn.Softmax(0), torch.ones(2)
    with tapeline.profile() as back_to_back, torch.no_grad():
        for _ in range(4):
            model(x)
    with tapeline.profile() as two_models, torch.no_grad():
        for _ in range(4):
            head(model(x))
    per_step = "select step, count(*) from spans where name = '{}' group by 1 order by 1"
    assert rows(back_to_back.trace, per_step.format("aten::linear")) == [(n, 3) for n in range(4)]
    assert rows(two_models.trace, per_step.format("aten::softmax")) == [(n, 1) for n in range(4)]


def test_two_optimizers_make_one_step(torch, nn):
    models = nn.Linear(2, 2), nn.Linear(2, 2)
    first, second = (torch.optim.SGD(model.parameters(), lr=0.001) for model in models)
    with tapeline.profile() as recording:
        for _ in range(3):
            models[0](torch.ones(2)).sum().backward()
            first.step()
            models[1](torch.ones(2)).sum().backward()
            second.step()
    steps = "select step from spans where name like 'Optimizer.step%' order by start_ns"
    assert column(recording.trace, steps) == [0, 0, 1, 1, 2, 2]


def test_steps_follow_optimizers_and_not_the_lines_that_call_them(torch, nn):
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.SGD([parameter], lr=0.001) for parameter in model.parameters()]
    with tapeline.profile() as in_a_loop:
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    with tapeline.profile() as from_two_lines:
        for _ in range(2):
            optimizers[0].step()
            optimizers[0].step()
    for recording in (in_a_loop, from_two_lines):
        assert value(recording.trace, "select count(*) from steps") == 4


def test_a_closure_is_not_the_optimizers_time(torch):
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.001)
    with tapeline.profile() as recording:
        optimizer.step(lambda: weight.exp().sum().backward())
    phases = dict(rows(recording.trace, "select distinct name, phase from spans"))
    assert [phases[name] for name in ("aten::exp", "ExpBackward0", "aten::add_")] == [
        "forward",
        "backward",
        "optimizer",
    ]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_each_wait_is_linked_to_the_worker_that_made_its_batch(script, start_method):
    program = script(f"""
        import os, time, torch, tapeline

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                with tapeline.span("item", index=index):
                    time.sleep(0.04)  # slow
                return index

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                Items(), num_workers=2, persistent_workers=True,
                multiprocessing_context="{start_method}")
            for length in (3, 6):
                for _, index in zip(range(length), loader):
                    tapeline.mark("got", index=int(index))
                    tapeline.step()
    """)
    trace = record(program)
    fetched = column(
        trace,
        """select (item.args->>'index')::int from flows
        join spans item on item.parent_id = from_id and item.name = 'item'
        join spans wait on wait.id = to_id and wait.name like 'enumerate(DataLoader)%'
        where flows.kind = 'batch' and item.start_ns < wait.start_ns + wait.dur_ns
        order by wait.start_ns""",
    )
    assert (
        fetched == column(trace, "select (args->>'index')::int from marks") == [0, 1, 2, *range(6)]
    )
    if start_method == "fork":
        assert value(trace, "select line from findings where code = 'data_wait'") == line_of(
            program, "slow"
        )


def test_a_collection_while_torch_is_imported_does_not_begin_the_first_step():
    clipping = Frame(0, "/torch/nn/utils/clip_grad.py", "<module>", 1, Origin.RUNTIME)
    spans = [span(Label("gc", "gc generation 0"), 0, 10, stack=1)]
    for start in (1000, 1100):
        spans.append(span(Label("op", "aten::norm"), start, start + 50, stack=1))
        spans.append(span("Optimizer.step#SGD.step", start + 50, start + 100))
    trace = made(spans, frames=[clipping])
    assert rows(trace, "select start_ns, optimizer_ns from steps") == [(1000, 100), (1100, 100)]


def test_counting_steps_gives_the_compiler_nothing_to_compile(torch):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")

    def frames_after_training():
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            step()
        return torch._dynamo.utils.counters["frames"]["total"]

    before = frames_after_training()
    with tapeline.profile():
        assert frames_after_training() == before > 0


@pytest.mark.parametrize(
    ("first", "lengths", "warm_up"),
    [(0, [10, 90, 10, 10, 10], 2), (7, [10, 90, 10, 10, 10], 0), (7, [90, 90, 10, 10, 10], 1)],
)
def test_of_a_part_of_a_run_only_a_slow_first_step_is_warm_up(first, lengths, warm_up):
    edges = [0, *itertools.accumulate(lengths)]
    stated = StatedSteps("optimizer steps", 0, edges, list(range(first, first + 5)))
    process = Process(0, pid=10, end_ns=edges[-1], stated_steps=stated)
    trace = made([span("work", 0, edges[-1])], processes=[process])
    assert trace.summary().data["steps"]["warm_up"] == warm_up
