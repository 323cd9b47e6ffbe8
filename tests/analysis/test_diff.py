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
from support import MIB, MS, ROOT, cli, execute, line_of, refusal, verb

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


def gate(before, after, percent=10):
    """Its verdict. Only a pass may leave `failed` false."""
    found = before.diff(after, fail_over=percent).data["gate"]
    assert found["failed"] == (found["verdict"] != "passed")
    return found["verdict"]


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
    assert (found["gate"]["verdict"], found["gate"]["failed"]) == ("failed", True)
    assert found["warnings"] == []


def test_the_gate_decides_only_when_the_whole_interval_is_on_one_side(before):
    after = run(SLOWER)
    step = before.diff(after).data["time"]["total"]
    low, high = (100 * step[key] / step["before_ns"] for key in ("low_ns", "high_ns"))
    assert 15 < low < 30 < high < 45
    limits = low - 0.1, low + 0.1, high - 0.1, high + 0.1
    verdicts = [gate(before, after, limit) for limit in limits]
    assert verdicts == ["failed", "unknown", "unknown", "passed"]
    assert "Record more steps" in words(before.diff(after, fail_over=30))


def test_a_limit_within_the_drift_of_reruns_is_named_as_the_cause(before):
    assert gate(before, before, 10) == "passed"
    assert "give a limit well above that" in words(before.diff(before, fail_over=2))


def test_a_speed_up_passes(before):
    answer = run(SLOWER).diff(before, fail_over=0)
    assert answer.data["time"]["total"]["verdict"] == "faster"
    assert not answer.data["gate"]["failed"]
    assert re.match(r"The step takes 2\d% less time", str(answer))


@pytest.mark.parametrize("slowness", [1.3, 2, 20])
def test_a_slowdown_of_every_operator_is_not_the_machine(slowness):
    found = run(noise=0).diff(run(slowness=slowness, noise=0), fail_over=10).data
    assert found["gate"]["verdict"] == "failed"
    assert found["time"]["total"]["change_ns"] == pytest.approx((slowness - 1) * 10 * MS, abs=10)
    assert len(blamed(found["time"])["operators"]) == len({job.operator for job in PROGRAM})


def test_a_slowdown_of_most_of_the_step_leaves_the_rest_unchanged():
    most = [replace(job, ms=job.ms * 1.375) for job in PROGRAM[:-1]] + PROGRAM[-1:]
    found = run(noise=0).diff(run(most, noise=0), fail_over=10).data
    assert found["gate"]["verdict"] == "failed"
    assert found["time"]["total"]["change_ns"] == pytest.approx(3 * MS, abs=10)
    assert blamed(found["time"])["phases"] == ["forward"]


@pytest.mark.parametrize("slowness", [0.5, 0.02, 0.001])
def test_no_interval_saves_all_the_time_or_more(slowness):
    answer = run(noise=0.15, steps=12).diff(run(slowness=slowness, noise=0.15, steps=12, seed=1))
    time = answer.data["time"]
    assert -time["total"]["before_ns"] < time["total"]["low_ns"] < time["total"]["high_ns"] < 0
    for row in (row for table in TABLES for row in time[table]):
        assert -row["before_ns"] <= row["low_ns"] <= row["change_ns"] <= row["high_ns"]
    headline = str(answer).split("\n")[0]
    assert all(int(percent) < 100 for percent in re.findall(r"(\d+)%", headline))
    assert ("times as fast" in headline) == (slowness == 0.001)


def test_no_interval_frees_more_memory_than_there_was():
    uneven = [*PROGRAM, Job("pad(x)", 1, "aten::pad", keeps=8 * MIB, steps=range(0, 40, 2))]
    memory = run(uneven).diff(run()).data["memory"]
    for row in (memory["total"], *(row for table in TABLES for row in memory[table])):
        assert row["low_bytes"] == -row["before_bytes"]  # the peak swings by more than any of them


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
    found = before.diff(run(slower), fail_over=10).data
    assert blamed(found["time"]) == {"phases": ["other"], "lines": ["train.py:1"]}
    assert found["time"]["lines"][0]["before_line"] is None
    assert holds(found["time"]["total"], 3)
    assert found["gate"]["verdict"] == "failed"


def test_a_longer_sleep_is_no_wait_for_a_core():
    only = [[Job("wait()", ms, sleeps=True)] for ms in (10, 13)]
    found = run(only[0]).diff(run(only[1], seed=1), fail_over=20).data
    assert (found["gate"]["verdict"], found["after"]["core_wait_ns"]) == ("failed", 0)


def test_named_ranges_are_blamed_where_there_are_no_operators():
    ranges = [replace(job, operator=job.source, kind="user", module=None) for job in PROGRAM]
    found = run(ranges).diff(run(changed(3, ranges, ms=5), seed=1), fail_over=10).data
    assert found["gate"]["verdict"] == "failed"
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
        assert found["gate"]["verdict"] == "failed"
        assert blamed(found["time"])["lines"] == ["train.py:9"]


@pytest.mark.parametrize("stalls", [(0, 0.3), (0.3, 0.3), (0.2, 0.5)])
def test_a_busy_machine_raises_no_alarm_and_hides_none(stalls):
    first = run(stalls=stalls[0], seed=1)
    assert gate(first, run(stalls=stalls[1])) == "passed"
    assert gate(first, run(stalls=stalls[1], slowness=1.3)) == "failed"


def test_a_first_run_that_neighbours_slowed_hides_no_regression(before):
    crowded = run(stalls=0.6, slowness=1.25, seed=1000)
    answer = crowded.diff(run(slowness=1.3, seed=1000), fail_over=10)
    assert answer.data["gate"]["verdict"] == "unknown"
    assert answer.data["gate"]["message"].endswith("Record again on a quieter machine.")


def test_waits_that_the_job_would_have_on_an_empty_machine_are_a_slowdown(before):
    after = run(stalls=0.3, busy_threads=4, cores=2)
    found = before.diff(after, fail_over=10).data
    assert (found["gate"]["verdict"], found["after"]["core_wait_ns"]) == ("failed", 0)
    assert found["time"]["total"]["after_ns"] == pytest.approx(
        after.summary().data["steps"]["mean_ns"], abs=1
    )


@pytest.mark.parametrize("company", [{"busy_threads": 2}, {"helper": 1}])
def test_waits_that_may_be_the_jobs_own_doing_do_not_pass(before, company):
    # With cores to spare, as under a container's quota.
    after = run(stalls=0.3, cores=64, **company)
    found = before.diff(after, fail_over=10).data
    assert holds(found["time"]["total"], 0)
    assert holds(found["time"]["total"], after.summary().data["steps"]["mean_ns"] / MS - 10)
    assert codes(found) == ["busy_machine", "oversubscribed"]
    assert found["gate"]["verdict"] == "unknown"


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
    assert (answer.data["gate"]["verdict"], answer.data["gate"]["failed"]) == ("unknown", True)
    assert codes(answer.data) == [code]
    assert str(answer).startswith("Too few steps to judge")
    assert "Not judged" in str(answer)


def test_other_options_and_machines_are_warned_about():
    first = run(host="a", cores=8, config={"stacks": True, "source": True})
    second = run(SLOWER, stacks=False, host="b", cores=8, config={"stacks": False, "source": False})
    answer = first.diff(second)
    assert codes(answer.data) == ["different_options", "different_machines", "no_stacks"]
    assert "(stacks: True, then False)" in words(answer)
    assert "(host: a, then b)" in words(answer)
    assert blamed(answer.data["time"]) == {"phases": ["forward"], "operators": ["aten::addmm"]}


def test_runs_that_were_recorded_differently_can_fail_but_not_pass():
    first = run(config={"calls": True})
    assert gate(first, run(config={"calls": True})) == "passed"
    assert gate(first, run(config={"calls": False})) == "unknown"
    assert gate(first, run(SLOWER, config={"calls": False})) == "failed"


def test_steps_that_were_found_in_different_ways_are_not_judged(before):
    after = run()
    (loop,) = after._run.loops
    loop.found_by = "optimizer steps"
    assert gate(before, after) == "unknown"


def test_of_several_ranks_the_one_that_holds_up_the_others_is_compared():
    def rank(program, wait_ms):
        return [*program, Job("all_reduce(x)", wait_ms, "gloo:all_reduce", sleeps=True)]

    even = run(*[rank(PROGRAM, 1)] * 3, noise=0)
    uneven = run(rank(PROGRAM, 4), rank(PROGRAM, 4), rank(SLOWER, 1), noise=0)
    for found in (even.diff(uneven).data, uneven.diff(even).data):
        assert found["before"]["rank"] == found["after"]["rank"] == 2
        assert blamed(found["time"])["modules"] == ["blocks.1.fc"]
    assert "different_ranks" in codes(run().diff(even).data)


def on_device(fc_ms=2, host_ms=0.05):
    """10 ms of kernels, with `fc_ms` as it is."""
    return changed(3, [replace(j, ms=host_ms, device_ms=j.ms) for j in PROGRAM], device_ms=fc_ms)


@pytest.mark.parametrize("sync_every", [1, 16, 1000])
def test_a_step_that_the_device_fills_goes_at_the_devices_pace(sync_every):
    first = run(on_device(), sync_every=sync_every)
    for slowness in (0.5, 3):
        same = first.diff(run(on_device(), slowness=slowness, sync_every=sync_every), fail_over=10)
        assert same.data["gate"]["verdict"] == "passed"
        assert same.data["time"]["total"]["after_ns"] == pytest.approx(10 * MS, rel=0.02)
        assert "The device set the pace before and after" in words(same)
    found = first.diff(run(on_device(5), sync_every=sync_every), fail_over=10).data
    assert found["gate"]["verdict"] == "failed"
    assert found["time"]["total"]["change_ns"] == pytest.approx(3 * MS, rel=0.001)
    assert found["device"]["total"]["change_ns"] == 3 * MS
    assert blamed(found["device"]) == {
        "phases": ["forward"],
        "modules": ["blocks.1.fc"],
        "lines": ["train.py:4"],
        "operators": ["kernel of aten::addmm"],
    }
    assert codes(first.diff(run()).data) == ["different_devices"]


def test_a_device_that_falls_behind_the_host_takes_over_the_pace():
    first, slower, hidden = (run(on_device(ms, 1.5), sync_every=1000, noise=0) for ms in (2, 8, 3))
    found = first.diff(slower, fail_over=10).data
    assert (found["before"]["paced_by"], found["after"]["paced_by"]) == ("host", "device")
    step = found["time"]["total"]
    assert (step["before_ns"], step["after_ns"]) == pytest.approx((12 * MS, 16 * MS), rel=0.01)
    assert found["gate"]["verdict"] == "failed"
    assert gate(first, hidden) == "passed"


def test_steps_whose_kernels_the_recording_lacks_do_not_count_as_quick():
    first = run(on_device(host_ms=0.5), sync_every=1000)
    cut = run(on_device(5, host_ms=0.5), steps=200, sync_every=1000, is_cut=True)
    found = first.diff(cut, fail_over=10).data
    assert found["time"]["total"]["after_ns"] == pytest.approx(13 * MS, rel=0.02)
    assert found["gate"]["verdict"] == "failed"


def test_waits_for_a_core_excuse_nothing_while_the_device_works():
    assert gate(run(on_device()), run(on_device(5), stalls=0.05, sync_every=1000)) == "failed"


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

    manual = (ROOT / "docs" / "diff.md").read_text().split("## JSON")[1]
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


@pytest.mark.parametrize("output", [(), ("--json",)])
@pytest.mark.parametrize(
    ("steps", "percent", "remedy"), [(5, 10, "Record at least 5"), (40, 30, "Record more steps")]
)
def test_the_command_exits_2_with_one_line_when_it_cannot_judge(
    before, steps, percent, remedy, output
):
    before.export("before.json")
    run(SLOWER, steps=steps).export("after.json")
    done = verb("diff", "before.json", "after.json", "--fail-over", percent, *output, status=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("tapeline: Not judged.")
    assert remedy in line
    verb("diff", "before.json", "after.json", *output)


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
    assert found["gate"]["verdict"] == "failed"
    for section in (found["time"], found["memory"]):
        assert section["modules"][0]["name"] == "Sequential.2"
        assert section["lines"][0]["line"] == line_of("new/train.py", "planted")
        assert section["operators"][0]["name"] == "aten::sort"
    (kept,) = [row for row in found["time"]["lines"] if "super()" in row["source"]]
    assert (kept["before_line"], kept["line"]) == (7, 9)
