"""Collectives are matched, clocks aligned and the late rank named, where the truth is known."""

import gzip
import json
import os
import re
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from ranks_support import EPOCH_US, TRANSFER_US, US, Job
from support import MS, ROOT, TESTS, cli, cli_json, column, execute, refusal, rows, value

import tapeline
from tapeline.analysis.ranks import ranks_of
from tapeline.execution import pool

SKEWS_US = [0, 3_000_000, -7_500_000, 40_000]


def skewed(rank, us):
    return us + SKEWS_US[rank]


def slow(late, us=5000):
    return lambda rank, step: us * (rank == late)


def waits(trace, rank):
    query = f"select wait_ns, late_rank from collectives where rank = {rank} order by start_ns"
    return rows(trace, query)


def codes(trace):
    return column(trace, "select code from health order by code")


@pytest.mark.parametrize("numbered", [True, False])
def test_waits_are_exact_although_clocks_differ_by_seconds(numbered):
    job = Job(4).train(20, slow(2), numbered=numbered)
    trace = tapeline.load(job.save(clock=skewed))
    for rank in range(4):
        assert waits(trace, rank) == [(wait * US, late) for _, wait, late in job.truth[rank]]
    transfers = "select distinct dur_ns - wait_ns, name, bytes from collectives"
    assert rows(trace, transfers) == [(TRANSFER_US * US, "all_reduce", 1024)]
    assert column(trace, "select distinct seq from collectives order by 1") == list(range(1, 21))
    assert codes(trace) == ([] if numbered else ["collectives_inferred"])

    # Every table is on the one clock, and each process keeps what its own said.
    assert rows(trace, "select distinct start_ns from steps where step = 0") == [(0,)]
    epochs = column(trace, "select epoch_ns from processes order by rank")
    assert epochs == [(EPOCH_US + skew) * US for skew in SKEWS_US]
    found = trace.ranks().data
    assert [rank["clock_offset_ns"] for rank in found["ranks"]] == [us * US for us in SKEWS_US]
    assert found == asdict(ranks_of(trace._run))


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_hold_different_stretches_of_the_job(numbered, seed):
    job = Job(4, seed).train(60, slow(0), numbered=numbered)
    ends = [start + wait + TRANSFER_US + 1 for start, wait, _ in job.truth[0]]
    held = [range(60), range(7, 60), range(20, 55), [*range(3, 25), *range(40, 60)]]

    def keep(rank, us):
        return sum(us >= end for end in ends) in held[rank]

    trace = tapeline.load(job.save(clock=skewed, keep=keep))
    for rank in (1, 2, 3):
        assert waits(trace, rank) == [(job.truth[rank][at][1] * US, 0) for at in held[rank]]
    assert waits(trace, 0)[:4] == [(None, None)] * 3 + [(0, 0)]


def test_a_drifting_clock_does_not_pass_for_waiting():
    job = Job(2).train(400, lambda rank, _: 500_000 + 2000 * rank)
    trace = tapeline.load(job.save(clock=lambda rank, us: us * (1 + rank * 1e-4)))  # 20 ms in all
    found = [wait for wait, _ in waits(trace, 0)]
    assert found == pytest.approx([wait * US for _, wait, _ in job.truth[0]], abs=100 * US)


def test_a_rank_that_is_late_from_waiting_elsewhere_is_not_blamed():
    job = Job(4)
    for step in range(10):
        starts = list(job.now)
        for rank in range(4):
            job.compute(rank, 10_000 + rank)
        job.compute(3, 8000, "aten::sort")
        job.meet([0, 1], group="1")
        job.meet([2, 3], group="2")
        job.compute(2, 100)
        job.meet()
        job.end_step(step, starts)
    trace = tapeline.load(job.save(clock=skewed))
    last = "select distinct group_name, late_rank from collectives order by 1"
    assert rows(trace, last) == [("0", 2), ("1", 1), ("2", 3)]
    late = trace.ranks().data["straggler"]
    assert (late["rank"], late["causes"][0]["name"]) == (3, "aten::sort")
    assert late["cost_ns"] == pytest.approx(8 * MS, rel=0.02)
    finding = "select cost_ns, message from findings where code = 'straggler'"
    assert rows(trace, finding) == [(late["cost_ns"], late["message"])]


def test_a_wait_that_other_work_hides_costs_nothing():
    job = Job(2).train(10, slow(1))
    for start, wait, _ in job.truth[0]:
        job.add(0, "kernel", "gemm", start, start + wait - 200, pid=0, tid=8)
    trace = tapeline.load(job.save())
    assert value(trace, "select min(wait_ns) from collectives where rank = 0") > 4 * MS
    found = trace.ranks().data
    assert (found["ranks"][0]["wait_ns"], found["straggler"]) == (200 * US, None)


def test_who_leaves_a_broadcast_early_waited_only_for_the_root():
    job = Job(3).train(3)
    for rank, (comes, leaves) in enumerate([(2000, 2300), (0, 2300), (9000, 9300)]):
        end = job.now[rank] + leaves
        job.compute(rank, comes + 1)
        job.launch(rank, end, "broadcast", ("0", 4))
    trace = tapeline.load(job.save())
    query = "select wait_ns from collectives where name = 'broadcast' order by rank"
    assert column(trace, query) == [0, 2 * MS, 0]


@pytest.mark.parametrize(
    "extra_us",
    [
        lambda rank, step: 0,
        lambda rank, step: 5000 * (rank == step % 4),
        lambda rank, step: 200_000 * ((rank, step) == (1, 9)),
    ],
    ids=["even", "in turn", "once"],
)
def test_no_straggler_where_no_rank_is_usually_late(extra_us):
    trace = tapeline.load(Job(4).train(21, extra_us).save())
    assert "No rank holds the others up" in str(trace.ranks())
    assert "straggler" not in column(trace, "select code from findings")


def test_missing_and_unreadable_ranks_are_reported_and_the_rest_compared():
    folder = Job(6).train(10, slow(2)).save()
    os.remove("job/rank0.json")
    assert codes(tapeline.load(folder)) == ["missing_ranks"]
    Path("job/rank5.json").write_text("not a trace")
    found = cli_json("ranks", folder)
    assert (found["missing"], found["straggler"]["rank"]) == ([0, 5], 2)
    problems = {problem["code"]: problem["message"] for problem in found["health"]}
    assert "ranks 0, 5" in problems["missing_ranks"]
    assert "rank5.json" in problems["not_read"]


def test_a_large_job_fits_a_screen_and_shows_the_late_rank():
    shown = cli("ranks", Job(40).train(4, slow(33)).save()).stdout
    assert re.search(r"^ +33 .* late$", shown, re.M)
    assert "and 24 more" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_the_json_is_as_the_manual_says():
    found = tapeline.load(Job(2).train(5, slow(1), numbered=False).save()).ranks().data
    examples = {f"ranks.{key}": found[key][0] for key in ("ranks", "collectives", "health")}
    examples |= {"ranks": found, "ranks.straggler": found["straggler"]}
    examples["ranks.straggler.causes"] = found["straggler"]["causes"][0]
    manual = (ROOT / "docs" / "json.md").read_text()
    for name, example in examples.items():
        keys = re.search(rf"^\| `{name}` \| .*? \| (.*) \|$", manual, re.M)[1]
        assert list(example) == re.findall(r"`(\w+)`", keys)


def test_a_trace_without_ranks_says_so():
    trace = tapeline.load(TESTS / "data" / "format-1.tape")
    assert "has no ranks" in str(trace.ranks())
    assert rows(trace, "from collectives") == []
    assert "does not exist" in refusal("ranks", "nowhere")


def test_the_pool_gives_the_same_and_does_not_run_an_unguarded_script_again(script):
    folder = Job(4).train(10, slow(1)).save(clock=skewed)
    program = script("""
        import json, tapeline
        from tapeline.execution import pool
        pool._worker_count, pool.attempt = lambda _: 2, None
        open("runs", "a").write("x")
        print(json.dumps(tapeline.load("job").ranks().data))
    """)
    assert json.loads(execute(sys.executable, program).stdout) == tapeline.load(folder).ranks().data
    assert Path("runs").read_text() == "x"


def test_a_worker_that_dies_costs_only_its_file(monkeypatch):
    trace, send = tapeline.load(Job(4).train(10, slow(1)).save()), pool._Worker.send

    def send_or_kill(worker, task):
        if task.path.name == "rank2.json":
            worker._process.send_signal(signal.SIGKILL)
        send(worker, task)

    monkeypatch.setattr(pool._Worker, "send", send_or_kill)
    monkeypatch.setattr(pool, "_worker_count", lambda _: 2)
    found = trace.ranks().data
    assert (found["missing"], found["straggler"]["rank"]) == ([2], 1)
    assert "rank2.json died" in found["health"][-1]["message"]


def nccl_kernels(file):
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    kernels = [e for e in events if e.get("cat") == "kernel" and e["name"].startswith("nccl")]
    return sorted((event["ts"], event["dur"]) for event in kernels)


def copy_with_skews(source, skews_us):
    Path("skewed").mkdir()
    for file, skew in zip(sorted(source.iterdir()), skews_us, strict=True):
        document = json.loads(gzip.decompress(file.read_bytes()))
        for event in document["traceEvents"]:
            event["ts"] += skew
        Path("skewed", file.stem).write_text(json.dumps(document))
    return "skewed"


def test_eight_real_nccl_ranks(shared):
    folder = shared / "traces" / "param" / "dlrm_8_ranks"
    kernels = [nccl_kernels(file) for file in sorted(folder.iterdir())]
    lasts = [max(start for start, _ in same) for same in zip(*kernels, strict=True)]
    expected = [
        min(last - start, dur) * US
        for mine in kernels
        for (start, dur), last in zip(mine, lasts, strict=True)
    ]
    query = "select wait_ns from collectives order by rank, seq"
    trace = tapeline.load(folder)
    assert column(trace, query) == expected
    assert trace.ranks().data["straggler"]["rank"] == 7
    assert rows(trace, "select name, bytes from collectives where rank = 0 and seq = 5") == [
        ("all_reduce", 394_241 * 4)
    ]
    moved = tapeline.load(copy_with_skews(folder, [0] * 4 + [2_500_000] * 4))
    assert column(moved, query) == pytest.approx(expected, abs=5 * US)


@pytest.mark.parametrize("skew_us", [0, -4_000_000])
def test_two_real_ranks_of_128_that_each_lack_some_collectives(shared, skew_us):
    trace = tapeline.load(copy_with_skews(shared / "traces" / "hta" / "two_ranks", [0, skew_us]))
    # Only these five have kernels that overlap in the two files.
    paired = "select name from collectives where rank = 0 and wait_ns > 0 order by seq"
    assert column(trace, paired) == [
        *("all_to_all", "all_reduce", "all_gather", "all_reduce", "all_gather")
    ]
    assert value(trace, "select count(*) from collectives where wait_ns is null") == 10
    found = trace.ranks().data
    assert found["missing"] == list(range(2, 128))
    assert found["ranks"][1]["clock_offset_ns"] == pytest.approx(skew_us * US, abs=100 * US)


def test_groups_and_sizes_of_a_newer_nccl_file(shared):
    trace = tapeline.load(shared / "traces" / "hta" / "a100_nccl.json.gz")
    first = "select group_name, name, bytes, wait_ns from collectives order by seq limit 2"
    assert rows(trace, first) == [
        ("0", "broadcast", 53_120 * 4, None),
        ("0", "broadcast", 424, None),
    ]
    total_ns = value(trace, "select sum(dur_ns) from collectives")
    assert total_ns == pytest.approx(46_876_493, abs=50)  # comm_us in expected.json


@pytest.mark.parametrize(("size", "evened_us"), [(2, 6000), (4, 4000)])
def test_uneven_work_promises_what_evening_it_out_saves(size, evened_us):
    def step_and_promise(folder, extra_us):
        trace = tapeline.load(Job(size).train(10, extra_us).save(folder))
        promised = "select max(cost_ns) from findings where code = 'straggler'"
        return trace.summary().data["steps"]["mean_ns"], rows(trace, promised)[0][0]

    before, promise = step_and_promise("uneven", lambda rank, _: 10_000 if rank == 1 else 2000)
    after, _ = step_and_promise("even", lambda *_: evened_us)
    assert promise == pytest.approx(before - after, rel=0.1)
