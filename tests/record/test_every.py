"""`every`: one step in N in full, and only times and samples of the others."""

import ctypes
import gc
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from support import MIB, MS, cli_json, column, line_of, record, rows, value, verb, wait_until

import tapeline
from tapeline.schema.steps import is_in_full


def chosen(every, count):
    return [step for step in range(count) if is_in_full(step, every)]


def in_full(trace):
    return column(trace, "select step from steps where in_full order by step")


def numbers(trace):
    return column(trace, "select step from steps order by step")


def findings(trace):
    return {one["code"]: one for one in trace.summary().data["findings"]}


def undisturbed(trace):
    """A step that had no core is rightly no finding, and is as slow as one with a planted sleep."""
    if value(trace, "select coalesce(max(starved_ns), 0) from steps") > 10 * MS:
        pytest.skip("the machine is busy")
    return trace


@pytest.fixture
def learner(torch):
    """A model, and a function that makes one optimizer step with it."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(32, 8)

    def learn():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return model, x, learn


@pytest.mark.parametrize("every", [1, 2, 3, 10, 64, 100, 110])
def test_each_block_of_steps_has_one_in_full(every):
    blocks = Counter(step // every for step in chosen(every, 300 * every)[1:])
    assert blocks == Counter(range(every == 1, 300))


@pytest.mark.parametrize("every", [2, 4, 10, 12, 100])
def test_a_period_that_divides_the_block_is_met_at_each_phase_in_turn(every):
    for period in (n for n in range(2, every + 1) if every % n == 0):
        phases = [step % period for step in chosen(every, every * period)[1:]]
        assert sorted(phases) == list(range(period))


@pytest.mark.parametrize("every", [2, 5, 10, 16])
def test_no_period_keeps_up_with_the_choice(every):
    steps = chosen(every, 20_000 * every)
    for period in (*range(2, 40), every**2, 2 * every**2, every**2 - 1, 100):
        times = Counter(step % period for step in steps)
        due = len(steps) / period
        assert max(abs(times[phase] - due) for phase in range(period)) < 5 * due**0.5, period


def test_every_step_has_a_row_and_only_the_chosen_have_spans(torch, learner):
    *_, learn = learner
    has_callbacks = ctypes.CDLL(torch._C.__file__)._ZN2at18hasGlobalCallbacksEv
    has_callbacks.restype, called_back = ctypes.c_bool, []
    with tapeline.profile(every=10) as recording:
        for step in range(100):
            called_back += [step] * has_callbacks()
            with tapeline.span("mine"):
                gc.collect(0)
                learn()
            tapeline.counter("loss", step)
    assert not has_callbacks()
    trace, expected = recording.trace, chosen(10, 100)
    assert numbers(trace) == list(range(100))
    assert in_full(trace) == called_back == expected
    for name in ("aten::addmm", "mine", "gc generation 0"):
        query = f"select distinct step from spans where name = '{name}' and step > 0 order by 1"
        assert column(trace, query) == expected[1:]
    assert column(trace, "select value from counters order by time_ns") == list(range(100))
    holes = "select start_ns - lag(start_ns + dur_ns) over (order by step) from steps"
    assert set(column(trace, holes)) == {None, 0}
    parts = "select distinct in_full, forward_ns is null, other_ns is null from steps order by 1"
    assert rows(trace, parts) == [(False, True, True), (True, False, False)]
    assert column(trace, "select code from health") == ["every"]

    with tapeline.profile() as recording:
        learn()
    assert value(recording.trace, "select count(*) from spans where name = 'aten::addmm'") == 1


def test_figures_per_step_are_unbiased_by_a_period_of_the_programs(torch, learner):
    _, x, learn = learner
    with tapeline.profile(every=10) as recording:
        for step in range(1000):
            for _ in range(50 * (step % 10 == 0)):
                x.cos()
            learn()
    by_name = {row["name"]: row for row in recording.trace.top().data}
    assert by_name["aten::addmm"]["calls_per_step"] == 1
    assert by_name["aten::cos"]["calls_per_step"] == pytest.approx(5, abs=0.2)
    assert "totals of the whole run" in str(recording.trace.top())


def test_the_step_time_is_of_all_steps_and_the_parts_of_those_in_full(learner):
    *_, learn = learner
    with tapeline.profile(every=20) as recording:
        for step in range(60):
            time.sleep(0.015 * (step >= 5 and not is_in_full(step, 20)))
            learn()
    trace = recording.trace
    steps = trace.summary().data["steps"]
    count, mean_ns = rows(trace, "select count(*), avg(dur_ns) from steps where not warm_up")[0]
    assert (steps["count"], steps["warm_up"]) == (count, 60 - count)
    assert steps["mean_ns"] == pytest.approx(mean_ns, rel=0.05)
    assert steps["mean_ns"] > 12 * MS
    kind = steps["kinds"][0]
    assert kind["in_full"] in (2, 3)
    assert sum(steps["parts_ns"].values()) == kind["in_full_mean_ns"]
    stages = trace.summary().data["stages"]
    assert sum(one["total_ns"] for one in stages) == trace.summary().data["dur_ns"] > 52 * 15 * MS


@pytest.mark.alone
@pytest.mark.parametrize("slow", [50, chosen(10, 100)[5]])
def test_a_slow_step_has_its_line_and_is_in_no_other_figure(learner, slow):
    assert not is_in_full(50, 10)
    *_, learn = learner
    with tapeline.profile("run.tape", every=10) as recording:
        for step in range(100):
            if step == slow:
                time.sleep(0.5)  # stall
            learn()
    trace, line = undisturbed(recording.trace), line_of(__file__, "stall")
    assert value(trace, "select arg_max(step, dur_ns) from steps") == slow
    found = findings(trace)["slow_step"]
    assert (found["line"], found["message"][: len(f"Step {slow} ")]) == (line, f"Step {slow} ")
    assert found["cost_ns"] == pytest.approx(5 * MS, rel=0.3)
    assert trace.summary().data["steps"]["kinds"][0]["in_full_mean_ns"] < 20 * MS
    first = trace.top("line", steps=str(slow)).data[0]
    assert (first["line"], first["self_ns"]) == (line, pytest.approx(500 * MS, rel=0.2))
    assert rows(trace, f"select 1 from samples where line = {line} limit 1")
    assert trace.sql("select step from steps", steps=str(slow)).fetchall() == [(slow,)]
    is_unknown = f"select bool_and(in_operator is null) from samples where line = {line}"
    assert value(trace, is_unknown) == (slow == 50)


@pytest.mark.alone
def test_slow_steps_that_come_often_are_all_counted(learner):
    *_, learn = learner
    with tapeline.profile(every=4) as recording:
        for step in range(64):
            time.sleep(0.05 * (step % 8 == 2 and step > 2) + 0.05 * (step == 34))
            learn()
    found = findings(undisturbed(recording.trace))["slow_step"]
    assert is_in_full(34, 4)
    assert found["message"].startswith("Step 34 took")
    assert "(7 steps are slow)" in found["message"]


@pytest.mark.alone
def test_evaluation_and_checkpoints_in_timed_steps_stand_apart(torch, learner):
    model, x, learn = learner
    model[1].register_forward_hook(lambda one, *_: time.sleep(0.1 * (not one.training)))

    def save_checkpoint():
        time.sleep(0.15)  # saving

    evaluated, saved = [20, 40, 60], [30, 50]
    assert not any(is_in_full(step, 25) for step in evaluated + saved)
    with tapeline.profile(every=25) as recording:
        for step in range(80):
            if step in evaluated:
                with torch.no_grad():
                    model.eval()(x)
                model.train()
            if step in saved:
                save_checkpoint()
            learn()
    trace = undisturbed(recording.trace)
    assert column(trace, "select step from steps where evaluation_ns > 5e7") == evaluated
    assert column(trace, "select step from steps where checkpoint_ns > 5e7") == saved
    summary = trace.summary().data
    stages = {one["kind"]: one["total_ns"] for one in summary["stages"]}
    assert stages["evaluation"] == pytest.approx(300 * MS, rel=0.2)
    assert summary["steps"]["mean_ns"] < 3 * MS
    assert "slow_step" not in findings(trace)
    saving = findings(trace)["checkpoint"]
    assert saving["line"] == line_of(__file__, "saving")
    assert saving["cost_ns"] == pytest.approx(300 * MS / 80, rel=0.3)


def test_declared_steps_keep_their_items(torch, learner):
    *_, learn = learner
    with tapeline.profile(every=5) as recording:
        for step in range(20):
            for _ in range(4):
                learn()
            tapeline.step(items=step + 1)
    trace = recording.trace
    assert column(trace, "select items from steps order by step") == list(range(1, 21))
    assert in_full(trace) == chosen(5, 20)[1:]  # step 0 was at first taken for four
    calls = "select count(*) from spans where name = 'aten::addmm' and step > 0 group by step"
    assert set(column(trace, calls)) == {4}


def test_two_optimizers_make_one_step(torch):
    models = [torch.nn.Linear(4, 4) for _ in range(2)]
    optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in models]
    with tapeline.profile(every=4) as recording:
        for _ in range(24):
            for model, optimizer in zip(models, optimizers, strict=True):
                model(torch.ones(2, 4)).sum().backward()
                optimizer.step()
    trace = recording.trace
    assert (numbers(trace), in_full(trace)) == (list(range(24)), chosen(4, 24))
    calls = "select count(*) from spans where name = 'aten::addmm' group by step"
    assert column(trace, calls) == [2] * 7


def test_a_step_within_a_step_is_not_counted(torch):
    class Nested(torch.optim.SGD):
        def step(self):
            return super().step()

    parameters = [torch.nn.Parameter(torch.ones(2))]
    torch.optim.SGD(parameters, 0.1)  # which gives the base class's step its hooks
    optimizer = Nested(parameters, 0.1)
    with tapeline.profile(every=10) as recording:
        for _ in range(50):
            optimizer.step()
    assert (numbers(recording.trace), in_full(recording.trace)) == (list(range(50)), chosen(10, 50))


def test_a_step_that_hangs_has_its_line_and_no_stale_operator(learner):
    *_, learn = learner
    with tapeline.profile("run.tape", every=1000):
        for _ in range(300):
            learn()
        waiting = threading.Timer(0.5, lambda: found.append(cli_json("where", "run.tape")))
        found = []
        waiting.start()
        waiting.join()  # hangs
        status = cli_json("watch", "run.tape", "--once")
    (place,) = [one for one in found[0] if one["thread"] == "MainThread"]
    assert (place["line"], place["after"]) == (line_of(__file__, "hangs"), None)
    assert status["members"][0]["pace"]["count"] == 300
    assert status["stretch"]["step"]["in_full"] == 1


SIGNS = """
    import sys, torch, tapeline
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    loader = torch.utils.data.DataLoader(torch.ones(60, 4), 2)

    with tapeline.profile("calls.tape", every=5), torch.no_grad():
        for batch in loader:
            model(batch)

    with tapeline.profile("passes.tape", every=5):
        for batch in loader:
            model(batch).sum().backward()
            with torch.no_grad():
                model.weight -= model.weight.grad

    with tapeline.profile("none.tape", every=5):
        for _ in range(30):
            x.cos()

    with tapeline.profile("late.tape", every=5):
        with torch.no_grad():
            for _ in range(14):
                model(x)
        optimizer = torch.optim.Adam(model.parameters())
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()

    with tapeline.profile("compiled.tape", every=5):
        step = torch.compile(optimizer.step, backend="eager")
        for batch in loader:
            model(batch).sum().backward()
            step()
"""


def test_every_sign_of_a_step_is_followed(script):
    record(script(SIGNS))
    traces = {name.stem: tapeline.load(name) for name in Path().glob("*.tape")}
    for name, found_by in {
        "calls": "model calls",
        "passes": "backward passes",
        "late": "optimizer steps",
        "compiled": "optimizer steps",
    }.items():
        trace = traces[name]
        assert trace.summary().data["steps"]["found_by"] == found_by
        assert numbers(trace) == list(range(30)), name
        assert in_full(trace) == chosen(5, 30)[name == "late" :], name
        fetching = "select bool_and(data_ns > 0) from steps where in_full and step < 29"
        assert value(trace, fetching), name
    assert value(traces["late"], "select count(*) from allocations where role = 'optimizer'") >= 4
    assert value(traces["none"], "select count(*) from spans where name = 'aten::cos'") == 30
    assert "all is recorded in full" in value(traces["none"], "select message from health")


def test_what_is_unseen_makes_no_leak_and_no_peak(torch, learner):
    *_, learn = learner
    peaks = []
    for every in (None, 5):
        with tapeline.profile(every=every) as recording:
            for _ in range(60):
                kept = torch.ones(MIB)  # freed in the next step
                learn()
            del kept
        peaks.append(recording.trace.memory().data["peak"]["bytes"])
        assert "memory_growth" not in findings(recording.trace)
        lost = f"select count(*) from allocations where bytes = {4 * MIB} and free_ns is null"
        assert value(recording.trace, lost) == 0
    assert peaks[1] == pytest.approx(peaks[0], abs=4096)


def test_a_leak_has_its_line_and_its_size_per_step(torch, learner):
    *_, learn = learner
    kept, history = [], torch.ones(0)
    with tapeline.profile(every=5) as recording:
        for _ in range(200):
            kept.append(torch.ones(4096))  # leak
            history = torch.cat([history, torch.ones(1024)])  # grows
            learn()
    found = rows(recording.trace, "select line, cost_bytes from findings where cost_bytes")
    assert dict(found) == {
        line_of(__file__, "leak"): 16384,
        line_of(__file__, "grows"): pytest.approx(4096, rel=0.05),
    }


def test_workers_record_one_batch_in_so_many(torch):
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.03)  # slow data
            return torch.ones(4).sin()

    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gc.collect()  # earlier traces: DuckDB crashes if a forked child frees a connection
    with tapeline.profile(every=5) as recording:
        for batch in torch.utils.data.DataLoader(
            Data(), num_workers=1, multiprocessing_context="fork"
        ):
            model(batch).sum().backward()
            optimizer.step()
    trace = recording.trace
    assert (numbers(trace), in_full(trace)) == (list(range(40)), chosen(5, 40))
    assert value(trace, "select count(*) from spans where name = 'aten::sin'") == 9
    assert findings(trace)["data_wait"]["line"] == line_of(__file__, "slow data")


def test_with_steps_the_choice_begins_at_the_first_of_them(learner):
    *_, learn = learner
    with tapeline.profile(every=5, steps="12:32") as recording:
        for _ in range(40):
            learn()
    assert numbers(recording.trace) == list(range(12, 32))
    assert in_full(recording.trace) == [12 + step for step in chosen(5, 20)]


def test_a_pause_hides_its_steps_and_shifts_no_choice(learner):
    *_, learn = learner
    with tapeline.profile("run.tape", every=5) as recording:
        for step in range(40):
            if step in (12, 22):
                verb("pause" if step == 12 else "resume", "run.tape")
                wait_until(lambda: tapeline.is_recording() == (step == 22))  # noqa: B023
            learn()
    expected = [*range(12), *range(23, 40)]
    assert numbers(recording.trace) == expected
    assert in_full(recording.trace) == [step for step in expected if is_in_full(step, 5)]


def test_a_ring_keeps_the_choice(learner):
    *_, learn = learner
    with tapeline.profile(every=5, ring="1MB") as recording:
        for _ in range(1500):
            learn()
    trace = recording.trace
    assert "ring" in column(trace, "select code from health")
    latest = [step for step in in_full(trace) if step >= 1450]
    assert latest == [step for step in chosen(5, 1500) if step >= 1450]
    assert numbers(trace)[-50:] == list(range(1450, 1500))
    assert set(in_full(trace)) <= set(chosen(5, 1500))
    assert {row["name"]: row for row in trace.top().data}["aten::addmm"]["calls_per_step"] == 1


RANKS = """
    import os, time, torch, torch._dynamo, torch.distributed as dist
    child = os.fork()
    store = dist.FileStore("store", 2)
    dist.init_process_group("gloo", store=store, rank=int(not child), world_size=2)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(40):
        time.sleep(0.05 * dist.get_rank())  # late
        if step == 20 and dist.get_rank():
            time.sleep(1.5)  # stalls
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
    if child:
        os.wait()
"""


def test_ranks_choose_alike_and_their_collectives_match(script):
    program = script(RANKS)
    trace = record("--every", "5", program, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert in_full(trace) == sorted(2 * chosen(5, 40))
    waits = """select late_rank from collectives c join spans on id = span_id
        where step > 1 and c.rank = 0 and wait_ns > 0"""
    assert column(trace, waits) == [1] * 7
    assert column(trace, "select distinct code from health") == ["every"]
    assert findings(trace)["straggler"]["line"] == line_of(program, "late")
    slow = rows(trace, "select rank, line from findings where code = 'slow_step'")
    assert slow == [(1, line_of(program, "stalls"))] or "starved" in findings(trace)


def test_every_verb_reads_it(learner):
    *_, learn = learner
    for path in ("run.tape", "run.json"):
        with tapeline.profile(path, every=5):
            for _ in range(60):
                learn()
    assert in_full(tapeline.load("run.json")) == chosen(5, 60)
    assert numbers(tapeline.load("run.json")) == list(range(60))
    for steps in ((), ("--steps", "20"), ("--steps", "20:40"), ("--steps", "-3:")):
        for name in ("summary", "top", "lines", "tree", "memory", "where"):
            assert "Traceback" not in verb(name, "run.tape", *steps).stderr
    assert cli_json("watch", "run.tape", "--once")["members"][0]["pace"]["count"] == 60
    compared = cli_json("diff", "run.tape", "run.json")
    assert "every" in [one["code"] for one in compared["warnings"]]
    verb("report", "run.tape", "-o", "run.html")
    verb("export", "run.tape", "-o", "out.json")
    assert numbers(tapeline.load("out.json")) == chosen(5, 60)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--every", "0"], "whole number from 1"),
        (["--every", "5", "--engine", "kineto"], "every needs the native engine"),
        (["--every", "5", "--engine", "nvtx"], "every needs one"),
        (["--every", "5", "--lines"], "lines slows each step"),
        (["--every", "5", "--calls"], "calls slows each step"),
    ],
)
def test_what_cannot_work_is_refused_before_the_program_starts(script, options, said):
    assert said in verb("run", *options, script("open('ran', 'w')"), status=2).stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize("every", [True, 2.5, "10", -1])
def test_only_a_count_will_do(every):
    with pytest.raises(tapeline.Error, match="whole number"):
        tapeline.Config(every=every)
