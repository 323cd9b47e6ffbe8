"""Recording on a container's filesystem, and on one with a server."""

import os
import signal
import sys
import time
from pathlib import Path

import mounts
import pytest
from support import (
    bytes_in,
    cli,
    codes,
    column,
    driven,
    numbers_in,
    refusal,
    rows,
    value,
    verb,
    wait_until,
)

import tapeline
from tapeline import liveness
from tapeline.schema.layout import SWITCH_SUFFIX


@pytest.fixture(params=["overlay", "remote", "remote without mappings"])
def folder(request, mount):
    if request.param == "overlay":
        return mount(mounts.overlay())
    return mount(mounts.remote(*["--direct-io"] * (request.param != "remote")))[0]


def is_in(tape, number):
    return number in numbers_in(tapeline.load(tape))


def test_a_running_job_is_live_and_can_be_paused_and_joined(folder):
    tape = folder / "run.tape"
    as_rank = {
        rank: {
            "launcher": [sys.executable],
            "env": os.environ | {"TAPELINE_TRACE": str(tape), "RANK": str(rank)},
        }
        for rank in (0, 1)
    }
    with driven(**as_rank[0]) as first:
        last = first.ask("items(100)")
        wait_until(lambda: is_in(tape, last))
        assert codes(tapeline.load(tape)) == ["live"]
        assert "A running job" in refusal("run", "--force", "-o", tape, "-c", "pass")
        with driven(**as_rank[1]) as second:
            assert second.ask("tapeline.is_recording()")
            assert verb("pause", tape).stdout == "Paused 2 processes.\n"
            assert not first.ask("tapeline.is_recording()")
            assert verb("resume", tape).stdout == "Resumed 2 processes.\n"
        first.ask("tapeline.push('last')")
        wait_until(lambda: "last" in column(tapeline.load(tape), "select name from spans"))
        first.kill()
    trace = tapeline.load(tape)
    assert rows(trace, "select rank, complete from processes") == [(0, False), (1, True)]
    assert codes(trace) == ["died", "paused"]


@pytest.mark.parametrize("options", [(), ("--ring", "2MB")])
def test_every_span_reaches_the_file(folder, options):
    with driven("-o", folder / "run.tape", *options) as job:
        job.ask("tapeline.push('outer')")
        last = job.ask("items(100_000)")
        job.ask("tapeline.pop()")
    trace = tapeline.load(folder / "run.tape")
    numbers = numbers_in(trace)
    assert numbers == list(range(numbers[0] if options else 0, last + 1))
    assert len(numbers) > 8000
    assert codes(trace) == ["ring"] * bool(options)
    outer = value(trace, "select id from spans where name = 'outer'")
    assert column(trace, "select distinct parent_id from spans where name like 'item %'") == [outer]
    assert not options or bytes_in(folder / "run.tape") <= 2_000_000


def test_the_program_and_its_forks_go_on_while_the_server_hangs(mount):
    folder, server = mount(mounts.remote())
    with driven("-o", folder / "run.tape") as job:
        server.send_signal(signal.SIGSTOP)
        job.ask("items(50_000)")
        job.ask("!ready, tell = os.pipe()")
        child = "(tapeline.mark('child'), os.write(tell, b'.'), os._exit(0))"
        assert job.ask(f"len(os.read(ready, 1)) if os.fork() else {child}") == 1
        last = job.ask("items(50_000)")
        server.send_signal(signal.SIGCONT)
        job.ask("os.wait()")
    trace = tapeline.load(folder / "run.tape")
    assert numbers_in(trace) == list(range(last + 1))
    assert column(trace, "select name from marks") == ["child"]
    assert "stalled" not in codes(trace)


def test_steps_go_on_while_the_server_is_slow_to_hand_out_the_switch(mount):
    folder, _ = mount(mounts.remote())
    with driven("-o", folder / "run.tape") as job:
        wait_until(lambda: os.path.exists("served/run.tape"))
        switch = Path("served/run.tape/pause" + SWITCH_SUFFIX)
        (held := Path(f"{switch}.held")).touch()
        switch.write_bytes(b"off")
        time.sleep(2)  # past the cache of attributes
        try:
            assert job.ask("(tapeline.step(), tapeline.is_recording())[1]")
        finally:
            held.unlink()
        wait_until(lambda: not job.ask("tapeline.is_recording()"))


@pytest.mark.parametrize("engine", ["native", "kineto"])
def test_the_chosen_steps_begin_and_end_while_the_server_hangs(mount, torch, engine):
    folder, server = mount(mounts.remote())
    with driven("-o", folder / "run.tape", "--steps", "2:4", "--engine", engine) as job:
        job.ask("!import torch")
        server.send_signal(signal.SIGSTOP)
        step = "(torch.ones(1).neg(), tapeline.step(), tapeline.is_recording())[2]"
        assert [job.ask(step) for _ in range(5)] == [False, True, True, False, False]
        server.send_signal(signal.SIGCONT)
    trace = tapeline.load(folder / "run.tape")
    assert column(trace, "select step from spans where name = 'aten::neg' order by 1") == [2, 3]
    assert not list((folder / "run.tape").glob("*" + SWITCH_SUFFIX))
    assert "tapeline:" not in job.errors


FOLLOW = """
import time
ready, tell = os.pipe()
def follow():
    for wanted in (True, False):
        while tapeline.is_recording() != wanted:
            time.sleep(0.01)
        os.write(tell, b".")
"""


def test_a_worker_follows_the_steps_on_a_server(mount):
    folder, _ = mount(mounts.remote())
    with driven("-o", folder / "run.tape", "--steps", "1:2") as job:
        job.ask(f"!exec({FOLLOW!r})")
        job.ask("os.fork() or (follow(), os._exit(0))")
        assert [job.ask("tapeline.step() or len(os.read(ready, 1))") for _ in range(2)] == [1, 1]
        assert job.ask("os.wait()[1]") == 0


def test_a_long_hang_leaves_a_gap_that_is_counted_and_memory_stays_true(mount, torch):
    folder, server = mount(mounts.remote())
    with driven("-o", folder / "run.tape") as job:
        job.ask("!import torch; gone = torch.zeros(111_111, dtype=torch.uint8)")
        server.send_signal(signal.SIGSTOP)
        job.ask("items(100_000, padding=1000)")
        assert not job.ask("tapeline.is_recording()")
        job.ask("!del gone; kept = torch.zeros(222_222, dtype=torch.uint8)")
        server.send_signal(signal.SIGCONT)
        wait_until(lambda: job.ask("tapeline.is_recording()"))
        last = job.ask("items(10)")
        wait_until(lambda: is_in(folder / "run.tape", last))
    trace = tapeline.load(folder / "run.tape")
    numbers = numbers_in(trace)
    assert numbers == [*range(len(numbers) - 10), *range(last - 9, last + 1)]
    assert 55_000 < len(numbers) < 70_000  # 64 MiB of them
    assert rows(trace, "select code, count from health") == [("stalled", 1)]
    assert column(trace, "select bytes from allocations where free_ns is null") == [222_222]


def test_a_pool_worker_that_is_ended_may_have_lost_its_last_task(mount, script):
    folder, _ = mount(mounts.remote())
    program = script("""
        import multiprocessing, time, tapeline
        def task(started):
            tapeline._native.flush()
            started.send(None)
            time.sleep(600)
        started, waiting = multiprocessing.Pipe()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(task, [started])
            waiting.recv()
    """)
    cli("run", "-q", "-o", folder / "run.tape", program)
    died = "select message from health where code = 'died'"
    assert "may not have reached" in value(tapeline.load(folder / "run.tape"), died)


def test_a_recording_can_be_read_by_its_own_program(mount):
    folder, _ = mount(mounts.remote("--flush-ms", "20"))
    with tapeline.profile(folder / "run.tape") as recording:
        tapeline.mark("just now")
        assert column(recording.trace, "select name from marks") == ["just now"]


def test_a_filesystem_that_takes_each_byte_once_is_refused_before_the_job(mount):
    folder, _ = mount(mounts.remote("--append-only", "--direct-io"))
    assert "Choose another path" in refusal("run", "-o", folder / "run.tape", "-c", "print(1)")


def test_a_writer_on_another_host_is_live_until_it_falls_silent(monkeypatch):
    cli("run", "-q", "-o", "run.tape", "-c", "import os; os._exit(0)")
    (file,) = (entry.path for entry in os.scandir("run.tape"))
    assert not liveness.is_being_written(file)
    with open(file, "r+b") as opened:
        opened.seek(512)
        opened.write(b"elsewhen")  # its boot id
    assert liveness.is_being_written(file)
    later = time.time() + liveness.SILENCE_SECONDS
    monkeypatch.setattr(time, "time", lambda: later)
    assert not liveness.is_being_written(file)


@pytest.mark.parametrize("options", [(), ("--ring", "2MB")])
def test_a_kill_leaves_a_remote_file_whole_up_to_some_moment(mount, options):
    folder, _ = mount(mounts.remote())
    for number in range(4):
        tape = folder / f"{number}.tape"
        with driven("-o", tape, *options) as job:
            job.ask("tapeline.push('outer'), items(30_000)")
            job.ask("tapeline._native.flush()")
            job.ask(f"items({1 + 17_000 * number}), os.kill(os.getpid(), 9)")
        trace = tapeline.load(tape)
        numbers = numbers_in(trace)
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        assert numbers[-1] >= 29_999
        assert column(trace, "select name from spans where kind = 'other'") == []
        assert "outer" in column(trace, "select name from spans where not finished")
        assert codes(trace) == ["died", *["ring"] * bool(options)]
