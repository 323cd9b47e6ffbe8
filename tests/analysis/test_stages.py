"""The whole run in stages, and start-up in its parts."""

import pytest
from loop_support import Program, stages
from support import MS, record

from tapeline.events import Label


def cold_start():
    program = Program()
    program.imports(1, "torch", 300)
    program.imports(2, "transformers", 200)
    program.in_torch(3, "load", 400)
    program.python(4, 50)
    program.call(5, 150, gradients=False)
    return program


def parts(summary):
    (startup,) = (one["startup"] for one in summary["stages"] if one["kind"] == "startup")
    return {(one["kind"], one["package"]): one["total_ns"] / MS for one in startup["parts"]}


@pytest.mark.parametrize("later_calls", [0, 10])
def test_start_up_divides_into_imports_weights_and_the_first_call(later_calls):
    program = cold_start()
    for _ in range(later_calls):
        program.call(5, 10, gradients=False)
    trace = program.trace()
    assert stages(trace) == {"startup": 1100} | ({"inference": 100} if later_calls else {})
    assert parts(trace.summary().data) == pytest.approx(
        {
            ("imports", "torch"): 300,
            ("imports", "transformers"): 200,
            ("weights", None): 400,
            ("setup", None): 50,
            ("first_call", None): 150,
        },
        abs=1,
    )
    shown = " ".join(str(trace.summary()).split())
    assert "imports 500 ms torch 300 ms, transformers 200 ms" in shown
    assert "loading weights 400 ms most at train.py:3" in shown


def test_a_compilation_in_the_first_call_is_a_part_of_its_own():
    program = Program()
    program.imports(1, "torch", 100)
    for step in range(5):
        program.fetch(8, 1)
        if not step:
            with program.span(9, Label("compile", "compile")):
                program.imports(9, "sympy", 700)
        program.train()
    found = parts(program.trace().summary().data)
    assert (found["compile", None], found["first_call", None]) == pytest.approx((700, 41), abs=1)


def test_generation_is_a_stage_whose_lines_are_shown():
    program = Program()
    for _ in range(6):
        program.train()
    with program.inside(20, "Model.generate"):
        for _ in range(20):
            program.call(50, 10, gradients=False, items=1)
            program.python(51, 40)
    trace = program.trace()
    assert stages(trace) == pytest.approx(
        {"startup": 40, "train": 200, "generation": 1000, "other": 0.5}, abs=1
    )
    (stage,) = (one for one in trace.summary().data["stages"] if one["kind"] == "generation")
    assert [(row["line"], round(row["self_ns"] / MS, -1)) for row in stage["lines"]] == [
        (51, 800),
        (100, 200),
    ]
    assert "Lines in generation" in str(trace.summary())


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_where_the_steps_are_a_sliver_the_whole_run_is_ranked(first):
    program = Program()
    for does_steps in (not first, first):
        for _ in range(10):
            program.train(1) if does_steps else program.operator(30, 100, "aten::svd")
    summary = program.trace().summary().data
    assert (summary["steps"]["count"], summary["per_step"]) == (9, False)
    assert (summary["operators"][0]["name"], summary["operators"][0]["self_ns"]) == (
        "aten::svd",
        1000 * MS,
    )
    assert summary["lines"][0]["line"] == 30


def test_a_long_start_makes_no_sliver_of_the_steps():
    program = Program()
    program.imports(1, "torch", 3000)
    for _ in range(10):
        program.train(1)
    assert program.trace().summary().data["per_step"]


def test_a_rate_is_of_the_same_steps_as_the_time_beside_it():
    program = Program()
    for ms in (100, *[2] * 10):
        program.call(5, ms, gradients=False)
    summary = program.trace().summary().data
    (layer,), (operator,) = summary["modules"], summary["operators"]
    assert layer["total_ns"] == operator["self_per_step_ns"] == 2 * MS
    assert layer["flops_per_s"] == operator["flops_per_s"] == 2 * 4096**3 / 0.002
    assert operator["calls_per_step"] == 1


def test_start_up_reaches_into_the_process_that_started_the_main_one(script, tmp_path):
    for name in ("slow_launcher", "slow_library"):
        (tmp_path / "site-packages" / name).mkdir(parents=True)
        (tmp_path / "site-packages" / name / "__init__.py").write_text(
            "import time\ntime.sleep(0.6)"
        )
    program = script("""
        import subprocess, sys, time, tapeline
        sys.path.append("site-packages")
        if len(sys.argv) == 1:
            import slow_launcher
            subprocess.run([sys.executable, __file__, "child"])
        else:
            import slow_library
            for _ in range(5):
                time.sleep(0.02)
                tapeline.step()
    """)
    trace = record(program)
    summary = trace.summary().data
    assert (summary["process"], stages(trace)["startup"] > 1200) == (1, True)
    stage = summary["stages"][0]
    assert sum(one["total_ns"] for one in stage["startup"]["parts"]) == stage["total_ns"]
    imports = {
        (one["package"], one["process"]): one["total_ns"] for one in stage["startup"]["parts"]
    }
    assert min(imports["slow_launcher", 0], imports["slow_library", 1]) > 400 * MS
