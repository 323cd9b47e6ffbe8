"""What a ring keeps of the steps that it drops."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import mounts
import pytest
from support import (
    MS,
    TAPELINE,
    bytes_in,
    cli,
    cli_json,
    codes,
    column,
    line_of,
    record,
    refusal,
    rows,
    value,
    verb,
    wait_until,
)

import tapeline

# Each step has twenty spans with its number in their name, so none of those outlives its stretch.
COUNTING = """
    import itertools, os, sys, time, tapeline
    confirmed = os.open("confirmed", os.O_WRONLY | os.O_CREAT)
    with tapeline.span("job"):
        for step in itertools.islice(itertools.count(), int(sys.argv[1]) or None):
            for _ in range(20):
                with tapeline.span(f"step {step}"):
                    pass
            if step == 50:
                time.sleep(0.7)  # stall
            tapeline.step()
            os.pwrite(confirmed, b"%12d" % step, 0)
"""
TRAINING = """
    import threading, time, torch, tapeline
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    def upload():
        with tapeline.span("upload"):
            time.sleep(0.9)  # uploads
    for epoch in range(3):
        with tapeline.span("epoch", number=epoch):
            for step in range(1000 * epoch, 1000 * epoch + 1000):
                optimizer.zero_grad()
                model(torch.ones(4, 16)).sum().backward()  # trains
                if step in (200, 201):
                    time.sleep(0.5)  # naps
                if step == 1100:
                    large = torch.zeros(1_000_000, dtype=torch.uint8)  # allocates
                    helper = threading.Thread(target=upload, name="uploader")
                    helper.start()
                    helper.join()  # joins
                    del large
                optimizer.step()
"""


def every_step(trace):
    """The numbers that the rows stand for, which must follow one another in time too."""
    found = rows(trace, "select step, step_count, start_ns, dur_ns from steps order by step")
    for (_, _, start_ns, dur_ns), (_, _, next_ns, _) in itertools.pairwise(found):
        assert 0 <= next_ns - start_ns - dur_ns < 200 * MS
    return [number for first, count, *_ in found for number in range(first, first + count)]


def check_counting(trace, least_steps):
    numbers = every_step(trace)
    assert numbers == list(range(len(numbers)))
    assert len(numbers) >= least_steps
    in_full = column(trace, "select step from steps where in_full order by step")
    assert 50 in in_full
    assert len(in_full) < len(numbers) / 2
    # A job that runs has gone on while it was read.
    assert rows(
        trace,
        f"""select step, name, count(*) from spans where step < {least_steps} and name != 'job'
        and name not like 'gc %' group by all order by all""",
    ) == [(step, f"step {step}", 20) for step in in_full if step < least_steps]
    assert rows(
        trace,
        """select count(distinct parent_id), count(*) filter (parent_id is null)
        from spans where name like 'step %'""",
    ) == [(1, 0)]
    assert value(trace, "select count(*) from spans where name = 'job'") == 1


def confirmed():
    return int(Path("confirmed").read_bytes() or 0) if Path("confirmed").exists() else 0


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    program = folder / "train.py"
    program.write_text("\n".join(line[4:] for line in TRAINING.splitlines()))
    cli("run", "-q", "-o", folder / "run.tape", "--ring", "3MB", program)
    return tapeline.load(folder / "run.tape"), program


def test_every_step_keeps_its_row_and_the_ten_slowest_stay_whole(training):
    trace, _ = training
    assert every_step(trace) == list(range(3000))
    assert value(trace, "select count(*) from steps") == 3000
    assert codes(trace) == ["ring"]
    assert bytes_in(trace.path) <= 3_000_000
    slowest = "select step, in_full from steps where not warm_up order by dur_ns desc limit 10"
    assert all(in_full for _, in_full in rows(trace, slowest))
    assert {200, 201, 1100} <= set(column(trace, f"select step from ({slowest})"))
    assert value(trace, "select count(*) from steps where in_full and step < 2000") <= 12
    assert value(trace, "select warm_up from steps where step = 0")
    # A whole step has just the operators of a late one, and the others have none.
    counts = """select in_full, count(id), count(forward_ns) > 0 from steps
        left join (from spans where name like 'aten::%') using (step)
        where step > 0 group by step, in_full"""
    late = value(trace, "select count(*) from spans where step = 2990 and name like 'aten::%'")
    unusual = (
        f"from ({counts.replace('step > 0', 'step not in (0, 1100)')}) group by all order by all"
    )
    assert rows(trace, f"select * {unusual}") == [(False, 0, False), (True, late, True)]


def test_an_old_stall_is_explained_by_its_line(training):
    trace, program = training
    for step, marker, least_ns in ((200, "naps", 500 * MS), (1100, "joins", 900 * MS)):
        found = trace.summary(steps=f"{step}:{step + 1}").data
        assert found["steps"]["count"] == 1
        assert found["steps"]["mean_ns"] > 0.99 * least_ns
        assert found["lines"][0]["line"] == line_of(program, marker)
        assert f"# {marker}" in found["lines"][0]["source"]
    lines = {row["line"]: row["time_ns"] for row in trace.lines(steps="201").data}
    assert lines[line_of(program, "naps")] > 400 * MS
    assert value(trace, "select other_ns from steps where step = 201") > 500 * MS


def test_the_summary_tells_of_old_stalls_and_leaves_them_out_of_its_figures(training):
    trace, program = training
    found = trace.summary().data
    assert found["earlier_steps"]["count"] + found["steps"]["count"] == 3000
    slow = {row["step"]: row["line"] for row in found["earlier_steps"]["slowest"]}
    assert [slow[step] for step in (200, 201, 1100)] == [
        line_of(program, marker) for marker in ("naps", "naps", "joins")
    ]
    assert "train.py:" + str(slow[1100]) in str(trace.summary())
    latest = f"from steps where step >= {3000 - found['steps']['count']}"
    assert found["steps"]["mean_ns"] <= value(trace, f"select avg(dur_ns) {latest}") + 1
    assert not {row["line"] for row in found["lines"]} & {slow[200], slow[1100]}
    assert found["peak"]["bytes"] < 1_000_000
    calls = {row["name"]: row["calls"] for row in trace.top().data}
    assert calls["Optimizer.step#SGD.step"] - found["steps"]["count"] in (1, 2)
    # Nor do they count beside ordinary steps that are chosen with them.
    assert trace.summary(steps="100:").data["steps"]["count"] == found["steps"]["count"]


def test_a_kept_step_has_every_thread_its_tensors_and_the_spans_around_it(training):
    trace, program = training
    assert rows(trace, "select thread, step, line from spans where name = 'upload'") == [
        ("uploader", 1100, line_of(program, "uploads") - 1)
    ]
    sampled = (
        "select mode(line) from samples where tid = (select tid from spans where name = 'upload')"
    )
    assert value(trace, sampled) == line_of(program, "uploads")
    assert rows(
        trace,
        """select child.step, parent.args->>'number' from spans child
        join spans parent on child.parent_id = parent.id
        where child.name = 'aten::sum' and parent.name = 'epoch' and child.step in (200, 1100, 2999)
        order by all""",
    ) == [(200, "0"), (1100, "1"), (2999, "2")]
    assert value(trace, "select count(*) from spans where name = 'epoch'") == 3

    parameters = "select sum(bytes), count(free_ns) from allocations where role = 'parameter'"
    assert rows(trace, parameters) == [(4 * (16 * 16 + 16 + 16 + 1), 0)]
    peak = trace.summary(steps="1100").data["peak"]
    assert 1_000_000 + 2 * 1156 <= peak["bytes"] < 1_000_000 + 3 * 1156
    assert {row["role"]: row["bytes"] for row in peak["by_role"]}["parameter"] == 1156


def test_a_kept_step_can_be_exported(training):
    trace, _ = training
    trace.export("stall.json", steps="1100:1101")
    events = json.loads(Path("stall.json").read_text())["traceEvents"]
    assert [one["dur"] > 900_000 for one in events if one.get("name") == "upload"] == [True]
    assert sum(one.get("name") == "aten::linear" for one in events) == 2


def test_a_step_of_which_only_the_row_is_left_says_so(training):
    trace, _ = training
    step = value(trace, "select min(step) from steps where not in_full and step > 300")
    said = refusal("summary", trace.path, "--steps", f"{step}:{step + 1}")
    assert "only" in said
    assert "200-201" in said
    assert said == refusal("where", trace.path, "--steps", f"{step}:{step + 1}")
    assert len(cli_json("sql", trace.path, "from steps", "--steps", str(step))) == 1


def test_rows_that_outgrow_their_share_are_merged_oldest_first():
    times = []
    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for step in range(60_000):
            if step == 777:
                time.sleep(0.6)
            tapeline.step()
            times.append(time.monotonic_ns())
    trace = recording.trace
    assert bytes_in("run.tape") <= 1_000_000
    assert every_step(trace) == list(range(60_000))
    merged = rows(trace, "select step, step_count from steps where step_count > 1 order by step")
    assert 16 < len(merged) < 100
    assert (
        sum(merged[-1]) < 60_000 - 5000 - value(trace, "select sum(in_full::int) from steps") + 200
    )
    assert rows(trace, "select step_count, in_full from steps where step = 777") == [(1, True)]
    total_ns = value(trace, "select sum(dur_ns) from steps where step > 0")
    assert total_ns == pytest.approx(times[-1] - times[0], abs=100 * MS)


def test_a_step_that_is_too_large_is_said_so_and_takes_no_other_s_place():
    with tapeline.profile("run.tape", ring="2MB", sample=False) as recording:
        for step in range(4000):
            # One is larger than the ring, one than its share, and one than a stretch.
            for _ in range({10: 70_000, 20: 14_000, 30: 6000}.get(step, 20)):
                with tapeline.span(f"step {step}"):
                    pass
            time.sleep(0.4 * (step in (10, 20, 30, 40)))
            tapeline.step()
    trace = recording.trace
    assert bytes_in("run.tape") <= 2_000_000
    assert every_step(trace) == list(range(4000))
    message = value(trace, "select message from health where code = 'slow_steps_dropped'")
    assert "10, 20." in message
    counts = "select step, count(*) from spans where step in (10, 20, 30, 40) group by all"
    assert rows(trace, f"{counts} order by all") == [(30, 6000), (40, 20)]


def test_steps_that_are_each_larger_than_the_ring_keep_their_rows():
    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for _ in range(5):
            for _ in range(40_000):
                with tapeline.span("work"):
                    pass
            tapeline.step()
    assert every_step(recording.trace) == list(range(5))
    assert column(recording.trace, "select distinct in_full from steps") == [False]
    assert codes(recording.trace) == ["ring", "slow_steps_dropped"]
    assert recording.trace.summary().data["earlier_steps"]["count"] == 5


def test_steps_that_compile_do_not_crowd_out_a_stall():
    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for step in range(3000):
            if step < 24 and step % 2:
                with tapeline._native.compile_span("recompile"):
                    time.sleep(0.15)
            for _ in range(20):
                with tapeline.span("work"):
                    pass
            time.sleep(0.1 * (step == 100))
            tapeline.step()
    trace = recording.trace
    compiled = "from steps where step < 24 and step % 2 = 1"
    assert rows(trace, f"select bool_and(warm_up), sum(in_full::int) <= 2 {compiled}") == [
        (True, True)
    ]
    assert rows(trace, "select in_full, warm_up from steps where step = 100") == [(True, False)]


def test_the_history_can_be_read_while_the_ring_turns_and_survives_kill_9(script):
    command = [TAPELINE, "run", "-q", "-o", "run.tape", "--ring", "2MB", script(COUNTING), "0"]
    with subprocess.Popen(command) as job:
        try:
            wait_until(lambda: confirmed() > 5000)
            for _ in range(3):
                least = confirmed()
                check_counting(trace := tapeline.load("run.tape"), least)
            os.kill(value(trace, "select pid from processes"), signal.SIGKILL)
            job.wait()
        finally:
            job.terminate()
    trace = tapeline.load("run.tape")
    check_counting(trace, confirmed())
    assert codes(trace) == ["died", "ring"]
    assert bytes_in("run.tape") <= 2_000_000


@pytest.mark.parametrize("where", ["remote", "bound"])
def test_a_remote_file_and_the_default_bound_keep_a_history_too(where, mount, script):
    if where == "remote":
        folder, options = mount(mounts.remote())[0], ["--ring", "2MB"]
    else:
        folder, options = mount(mounts.small_disk(30_000_000)), []
    program = script(COUNTING)
    cli("run", "-q", "-o", folder / "run.tape", *options, program, "8000")
    trace = tapeline.load(folder / "run.tape")
    check_counting(trace, 8000)
    assert trace.summary(steps="50").data["lines"][0]["line"] == line_of(program, "stall")


def test_no_row_spans_a_pause():
    from tapeline.record import switch

    def turn(is_on):
        switch.turn("run.tape", is_on)
        wait_until(lambda: tapeline.is_recording() == is_on)

    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for step in range(3000):
            if step in (100, 200, 300):
                turn(step == 200)
            if step == 300:
                turn(True)
            for _ in range(20):
                with tapeline.span("work"):
                    pass
            tapeline.step()
    numbers = column(recording.trace, "select step from steps order by step")
    assert numbers == [*range(100), *range(201, 300), *range(301, 3000)]


def test_calls_of_a_model_keep_their_rows_and_their_numbers(torch):
    model, head = torch.nn.Linear(8, 8), torch.nn.Softmax(1)
    with tapeline.profile("run.tape", ring="1MB") as recording, torch.no_grad():
        for call in range(4000):
            head(model(torch.ones(1 + call % 7, 8)))
            tapeline.counter("call", call)
            if call == 123:
                time.sleep(0.5)  # waits
    trace = recording.trace
    assert every_step(trace) == list(range(4000))
    pairs = rows(
        trace,
        """select step, value::int from steps join counters
        on time_ns between start_ns and start_ns + dur_ns""",
    )
    assert (123, 123) in pairs
    assert all(step == call for step, call in pairs)
    assert trace.summary(steps="123").data["lines"][0]["line"] == line_of(__file__, "waits")


def test_two_optimizers_make_one_step_and_two_threads_two_loops(torch):
    def train(optimizers, steps, stall):
        model = torch.nn.Linear(4, 4)
        optimizers = [torch.optim.SGD([one], lr=0.01) for one in model.parameters()][:optimizers]
        for step in range(steps):
            together.wait()
            model(torch.ones(2, 4)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                time.sleep(0.3 * (step == stall and optimizer is not optimizers[-1]))
        tids[len(optimizers)] = threading.get_native_id()

    together, tids = threading.Barrier(2), {}
    with tapeline.profile("run.tape", ring="2MB") as recording:
        other = threading.Thread(target=train, args=(1, 1500, None))
        other.start()
        train(2, 1500, 60)
        other.join()
    trace = recording.trace
    for tid in tids.values():
        numbers = column(trace, f"select step from steps where tid = {tid} and step > 0 order by 1")
        assert numbers == list(range(1, 1500))
    stalled = f"select in_full, dur_ns > {300 * MS} from steps where tid = {tids[2]} and step = 60"
    assert rows(trace, stalled) == [(True, True)]
    assert value(trace, "select count(*) - count(distinct (tid, start_ns, dur_ns)) from spans") == 0


def test_the_history_is_there_when_the_ring_holds_no_step_any_more():
    with tapeline.profile("run.tape", ring="1MB") as recording:
        for step in range(30):
            time.sleep(0.4 * (step == 7))  # rests
            tapeline.step()
        for _ in range(60_000):
            with tapeline.span("afterwards"):
                pass
    trace = recording.trace
    assert every_step(trace) == list(range(30))
    found = trace.summary().data
    assert found["steps"] is None
    slowest = found["earlier_steps"]["slowest"][0]
    assert (slowest["step"], slowest["line"]) == (7, line_of(__file__, "rests"))


def test_each_rank_keeps_the_step_in_which_one_of_them_stalled(script):
    program = script("""
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(700):
            if step == 40 and dist.get_rank() == 1:
                time.sleep(1)  # late
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """)
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    trace = record("--ring", "1MB", "--", sys.executable, *launch, program)
    of_ranks = "select count(*), bool_or(step = 40 and in_full) from steps group by process"
    assert rows(trace, of_ranks) == [(700, True)] * 2
    assert not {"collectives_inferred", "collective_unfinished"} & set(codes(trace))
    straggler = trace.ranks(steps="40:41").data["straggler"]
    assert (straggler["rank"], straggler["line"]) == (1, line_of(program, "late"))
    assert "--steps 40:41" in verb("summary", "run.tape").stdout


def test_a_slow_step_that_was_only_timed_keeps_its_samples(script):
    program = script(COUNTING)
    trace = record("--ring", "1MB", "--every", "20", program, "15000")
    assert every_step(trace) == list(range(15_000))
    assert rows(trace, "select in_full, step_count from steps where step = 50") == [(False, 1)]
    slowest = {row["step"]: row["line"] for row in trace.summary().data["earlier_steps"]["slowest"]}
    assert slowest[50] == line_of(program, "stall")
    assert trace.summary(steps="50").data["lines"][0]["line"] == line_of(program, "stall")


def test_the_history_gives_way_to_threads_that_need_its_room():
    together = threading.Barrier(48)

    def work():
        with tapeline.span("work"):
            together.wait()
        together.wait()

    with tapeline.profile("run.tape", ring="1MB", sample=False) as recording:
        for step in range(8000):
            for _ in range(1000 if step < 12 else 1):
                with tapeline.span("item"):
                    pass
            time.sleep(0.03 * (step < 12))
            tapeline.step()
        threads = [threading.Thread(target=work) for _ in range(together.parties)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        tapeline.mark("last")
    trace = recording.trace
    assert column(trace, "select name from marks") == ["last"]
    assert every_step(trace) == list(range(8000))
    assert value(trace, "select count(*) from steps where in_full and step < 12") < 4
    assert "slow_steps_dropped" in codes(trace)
