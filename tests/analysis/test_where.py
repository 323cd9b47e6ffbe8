import os
import signal
import subprocess
import time
from pathlib import Path

from support import MS, TAPELINE, cli, cli_json, line_of, record, wait_until

import tapeline

HANG = """
    import os, sys, time, torch, torch.distributed as dist, tapeline
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"),
                            rank=rank, world_size=3)
    for step in range(4):
        with tapeline.span("step", number=step):
            open(f"at-{rank}-{step}", "w")
            if (rank, step) != (1, 3):
                dist.all_reduce(torch.ones(4))  # reduces
    time.sleep(600)  # sleeps
"""


def main_threads(places):
    return [place for place in places if place["thread"] == "MainThread"]


def test_the_rank_that_skipped_a_collective_stands_out_live_and_dead(script):
    command = [TAPELINE, "run", "-q", "--append", "-o", "run.tape", script(HANG)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    jobs = [subprocess.Popen(command, env={**environment, "RANK": str(n)}) for n in range(3)]
    try:
        wait_until(lambda: len(list(Path().glob("at-*-3"))) == 3, 180)
        hung_at = time.monotonic()
        time.sleep(1.5)
        live = cli_json("where", "run.tape")
        waited_ns = (time.monotonic() - hung_at) * 1e9
        text = cli("where", "run.tape").stdout
        for pid in tapeline.load("run.tape").sql("select pid from processes").fetchall():
            os.kill(*pid, signal.SIGSTOP)  # so that none sees another die
        for pid in tapeline.load("run.tape").sql("select pid from processes").fetchall():
            os.kill(*pid, signal.SIGKILL)
    except BaseException:
        for job in jobs:
            job.terminate()
        raise
    finally:
        for job in jobs:
            job.wait()

    for places, state in ((live, "live"), (cli_json("where", "run.tape"), "died")):
        odd, others = main_threads(places)
        assert places[0] == odd
        assert {place["state"] for place in places} == {state}
        assert (odd["ranks"], odd["is_odd"], odd["inside"]) == ([1], True, [])
        assert odd["line"] == line_of("program.py", "sleeps")
        assert (others["ranks"], others["is_odd"], others["is_waiting"]) == ([0, 2], False, True)
        assert others["line"] == line_of("program.py", "reduces")
        assert others["call"].startswith("all_reduce")
        assert [span["name"] for span in others["inside"]] == ["step"]
    assert 1000 * MS < main_threads(live)[1]["shortest_ns"] < waited_ns + 3000 * MS
    verdict, first, *_ = text.split("\n\n")
    assert "rank 1 has not called it" in " ".join(verdict.split())
    assert first.startswith("Rank 1 (program.py): waiting for ")
    assert "<- unlike the other ranks" in first.splitlines()[0]
    assert "Ranks 0, 2" in text
    assert "dist.all_reduce(torch.ones(4))" in text


def test_a_crash_shows_the_operator_and_layer_that_it_was_in(script):
    program = script("""
        import os, torch
        library = torch.library.Library("demo", "DEF")
        library.define("crash(Tensor x) -> Tensor")
        library.impl("crash", lambda x: os.kill(os.getpid(), 9), "CPU")
        class Layer(torch.nn.Module):
            def forward(self, x):
                return torch.ops.demo.crash(x)  # crashes
        torch.nn.Sequential(torch.nn.ReLU(), Layer())(torch.ones(1))
    """)
    (place,) = main_threads(record(program, status=None).where().data)
    assert (place["state"], place["module"]) == ("died", "1")
    assert place["line"] == line_of(program, "crashes")
    assert place["inside"][-1]["name"] == "demo::crash"


def test_without_the_sampler_a_hang_is_timed_by_the_clock():
    with tapeline.profile(sample=False, memory=False) as recording, tapeline.span("stuck"):
        time.sleep(0.3)
        (place,) = recording.trace.where().data
    assert place["inside"][0]["for_ns"] == place["longest_ns"] >= 300 * MS


def test_a_job_that_has_ended_says_so(script):
    record(script("print()"))
    assert cli("where", "run.tape").stdout == "Process 0 (program.py): exited\n"


def test_an_imported_trace_shows_what_never_ended(shared):
    places = tapeline.load(shared / "traces/speedscope/simple-partial.json").where().data
    assert [place["state"] for place in places] == ["stopped"]
    Path("open.json").write_text(
        '[{"ph":"B","name":"<b>","ts":0,"pid":1,"tid":2},{"ph":"X","name":"x","ts":1,"dur":4,"pid":1,"tid":2}]'
    )
    (place,) = tapeline.load("open.json").where().data
    assert (place["inside"], place["after"]) == ([{"name": "<b>", "for_ns": 5000}], "x")
