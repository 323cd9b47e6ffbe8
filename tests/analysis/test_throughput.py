"""Items a second, and the comparison of steps that hold different amounts of work."""

import pytest
from loop_support import Program
from support import MS, column

import tapeline


def calls(ms, items, count=30, **batch):
    program = Program()
    for _ in range(count):
        program.call(5, ms, items=items, gradients=False, **batch)
    return program.trace()


def headline(trace):
    return trace.summary().data["steps"]["kinds"][0]


def test_a_step_has_the_items_of_all_its_micro_batches():
    program = Program()
    for _ in range(6):
        for line in (7, 8):
            program.backward(9, 20, program.call(line, 10))
        program.train()
    found = headline(program.trace())
    assert (found["items"], found["items_per_s"]) == pytest.approx((96, 960))
    assert found["counted"] == "from the batches of Net"


def test_calls_that_share_a_backward_pass_add_up():
    program = Program()
    for _ in range(6):
        program.backward(9, 20, *[program.call(7, 1, items=1) for _ in range(20)])
        program.optimize(10, 1)
    assert headline(program.trace())["items"] == 20


def test_a_cell_that_is_called_for_each_token_does_not_give_the_batch():
    program = Program()
    for _ in range(6):
        links = [program.call(7, 1) for _ in range(4)] + [program.call(8, 1, "Head")]
        program.backward(9, 5, *links)
        program.optimize(10, 1)
    assert headline(program.trace())["items"] == 32


def test_what_the_program_declares_comes_first(torch):
    model = torch.nn.Linear(2, 2)
    with tapeline.profile() as recording:
        for tokens in (5, 100, 300):
            model(torch.ones(4, 2))
            tapeline.step(items=tokens)
    assert column(recording.trace, "select items from steps") == [5, 100, 300]
    found = headline(recording.trace)
    assert found["items_per_s"] == pytest.approx(found["items"] / found["mean_ns"] * 1e9)
    assert found["counted"] == "as told to tapeline.step()"


def test_steps_with_no_batch_have_no_rate():
    program = Program()
    for _ in range(5):
        program.python(1, 10)
        program.step()
    trace = program.trace()
    assert (headline(trace)["items_per_s"], column(trace, "select items from steps")) == (
        None,
        [None] * 5,
    )


@pytest.mark.parametrize(("ms", "verdict"), [(20, "passed"), (256, "failed")])
def test_the_gate_goes_by_the_time_per_item(ms, verdict):
    answer = calls(2, 1).diff(calls(ms, 64), fail_over=10)
    total = answer.data["time"]["total"]
    assert (answer.data["per"], answer.data["gate"]["verdict"]) == ("item", verdict)
    assert (total["before_ns"], total["after_ns"]) == (2 * MS, ms * MS / 64)
    assert answer.data["time"]["operators"][0]["after_ns"] == ms * MS / 64
    assert "all times are per item" in " ".join(str(answer).split())


def test_smaller_batches_do_not_pass_for_quicker_steps():
    assert calls(20, 64).diff(calls(10, 16), fail_over=10).data["gate"]["verdict"] == "failed"


def test_the_same_batch_in_another_shape_is_the_same_work():
    found = calls(10, 4, width=80).diff(calls(20, 40, width=8), fail_over=10).data
    assert (found["per"], found["gate"]["verdict"]) == ("step", "failed")


def test_items_of_another_size_are_not_judged():
    found = calls(10, 4, width=80).diff(calls(20, 64, width=8), fail_over=10).data
    assert found["gate"]["verdict"] == "unknown"
    assert "tapeline.step(items=N)" in found["gate"]["message"]


def test_slower_rollouts_fail_the_gate_although_the_step_is_the_same():
    def learning(ms):
        program = Program()
        for _ in range(12):
            with program.inside(5, "rollout"):
                program.call(6, ms, gradients=False, items=4)
            program.train()
        return program.trace()

    found = learning(50).diff(learning(100), fail_over=10).data
    assert found["time"]["total"]["verdict"] == "noise"
    assert [(row["name"], row["change_ns"]) for row in found["beside"]] == [("generation", 50 * MS)]
    assert found["gate"]["verdict"] == "failed"
    assert learning(50).diff(learning(50), fail_over=10).data["gate"]["verdict"] == "passed"
