import itertools
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from diff_support import PROGRAM, Job, changed, run
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, MS, cli, execute, line_of, refusal

import tapeline
from tapeline.analysis.diff.matching import match_lines
from tapeline.analysis.diff.statistics import student_t

TABLES = ("phases", "modules", "lines", "operators")
SLOWER = changed(3, ms=5)  # blocks.1.fc, on line 4: 3 ms more, which is 30% of the step


@pytest.fixture(scope="module")
def before():
    return run(seed=1000)


def blamed(section):
    """Each table's rows that are beyond noise."""
    return {
        table: names
        for table in TABLES
        if (names := [row["name"] for row in section[table] if row["verdict"] != "noise"])
    }


def holds(row, ms):
    return row["low_ns"] <= ms * MS <= row["high_ns"]


def codes(found):
    return [warning["code"] for warning in found["warnings"]]


def words(answer):
    return " ".join(str(answer).split())


def test_a_slowdown_is_blamed_on_its_phase_module_line_and_operator():
    found = run(noise=0).diff(run(SLOWER, steps=25, noise=0), fail_over=10).data
    assert blamed(found["time"]) == {
        "phases": ["forward"],
        "modules": ["blocks.1.fc"],
        "lines": ["train.py:4"],
        "operators": ["aten::addmm"],
    }
    for row in (found["time"]["total"], *(found["time"][table][0] for table in TABLES)):
        assert row["change_ns"] == pytest.approx(3 * MS, abs=10)
    assert found["time"]["total"]["before_ns"] == pytest.approx(10 * MS, rel=1e-4)  # no warm-up
    assert (found["before"]["steps"], found["after"]["steps"]) == (39, 24)
    assert found["gate"] == {"percent": 10, "failed": True}
    assert found["warnings"] == []


def test_the_gate_needs_the_whole_interval_over_the_limit(before):
    after = run(SLOWER)
    step = before.diff(after).data["time"]["total"]
    low = 100 * step["low_ns"] / step["before_ns"]
    assert 15 < low < 30
    assert before.diff(after, fail_over=low - 0.1).data["gate"]["failed"]
    passed = before.diff(after, fail_over=low + 0.1)
    assert not passed.data["gate"]["failed"]
    assert "too large to rule out" in words(passed)


def test_a_speed_up_passes(before):
    answer = run(SLOWER).diff(before, fail_over=0)
    assert answer.data["time"]["total"]["verdict"] == "faster"
    assert not answer.data["gate"]["failed"]
    assert re.match(r"The step takes 2\d% less time", str(answer))


@pytest.mark.parametrize("machine", [0.6, 1.3, 1.9])
def test_a_change_of_machine_is_no_alarm_and_hides_none(before, machine):
    options = {"machine": machine, "noise": 0.04, "seed": round(machine * 10)}
    same = before.diff(run(**options), fail_over=0)
    assert same.data["time"]["total"]["verdict"] == "noise"
    assert blamed(same.data["time"]) == {}
    assert "put down to the machine" in words(same)
    found = before.diff(run(SLOWER, **options), fail_over=10).data
    assert found["gate"]["failed"]
    assert holds(found["time"]["total"], 3 * found["time"]["total"]["before_ns"] / (10 * MS))
    assert blamed(found["time"])["modules"] == ["blocks.1.fc"]


def test_no_machine_explains_five_times_the_time(before):
    answer = before.diff(run(machine=5), fail_over=10)
    assert answer.data["gate"]["failed"]
    assert "A factor of 2.5 is put down to the machine" in words(answer)


def test_the_costliest_operator_cannot_pass_for_the_machine():
    def program(factor):
        return [replace(j, ms=j.ms * factor) if j.operator == "aten::addmm" else j for j in PROGRAM]

    found = run(program(10), noise=0).diff(run(program(14), noise=0), fail_over=10).data
    assert found["machine"]["ratio"] == pytest.approx(1)
    assert found["gate"]["failed"]


def test_larger_inputs_are_not_the_machine(before):
    larger = [replace(job, ms=job.ms * 2, shapes="[[16, 8]]") for job in PROGRAM]
    answer = before.diff(run(larger), fail_over=10)
    assert answer.data["machine"] == {"ratio": None, "discounted": 1}
    assert answer.data["gate"]["failed"]
    assert "Too little work is the same" in words(answer)


def test_steps_that_are_slow_together_are_one_piece_of_evidence():
    def verdict(steps):
        wait = Job("fetch()", 4, sleeps=True, steps=steps)
        return run(steps=81).diff(run([*PROGRAM, wait], steps=81)).data["time"]["total"]["verdict"]

    assert verdict(range(4, 81, 4)) == "slower"
    assert verdict(range(31, 51)) == "noise"  # as many slow steps, but all in one spell


def test_many_rows_raise_no_more_alarms():
    program = [Job(f"f{n}()", 0.2, f"aten::op{n}", f"layer{n}") for n in range(60)]
    runs = [run(program, steps=12, seed=seed, noise=0.15) for seed in range(4)]
    for first, second in itertools.pairwise(runs):
        assert blamed(first.diff(second).data["time"]) == {}


@pytest.mark.parametrize("sleeps", [False, True])
def test_new_time_between_operators_lands_on_its_line(before, sleeps):
    slower = [Job("prepare()", 3, sleeps=sleeps), *PROGRAM]
    found = before.diff(run(slower, machine=1.5), fail_over=10).data
    assert blamed(found["time"]) == {"phases": ["other"], "lines": ["train.py:1"]}
    assert found["time"]["lines"][0]["before_line"] is None
    assert holds(found["time"]["total"], 3)
    assert found["gate"]["failed"]


def test_a_sleep_does_not_follow_the_machine():
    def program(ms):
        return [*PROGRAM, Job("wait()", ms, sleeps=True)]

    found = run(program(50)).diff(run(program(50), machine=1.8, seed=1)).data
    assert found["time"]["total"]["verdict"] == "noise"
    only = [[Job("wait()", ms, sleeps=True)] for ms in (10, 13)]
    assert run(only[0]).diff(run(only[1], seed=1), fail_over=20).data["gate"]["failed"]


def test_named_ranges_show_the_machine_where_there_are_no_operators():
    ranges = [replace(job, operator=job.source, kind="user", module=None) for job in PROGRAM]
    after = run(changed(3, ranges, ms=5), machine=1.4, seed=1)
    found = run(ranges).diff(after, fail_over=10).data
    assert found["gate"]["failed"]
    assert blamed(found["time"])["operators"] == [PROGRAM[3].source]


def test_waits_for_a_core_are_left_out_and_a_step_that_is_slow_now_and_then_is_not(before):
    crowded = before.diff(run(stalls=0.3))
    assert crowded.data["after"]["core_wait_ns"] == pytest.approx(8 * 0.3 * 4 * MS, rel=0.2)
    assert crowded.data["time"]["total"]["verdict"] == "noise"
    assert blamed(crowded.data["time"]) == {}
    assert "Waits for a busy core are left out" in words(crowded)
    logs = [*PROGRAM, Job("log(x.sort())", 15, "aten::sort", steps=range(5, 201, 5))]
    for stalls in (0, 0.1):
        found = before.diff(run(logs, steps=201, stalls=stalls), fail_over=10).data
        assert found["gate"]["failed"]
        assert blamed(found["time"])["lines"] == ["train.py:9"]


def test_waits_that_may_be_the_jobs_own_doing_stay_in_the_interval(before):
    answer = before.diff(run(stalls=0.3, busy_threads=8, cores=2), fail_over=10)
    step = answer.data["time"]["total"]
    assert holds(step, 0)
    assert holds(step, answer.data["after"]["core_wait_ns"] / MS)
    assert codes(answer.data) == ["busy_machine", "oversubscribed"]


@pytest.mark.parametrize("path", ["/new/checkout/train.py", "/old/train_v2.py"])
def test_lines_are_followed_when_they_move_or_are_edited(before, path):
    edited = changed(3, source="x = self.blocks[1].fc(x.double())", ms=5)
    edited[0], edited[5] = edited[5], edited[0]
    answer = before.diff(run(edited, path=path, above="import os\n\n"))
    lines = answer.data["time"]["lines"]
    assert {row["before_line"]: row["line"] for row in lines} == {
        1: 8,
        6: 3,
        **{n: n + 2 for n in (2, 3, 4, 5, 7, 8)},
    }
    assert blamed(answer.data["time"])["lines"] == [f"{Path(path).name}:6"]
    assert ":6 (was 4)" in str(answer)


def test_lines_are_followed_without_source(before):
    found = before.diff(run(SLOWER, above="\n" * 3, source=False)).data
    assert blamed(found["time"])["lines"] == ["train.py:7"]
    assert codes(found) == ["no_source"]


@given(st.permutations(range(12)), st.sets(st.integers(0, 11)))
def test_every_line_that_is_kept_is_found(order, dropped):
    kept = [n for n in order if n not in dropped]
    found = match_lines(
        "\n".join(f"call({n})" for n in range(12)), "\n".join(f"  call({n})" for n in kept)
    )
    assert found == {n + 1: place for place, n in enumerate(kept, 1)}


def test_peak_memory_is_compared_to_the_byte(before):
    answer = before.diff(run(changed(3, keeps=7 * MIB)))
    memory = answer.data["memory"]
    assert (memory["total"]["before_bytes"], memory["total"]["after_bytes"]) == (9 * MIB, 12 * MIB)
    assert blamed(memory) == {
        "phases": ["forward"],
        "modules": ["blocks.1.fc"],
        "lines": ["train.py:4"],
        "operators": ["aten::addmm"],
    }
    assert {memory[table][0]["change_bytes"] for table in TABLES} == {3 * MIB}
    assert "Peak memory went from 9.00 MiB to 12.0 MiB" in str(answer)


def test_a_leak_counts_only_over_the_steps_that_both_runs_have(before):
    leaky = changed(0, leaks=MIB)
    same = run(leaky, steps=10).diff(run(leaky, steps=30)).data["memory"]["total"]
    assert (same["change_bytes"], same["verdict"]) == (0, "noise")
    new = before.diff(run(leaky, steps=30)).data["memory"]
    assert (new["total"]["change_bytes"], blamed(new)["lines"]) == (30 * MIB, ["train.py:1"])


@pytest.mark.parametrize(("steps", "code"), [(5, "too_few_steps"), (1, "no_steps")])
def test_too_few_steps_are_not_judged(before, steps, code):
    answer = before.diff(run(changed(3, ms=50), steps=steps), fail_over=10)
    step = answer.data["time"]["total"]
    assert (step["verdict"], step["low_ns"], step["high_ns"]) == ("unknown", None, None)
    assert not answer.data["gate"]["failed"]
    assert codes(answer.data) == [code]
    assert str(answer).startswith("Too few steps to judge")
    assert "Not checked" in str(answer)


def test_other_options_and_machines_are_warned_about():
    first = run(host="a", cores=8, config={"stacks": True, "source": True})
    second = run(SLOWER, stacks=False, host="b", cores=8, config={"stacks": False, "source": False})
    answer = first.diff(second)
    assert codes(answer.data) == ["different_options", "different_machines", "no_stacks"]
    assert "(stacks: True, then False)" in words(answer)
    assert "(host: a, then b)" in words(answer)
    assert blamed(answer.data["time"]) == {"phases": ["forward"], "operators": ["aten::addmm"]}


def test_of_several_ranks_the_one_that_holds_up_the_others_is_compared():
    def rank(program, wait_ms):
        return [*program, Job("all_reduce(x)", wait_ms, "gloo:all_reduce", sleeps=True)]

    even = run(*[rank(PROGRAM, 1)] * 3, noise=0)
    uneven = run(rank(PROGRAM, 4), rank(PROGRAM, 4), rank(SLOWER, 1), noise=0)
    for found in (even.diff(uneven).data, uneven.diff(even).data):
        assert found["before"]["rank"] == found["after"]["rank"] == 2
        assert blamed(found["time"])["modules"] == ["blocks.1.fc"]
    assert "different_ranks" in codes(run().diff(even).data)


def test_a_step_that_the_device_fills_goes_at_the_devices_pace():
    def program(last_ms):
        jobs = [replace(job, ms=0.05, device_ms=job.ms) for job in PROGRAM]
        return changed(3, jobs, device_ms=last_ms)

    first = run(program(2))
    same = first.diff(run(program(2), machine=0.5, seed=1)).data
    assert same["time"]["total"]["verdict"] == same["device"]["total"]["verdict"] == "noise"
    found = first.diff(run(program(5), machine=2, seed=1), fail_over=10).data
    assert found["gate"]["failed"]
    assert found["device"]["total"]["change_ns"] == 3 * MS
    assert blamed(found["device"]) == {
        "phases": ["forward"],
        "modules": ["blocks.1.fc"],
        "lines": ["train.py:4"],
        "operators": ["kernel of aten::addmm"],
    }
    assert codes(first.diff(run()).data) == ["different_devices"]


def test_a_real_gpu_trace_equals_itself(shared):
    trace = tapeline.load(shared / "traces/param/rtx2080ti_linear.json.gz")
    found = trace.diff(trace).data
    for section in (found["time"], found["device"]):
        assert (section["total"]["change_ns"], blamed(section)) == (0, {})
    assert found["time"]["total"]["before_ns"] == pytest.approx(
        trace.summary().data["steps"]["mean_ns"], abs=5
    )


def test_students_t_is_that_of_the_tables():
    found = [student_t(*case) for case in ((0.05, 1), (0.05, 10), (0.01, 14), (0.001, 8))]
    assert found == pytest.approx([12.706, 2.228, 2.977, 5.041], abs=0.002)


def test_output_fits_and_keeps_text_as_text(before):
    hostile = changed(3, ms=5, source="x = '\x1b[2J[bold]'  # " + "long " * 40, module="a\x1b" * 60)
    for limit in (5, 0):
        text = str(before.diff(run(hostile), fail_over=10, limit=limit))
        assert "\x1b" not in text
        assert max(map(len, text.split("\n"))) <= 80
        assert ("within noise\n" in text) == (limit == 0)


def test_the_manual_names_every_key(before):
    def keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    manual = (Path(__file__).parents[1] / "docs" / "diff.md").read_text().split("## JSON")[1]
    named = re.findall(r"`(\w+)`", "".join(re.findall(r"\| ([^|]*) \|\n", manual)))
    assert set(named) == keys(before.diff(run(source=False, above="\n"), fail_over=1).data)


def test_the_command_gates_imported_traces(before):
    before.export("before.json")
    run(SLOWER).export("after.json.gz")
    found = json.loads(
        cli("diff", "before.json", "after.json.gz", "--fail-over", "10%", "--json", status=1).stdout
    )
    assert blamed(found["time"])["operators"] == ["aten::addmm"]
    assert "Passed" in cli("diff", "before.json", "after.json.gz", "--fail-over", 50).stdout
    assert "missing.tape" in refusal("diff", "before.json", "missing.tape")


@pytest.mark.parametrize("percent", [-1, float("nan"), float("inf")])
def test_a_senseless_limit_is_refused(before, percent):
    with pytest.raises(tapeline.Error, match="percentage of 0 or more"):
        before.diff(before, fail_over=percent)


REAL = """
    import torch
    import tapeline

    class Head(torch.nn.Linear):
        def forward(self, x):
            # room
            return super().forward(x)

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), Head(64, 64))
    for _ in range(30):
        model(torch.ones(128, 64)).sum().backward()
        tapeline.step()
"""


@pytest.mark.alone
@pytest.mark.usefixtures("torch")
def test_a_real_pair_in_two_checkouts(script):
    planted = "x = x + torch.rand(512, 512).sort()[0][0, 0]  # planted"
    script(REAL, "old/train.py")
    script("\n    # Moved.\n" + REAL.replace("# room", planted), "new/train.py")
    for name in ("old", "new"):
        environment = {"TAPELINE_TRACE": f"{name}.tape", "OMP_NUM_THREADS": "1"}
        execute(sys.executable, f"{name}/train.py", env=environment)
    found = tapeline.load("old.tape").diff("new.tape", fail_over=30).data
    assert found["gate"]["failed"]
    for section in (found["time"], found["memory"]):
        assert section["modules"][0]["name"] == "Sequential.2"
        assert section["lines"][0]["line"] == line_of("new/train.py", "planted")
        assert section["operators"][0]["name"] == "aten::sort"
    (kept,) = [row for row in found["time"]["lines"] if "super()" in row["source"]]
    assert (kept["before_line"], kept["line"]) == (7, 9)
