"""The headline step is the one that a person means, and other work stands apart."""

import time

import pytest
from loop_support import Program, kinds, stages
from support import MS, column, record, rows, value

import tapeline
from tapeline.events import Label
from tapeline.record.engines import native


def training(between, steps=21, every=5):
    program = Program()
    for step in range(steps):
        if step % every == every - 1:
            between(program)
        program.train()
    return program.trace()


def evaluate(program, **call):
    for _ in range(10):
        program.call(20, 6, **{"gradients": False, "items": 64} | call)


@pytest.mark.parametrize("gradients", [False, True])
def test_an_evaluation_is_no_part_of_the_training_step(gradients):
    trace = training(lambda program: evaluate(program, gradients=gradients))
    assert kinds(trace) == [("train", "Net", 20, 40), ("evaluation", "Net", 4, 60)]
    summary = trace.summary().data
    assert summary["steps"]["parts_ns"]["forward"] == 10 * MS
    assert [one["items_per_s"] for one in summary["steps"]["kinds"]] == pytest.approx(
        [800, 640 / 0.06]
    )
    assert summary["findings"] == []
    assert stages(trace) == {"startup": 40, "train": 800, "evaluation": 240}
    query = (
        "select step, dur_ns, forward_ns, evaluation_ns, kind, items from steps limit 2 offset 3"
    )
    assert rows(trace, query) == [
        (3, 40 * MS, 10 * MS, 0, "train", 32),
        (4, 100 * MS, 10 * MS, 60 * MS, "train", 32),
    ]
    assert value(trace, "select count(*) from spans where step = 4 and name = 'aten::mm'") == 11


def test_an_evaluation_has_all_that_its_function_does():
    def between(program):
        with program.inside(5, "score"):
            program.python(19, 30)
            evaluate(program)
            program.python(21, 50)

    (_, _, _, step_ms), (kind, _, count, ms) = kinds(training(between))
    assert (kind, count) == ("evaluation", 4)
    assert ms == pytest.approx(140, abs=1)
    assert step_ms == pytest.approx(40, abs=0.3)


def test_an_evaluation_has_its_own_batches():
    program = Program()
    for step in range(12):
        for _ in range(3 * (step % 4 == 3)):
            program.fetch(19, 7)
            program.call(20, 3, gradients=False)
        program.fetch(9, 2)
        program.train()
    assert kinds(program.trace()) == [("train", "Net", 11, 42), ("evaluation", "Net", 3, 30)]


@pytest.mark.parametrize("function", ["validate", "Runner._run_eval_loop", "test"])
def test_a_name_tells_an_evaluation_in_every_step(function):
    def between(program):
        with program.inside(5, function):
            evaluate(program)

    assert kinds(training(between, every=1)) == [
        ("train", "Net", 20, 40),
        ("evaluation", "Net", 21, 60),
    ]


def test_so_does_the_mode_of_the_model_that_learns():
    trace = training(lambda program: evaluate(program, mode="eval"), every=1)
    assert [kind for kind, *_ in kinds(trace)] == ["train", "evaluation"]


@pytest.mark.parametrize(
    "call",
    [{"model": "Teacher", "mode": "eval"}, {"model": "Net"}, {"model": "Net", "mode": "eval"}],
    ids=["a teacher", "a target from the model itself", "labels for the same batch"],
)
def test_what_every_step_needs_is_part_of_it(call):
    trace = training(lambda program: program.call(9, 6, gradients=False, **call), every=1)
    assert kinds(trace) == [("train", "Net", 20, 46)]


def test_so_is_what_is_learnt_from_now_and_then():
    trace = training(lambda program: program.backward(9, 4, program.call(8, 1)))
    assert kinds(trace) == [("train", "Net", 20, 41)]


def test_a_rollout_is_no_slow_step():
    program = Program()
    for _ in range(3):
        for _ in range(50):
            program.call(5, 1, gradients=False, items=4)
            program.python(6, 3)
        for _ in range(8):
            program.train()
    trace = program.trace()
    assert kinds(trace)[1] == ("generation", "Net", 3, 200)
    assert kinds(trace)[0][3] == pytest.approx(40, abs=0.3)
    assert "slow_step" not in column(trace, "select code from findings")
    assert rows(trace, "select dur_ns, generation_ns, other_ns from steps where step = 8") == [
        (240 * MS, 200 * MS, 200 * MS)
    ]


def test_nor_is_acting_between_any_two_updates():
    program = Program()
    for _ in range(12):
        for _ in range(10):
            program.call(5, 1, gradients=False, items=1)
            program.python(6, 3)
        program.train()
    assert kinds(program.trace()) == [("train", "Net", 11, 40), ("generation", "Net", 12, 40)]


def test_small_batches_that_a_loader_gives_are_no_rollout():
    program = Program()
    for _ in range(3):
        for _ in range(5):
            program.fetch(19, 1)
            program.call(20, 3, gradients=False, items=4, mode="eval")
        for _ in range(8):
            program.train()
    assert [kind for kind, *_ in kinds(program.trace())] == ["train", "evaluation"]


def test_an_evaluation_after_each_step_may_have_the_batch_size_of_training():
    program = Program()
    for _ in range(12):
        program.train()
        program.call(20, 6, gradients=False, mode="eval")
    assert kinds(program.trace()) == [("train", "Net", 11, 40), ("evaluation", "Net", 12, 6)]


def test_a_batch_that_is_generated_for_each_step_is_part_of_it():
    def between(program):
        with program.inside(5, "generate_targets"):
            program.call(30, 6, "Teacher", gradients=False)

    assert kinds(training(between, every=1)) == [("train", "Net", 20, 46)]


def test_an_evaluation_that_compiles_is_warm_up():
    compiles = iter([300, 0, 0, 0])

    def between(program):
        evaluate(program)
        if ms := next(compiles):
            with program.span(20, Label("compile", "compile")):
                program.python(20, ms)
        evaluate(program)

    assert kinds(training(between))[1] == ("evaluation", "Net", 3, 120)


def test_advice_on_a_rollout_is_spread_over_the_steps():
    def between(program):
        with program.inside(5, "collect_rollouts"):
            for _ in range(4):
                program.call(30, 1, gradients=False)
                program.python(31, 99)

    (finding,) = training(between).summary().data["findings"]
    assert (finding["code"], finding["line"]) == ("python_bound", 31)
    assert finding["cost_ns"] == pytest.approx(4 * 396 * MS / 20, rel=0.01)


def test_a_checkpoint_stands_apart_and_is_a_finding():
    trace = training(lambda program: program.in_torch(7, "save", 100))
    assert kinds(trace) == [("train", "Net", 20, 40), ("checkpoint", None, 4, 100)]
    assert rows(trace, "select code, line, cost_ns from findings") == [("checkpoint", 7, 20 * MS)]
    assert value(trace, "select sum(checkpoint_ns) from steps") == 400 * MS


def test_a_checkpoint_has_the_work_on_its_file_but_not_the_reading_of_every_step():
    program = Program()
    for step in range(21):
        program.python(4, 2, "library", "io")
        program.train()
        if step % 5 == 1:
            program.python(6, 30, "library", "io")  # opens
            program.in_torch(7, "save", 100)
            program.python(8, 70, "disk")  # fsync
    trace = program.trace()
    assert kinds(trace) == [("train", "Net", 20, 42), ("checkpoint", None, 4, 200)]
    assert rows(trace, "select code, line, cost_ns from findings") == [("checkpoint", 7, 40 * MS)]


def test_each_model_of_a_sweep_has_its_own_steps_and_warm_up():
    program = Program()
    for model, ms in (("Net", 20), ("Net#2", 1), ("Net#3", 30)):
        program.python(3, 100)
        for step in range(10):
            program.call(9, 1, f"Loss#{model}{step}")
            program.train(ms * (2 if step == 0 else 1), model)
    trace = program.trace()
    assert kinds(trace) == [
        ("train", "Net#3", 9, 121),
        ("train", "Net", 9, 81),
        ("train", "Net#2", 9, 5),
    ]
    assert column(trace, "select step from steps where warm_up") == [0, 10, 20]
    assert stages(trace)["other"] == 200
    summary = trace.summary().data
    assert (summary["modules"][0]["model"], summary["modules"][0]["total_ns"]) == ("Net#3", 90 * MS)
    assert summary["findings"] == []
    per_step = {row["model"]: row["total_per_step_ns"] for row in trace.top("module").data}
    assert [per_step[model] for model in ("Net", "Net#2", "Net#3")] == [60 * MS, 3 * MS, 90 * MS]


def test_models_that_take_turns_or_are_new_in_each_step_are_no_sweep():
    turns, copies = Program(), Program()
    for step in range(12):
        turns.backward(9, 1, turns.call(8, 30 if step < 6 else 1, "Generator"))
        turns.train(model="Critic")
        copies.train(model=f"Net#{step}")
    assert [count for _, _, count, _ in kinds(turns.trace())] == [11]
    assert kinds(copies.trace()) == [("train", None, 11, 40)]


def test_models_that_are_only_called_have_their_own_steps_too():
    program = Program()
    for model, ms in (("Small", 2), ("Large", 9)):
        program.python(3, 100)
        for _ in range(8):
            program.call(5, ms, model, gradients=False)
    assert kinds(program.trace()) == [("call", "Large", 7, 9), ("call", "Small", 7, 2)]


def test_a_model_that_is_called_now_and_then_stands_apart():
    program = Program()
    for _ in range(3):
        for _ in range(10):
            program.call(5, 8, "Denoiser", gradients=False)
        program.call(6, 40, "Decoder", gradients=False)
    assert kinds(program.trace()) == [("call", "Denoiser", 29, 8), ("call", "Decoder", 3, 40)]


def test_batches_of_an_evaluation_that_are_declared_as_steps_are_another_kind():
    program = Program()
    for _ in range(3):
        for _ in range(6):
            program.train()
            program.step()
        for _ in range(4):
            program.call(20, 6, gradients=False, mode="eval")
            program.step()
    trace = program.trace()
    assert kinds(trace) == [("train", "Net", 17, 40), ("call", "Net", 11, 6)]
    assert stages(trace)["evaluation"] == 72


def test_a_hand_written_update_ends_a_step_and_is_its_optimizer():
    program = Program()
    for step in range(13):
        if step % 4 == 2:
            evaluate(program)
        for _ in range(2):
            program.backward(11, 20, program.call(10, 10))
            program.operator(12, 1, "aten::add_", shapes="[[],[]]")  # a running loss
        for _ in range(3):
            program.operator(13, 2, "aten::sub_")
    trace = program.trace()
    assert kinds(trace) == [("train", "Net", 12, 68), ("evaluation", "Net", 3, 60)]
    steps = trace.summary().data["steps"]
    assert (steps["found_by"], steps["parts_ns"]["optimizer"]) == ("hand-written updates", 6 * MS)
    assert steps["kinds"][0]["items"] == 64


REAL = """
    import sys, torch
    from torch import nn
    net, teacher = nn.Linear(8, 8), nn.Linear(8, 8).eval()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(12):
        for phase in ["train", "train"] + ["check"] * 3 * (step % 4 == 1):
            with torch.set_grad_enabled(phase == "train" or "forgets" in sys.argv):
                batch = torch.ones(4 if phase == "train" else 16, 8)
                loss = net(batch).sum()
            if phase == "train":
                with torch.no_grad():
                    target = teacher(batch).sum()
                (loss - target).backward()
        if "by hand" in sys.argv:
            with torch.no_grad():
                for weight in net.parameters():
                    weight -= 0.1 * weight.grad
        else:
            optimizer.step()
"""


@pytest.mark.parametrize("arguments", [(), ("forgets",)])
def test_a_recorded_loop_that_evaluates_on_the_line_that_trains(torch, script, arguments):
    trace = record(script(REAL), *arguments)
    found = trace.summary().data["steps"]["kinds"]
    assert [(one["kind"], one["count"] + one["warm_up"], one["items"]) for one in found] == [
        ("train", 12, 8),
        ("evaluation", 3, 48),
    ]
    assert column(trace, "select step from steps where evaluation_ns > 0") == [1, 5, 9]


def test_a_recorded_update_by_hand(torch, script):
    trace = record(script(REAL.replace('["check"] * 3 * (step % 4 == 1)', "[]")), "by hand")
    assert rows(trace, "select count(*), min(items), max(items) from steps") == [(12, 8, 8)]
    assert column(trace, "select distinct phase from spans where name = 'aten::sub_'") == [
        "optimizer"
    ]


def test_the_first_declared_step_leaves_out_the_start_of_the_recorder(torch, monkeypatch):
    adopt = native._adopt_tensors
    monkeypatch.setattr(native, "_adopt_tensors", lambda *a: (time.sleep(0.2), adopt(*a)))
    with tapeline.profile() as recording:
        torch.ones(2)
        tapeline.step()
    assert value(recording.trace, "select start_ns from steps") > 200 * MS


def test_what_comes_before_the_first_call_in_a_declared_step_is_set_up():
    program = Program()
    program.python(1, 500)
    for _ in range(5):
        program.train()
        program.step()
    parts = program.trace().summary().data["stages"][0]["startup"]["parts"]
    assert {one["kind"]: one["total_ns"] / MS for one in parts} == {"setup": 500, "first_call": 40}


def test_ranges_that_cross_lose_no_step(torch):
    """As torch's profiler opens its next step inside the optimizer's, under Lightning."""
    model, ranges = torch.nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def closure():
        if ranges:
            ranges.pop().__exit__(None, None, None)
        ranges.append(torch.profiler.record_function("ProfilerStep#0").__enter__())
        model(torch.ones(2)).sum().backward()

    with tapeline.profile() as recording:
        for _ in range(6):
            optimizer.step(closure)
            torch.ones(2).neg()
        ranges.pop().__exit__(None, None, None)
    assert column(recording.trace, "select step from steps") == [0, 1, 2, 3, 4, 5]
    assert "optimizer" not in column(
        recording.trace, "select phase from spans where name = 'aten::neg'"
    )
