"""The verdict on real gloo jobs, each with one planted fault."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import TESTS, cli_json, line_of, verb, wait_until
from where_support import LOOPBACK, kill, once, running, says

import tapeline
from tapeline.analysis.where import ranks
from tapeline.events.traits import Trait
from tapeline.readers.running.processes import family_of
from tapeline.readers.tape import Tape

PROGRAM = TESTS / "data" / "hangs.py"


@pytest.fixture(scope="module")
def server(torch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with running(sys.executable, PROGRAM, env=LOOPBACK, text=True, **pipes) as server:
        yield server


@pytest.fixture
def start(server, monkeypatch):
    """Starts jobs side by side, for the rest of the test."""
    monkeypatch.setattr(ranks, "_STUCK_NS", 1.5e9)
    monkeypatch.setattr(ranks, "_STUCK_TIMES", 1)
    leaders = []

    def start(*jobs):
        for job in jobs:
            print(json.dumps([job, os.getcwd()]), file=server.stdin, flush=True)
            leaders.append(int(server.stdout.readline()))
        files = [Path(f"{job}.ready{n}") for job in jobs if job != "never_began" for n in range(3)]
        wait_until(lambda: all(map(Path.exists, files)))

    yield start
    kill(one.pid for leader in leaders for one in family_of(leader))


def verdict(job, condition):
    return once(lambda rows: condition(rows[0]["verdict"]), f"{job}.tape")[0]["verdict"]


def found(job, code, callers, suspects, saying=""):
    """A loaded machine can take its time to get there."""
    wanted = (code, callers, suspects)
    return verdict(
        job,
        lambda one: (
            (one["code"], one["callers"], one["suspects"]) == wanted and saying in one["message"]
        ),
    )


def at(marker):
    return f"hangs.py:{line_of(PROGRAM, marker)}"


def pids_of(job):
    query = "select pid from processes where rank is not null order by rank"
    return [pid for (pid,) in tapeline.load(f"{job}.tape").sql(query).fetchall()]


def test_a_healthy_job_is_not_hung_and_no_rank_is_blamed_when_all_are_killed(start):
    start("healthy")
    # By then its early receive has been open for long.
    once(
        lambda rows: any(span["for_ns"] > 1.5e9 for row in rows for span in row["inside"]),
        "healthy.tape",
    )
    answers = [cli_json("where", "healthy.tape") for _ in range(15)]
    assert any(row["collective"] for rows in answers for row in rows)
    # A rank that gets no core for a second is late indeed.
    codes = [rows[0]["verdict"]["code"] for rows in answers]
    assert "running" in codes
    assert set(codes) <= {"running", "late", "unclear"}
    assert not any(rows[0]["verdict"]["collective"] == "recv" for rows in answers)
    kill(pids_of("healthy"))
    assert found("healthy", "died", [], [0, 1, 2])["collective"] is None


def test_the_rank_that_never_called_is_named_with_where_it_is_instead(start):
    start("skipped", "unsampled", "finished")
    one = found("skipped", "stuck", [0, 2], [1])
    assert (one["collective"], one["group"], one["seq"]) == ("all_reduce", "0", 4)
    assert one["message"].endswith(
        f"in all_reduce (call 4 of the default group): ranks 0, 2 called it at {at('reduces')}, "
        f"and rank 1 has not called it. Rank 1 sleeps at {at('rests')} in rest."
    )
    assert verb("where", "skipped.tape").stdout.startswith("Stuck for ")
    rows = cli_json("where", "skipped.tape")
    assert rows[0]["ranks"] == [1]
    assert [row["verdict"] for row in rows[1:]] == [None] * (len(rows) - 1)
    (process,) = rows[0]["processes"]
    only = cli_json("where", "skipped.tape", "--process", process)
    assert (only[0]["verdict"]["callers"], only[0]["processes"]) == ([0, 2], [process])

    assert found("unsampled", "late", [0, 2], [1])["seq"] == 4
    assert found("finished", "idle", [], [])["collective"] is None


def test_a_rank_that_works_is_late_however_far_back_its_last_call_lies(start):
    start("busy")
    wait_until(Path("busy.worked1").exists)
    one = verdict("busy", lambda one: (one["for_ns"] or 0) > 2e9)
    assert (one["code"], one["seq"], one["suspects"]) == ("late", 4, [1])


def test_calls_that_the_tape_lacks_are_not_said_to_be_missing(start):
    jobs = ("in_a_ring", "without_shapes", "resumed")
    start(*jobs)
    assert cli_json("where", "resumed.tape")[0]["verdict"]["code"] == "paused"
    time.sleep(0.5)  # for the ranks to make their calls
    verb("resume", "resumed.tape")
    wait_until(Path("in_a_ring.worked1").exists)
    for job in jobs:
        one = found(job, "unclear", [0, 2], [1], "cannot")
        assert (one["collective"], "not called" in one["message"]) == ("all_reduce", False)


def test_numbers_that_unrecorded_sends_have_shifted_are_not_trusted(start):
    start("renumbered")
    wait_until(lambda: len(list(Path().glob("renumbered.sent*"))) == 3)
    verb("resume", "renumbered.tape")
    Path("renumbered.go").touch()
    one = verdict("renumbered", lambda one: one["collective"] == "barrier" and one["for_ns"] > 2e9)
    assert one["code"] != "mismatch"
    assert 0 in one["suspects"]
    assert not re.search(r"ranks? \S*[12]\S* ha(s|ve) not called", one["message"])


def test_a_rank_that_called_another_is_named_whether_gloo_hangs_or_aborts(start):
    cases = {
        "other_name": ("barrier at", "all_reduce at"),
        "other_size": ("all_reduce with 3,200 bytes of float32", "all_reduce with 1,600 bytes"),
        "other_dtype": ("all_reduce with 3,200 bytes of float64", "all_reduce with 1,600 bytes"),
        "other_root": ("broadcast with the root 1", "broadcast with the root 0"),
    }
    start(*cases)
    for job, (odd, usual) in cases.items():
        one = found(job, "mismatch", [0, 1, 2], [1])
        assert one["seq"] == 4
        assert f"rank 1 called {odd}" in one["message"]
        assert f"ranks 0, 2 called {usual}" in one["message"]


def test_a_rank_with_fewer_batches_leaves_ddp_s_own_all_reduce(start):
    start("fewer_batches")
    message = found("fewer_batches", "mismatch", [0, 1, 2], [1])["message"]
    assert f"ranks 0, 2 called all_reduce at {at('backward')}" in message
    assert "equally many batches" in message


def test_a_circle_is_a_deadlock_and_of_a_chain_the_end_is_blamed_live_and_dead(start):
    start("circle", "other_tag", "chain")
    for job in ("circle", "other_tag"):
        message = verdict(job, lambda one: one["code"] == "deadlock" and one["for_ns"] > 1.5e9)[
            "message"
        ]
        assert "rank 0 has not called" in message
        assert "rank 1 has not called" in message
        kill(pids_of(job))
        verdict(job, lambda one: one["code"] == "deadlock" and "1 never called" in one["message"])
    message = found("chain", "stuck", [1], [2], "Rank 0 is held up in other calls.")["message"]
    assert "call 1 of the group of ranks 1-2" in message
    kill(pids_of("chain"))
    found("chain", "stuck", [1], [2], "Cut off")


def test_of_asynchronous_calls_the_first_is_stuck_also_by_the_hosts_calls_alone(start, monkeypatch):
    start("asynchronous", "other_name", "finished")
    one = found("asynchronous", "stuck", [0, 2], [1])
    assert (one["seq"], at("starts") in one["message"]) == (4, True)

    # As with NCCL, no range of the backend's says that a call has ended.
    read = Tape.latest_with
    calls_alone = lambda self, _, *rest: read(self, Trait.COLLECTIVE_CALL, *rest)  # noqa: E731
    monkeypatch.setattr(Tape, "latest_with", calls_alone)
    assert found("asynchronous", "stuck", [0, 2], [1])["seq"] == 4
    assert found("other_name", "mismatch", [0, 1, 2], [1])["seq"] == 4
    assert found("finished", "idle", [], [])["collective"] is None


def test_a_send_with_no_receive_is_named_and_one_that_was_received_is_not(start):
    start("unreceived", "unanswered", "monitored")
    assert found("unreceived", "stuck", [1], [2])["message"].endswith(
        f"in a send to rank 2 (tag 7, the group of ranks 1-2): rank 1 called it at {at('sends')}, "
        f"and rank 2 has not called a matching recv. Rank 2 sleeps at {at('rests')} in rest."
    )
    assert found("unanswered", "stuck", [0], [1])["collective"] == "recv"
    # Its own sends and receives do not say who the peer is.
    one = verdict("monitored", lambda one: one["collective"])
    assert (one["code"], one["collective"]) == ("unclear", "monitored_barrier")


def test_a_call_that_failed_is_put_down_to_the_rank_that_was_missing(start):
    fates = {
        "exited": "rank 1 never called it. Rank 1 has exited.",
        "killed": "rank 1 never called it. Rank 1 died",
        "timed_out": "rank 1 has not called it. Rank 1 sleeps",
    }
    start(*fates)
    for job, fate in fates.items():
        found(job, "stuck", [0, 2], [1], fate)
        verdict(job, lambda one: one["message"].startswith("Cut off after "))


def test_a_stopped_rank_is_the_cause_until_it_goes_on(start):
    start("stopped")
    message = found("stopped", "stuck", [0, 2], [1], "Rank 1 is stopped by a signal")["message"]
    pid = pids_of("stopped")[1]
    assert f"kill -CONT {pid}" in message
    os.kill(pid, signal.SIGCONT)
    found("stopped", "idle", [], [])


def test_a_rank_with_no_file_or_that_was_read_too_early_is_not_said_to_be_absent(start):
    start("never_began", "skipped")
    found("skipped", "stuck", [0, 2], [1])
    one = found("never_began", "unclear", [0, 1], [2], "Rank 2 has no file in the tape")
    assert one["collective"] == "init_process_group"

    trace = tapeline.load("skipped.tape")
    (absent,) = (process for process in trace._events.processes if process.rank == 1)
    absent.presence = absent.presence._replace(read_ns=absent.epoch_ns)
    one = trace.where().data[0]["verdict"]
    assert (one["code"], "not called" in one["message"]) == ("unclear", False)

    shutil.copytree("skipped.tape", "part.tape", ignore=lambda *_: [absent.source])
    message = cli_json("where", "part.tape")[0]["verdict"]["message"]
    assert "cannot tell whether rank 1 did. Rank 1 has no file in the tape" in message
    assert "died" not in message
    whole = Path("skipped.tape", absent.source).read_bytes()
    Path("part.tape", absent.source).write_bytes(whole[:-4096])
    assert "cannot tell whether rank 1" in cli_json("where", "part.tape")[0]["verdict"]["message"]


def test_an_earlier_attempt_does_not_count(start):
    start("killed")
    wait_until(
        lambda: (
            tapeline.load("killed.tape").where().data[0]["verdict"]["message"].startswith("Cut off")
        )
    )
    start("circle")
    assert "died" not in once(says("deadlock"), ".")[0]["verdict"]["message"]
