"""By default a tape takes a tenth of the free space, and keeps the latest events within that."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mounts
import pytest
from support import (
    TAPELINE,
    bytes_in,
    cli,
    cli_json,
    codes,
    column,
    driven,
    line_of,
    numbers_in,
    rows,
    value,
    verb,
)

import tapeline

MB = 1_000_000
ITEMS_IN_A_MB = 11_000  # a span is 44 bytes, and its new name about 50


@pytest.fixture
def disk(mount):
    return mount(mounts.small_disk(50 * MB))


def assert_has_the_latest(trace, last, at_least):
    numbers = numbers_in(trace)
    assert numbers == list(range(numbers[0], last + 1))
    assert at_least < len(numbers) < last


def test_a_job_that_would_fill_its_disk_keeps_the_latest_events_in_a_tenth(disk):
    with driven("-o", disk / "run.tape") as job:
        for _ in range(20):
            last = job.ask(f"items({3 * ITEMS_IN_A_MB})")
            assert bytes_in(disk / "run.tape") <= 5 * MB
    assert (job.returncode, job.errors) == (0, "")
    trace = tapeline.load(disk / "run.tape")
    assert_has_the_latest(trace, last, 2 * ITEMS_IN_A_MB)
    assert codes(trace) == ["ring"]


def test_unlimited_lifts_the_bound(disk):
    with driven("-o", disk / "run.tape", "--max-size", "Unlimited") as job:
        last = job.ask(f"items({10 * ITEMS_IN_A_MB})")
    trace = tapeline.load(disk / "run.tape")
    assert numbers_in(trace) == list(range(last + 1))
    assert bytes_in(disk / "run.tape") > 9 * MB
    assert codes(trace) == []


def test_every_answer_says_what_it_covers(disk, torch):
    with tapeline.profile(disk / "run.tape") as recording:
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(2000):
            tapeline.counter("step", step)
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    trace = recording.trace
    end, last = (
        value(trace, "select end_ns / 1e9 from processes"),
        trace.summary().data["earlier_steps"]["last"],
    )
    start = float(re.search(r"covers the run from ([\d.]+) s", str(trace.top()))[1])
    since, until = rows(
        trace, f"select start_ns, start_ns + dur_ns from steps where step = {last}"
    )[0]
    assert since / 1e9 - 0.001 < start < until / 1e9 + 0.001
    covers = f"covers the run from {start:.3f} s to {end:.3f} s"
    for answer in (trace.summary(), trace.top(), trace.lines(), trace.memory()):
        assert covers in " ".join(str(answer).split())
    for words in (["top", "--json"], ["sql", "from steps"], ["export", "-o", "run.json"]):
        assert covers in verb(words[0], recording.path, *words[1:]).stderr
    steps = rows(
        trace,
        """select step, value::int from steps join counters
        on time_ns between start_ns and start_ns + dur_ns order by step""",
    )
    assert last > 500
    assert all(step == counted for step, counted in steps)
    assert [step for step, _ in steps if step > last] == list(range(last + 1, 2000))


def test_counted_lines_keep_their_names_past_the_bound(disk, script):
    program = script("""
        import tapeline
        def early():
            return 1  # early
        early()
        for number in range(100_000):
            with tapeline.span(f"item {number}"):
                number += 1  # late
    """)
    cli("run", "-q", "--lines", "-o", disk / "run.tape", program)
    trace = tapeline.load(disk / "run.tape")
    hits = dict(rows(trace, "select line, hits from lines"))
    assert (hits[line_of(program, "early")], hits[line_of(program, "late")]) == (1, 100_000)
    assert "whole run" in value(trace, "select message from health where code = 'ring'")


@pytest.mark.parametrize(("options", "most"), [((), 5 * MB), (("--ring", "1MB"), 3 * MB)])
def test_the_bound_holds_while_workers_come_and_go(disk, options, most):
    with driven("-o", disk / "run.tape", *options) as job:
        job.ask("items(10)")
        for number in range(30):
            assert job.ask(f"worker('worker {number}', {ITEMS_IN_A_MB // 2})") == 0
            assert bytes_in(disk / "run.tape") <= most
    trace = tapeline.load(disk / "run.tape")
    kept = column(trace, "select name[8:]::int from spans where name like 'worker %' order by 1")
    assert 2 <= len(kept) < 10
    assert kept == list(range(kept[0], 30))
    assert rows(trace, "select code, count from health") == [("processes_dropped", kept[0])]
    assert value(trace, "select count(*) from spans where process = 0 and kind = 'user'") == 10


@pytest.mark.parametrize("spare", [1, 2, 3])
def test_workers_that_are_short_of_descriptors_keep_the_bound_and_harm_no_one(disk, script, spare):
    program = script(f"""
        import contextlib, os, resource, tapeline
        def work():
            for _ in range(150_000):
                with tapeline.span("item"):
                    pass
        for _ in range(3):
            if not os.fork():
                resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
                held = []
                with contextlib.suppress(OSError):
                    while True:
                        held.append(os.open(os.devnull, os.O_RDONLY))
                for descriptor in held[:{spare}]:
                    os.close(descriptor)
                work()
                os._exit(0)
        assert [os.wait()[1] for _ in range(3)] == [0] * 3
        print(sum(entry.stat().st_size for entry in os.scandir({str(disk / "run.tape")!r})))
        work()
        tapeline.mark("done")
    """)
    assert int(cli("run", "-q", "-o", disk / "run.tape", program).stdout) <= 5 * MB
    assert column(tapeline.load(disk / "run.tape"), "select name from marks") == ["done"]


@pytest.mark.parametrize("items", [6000, 100_000])
def test_what_is_covered_counts_from_the_jobs_start_when_its_first_file_is_gone(script, items):
    program = script(f"""
        import sys, time, tapeline
        time.sleep(float(sys.argv[1]))
        for _ in range({items}):
            with tapeline.span("item"):
                pass
    """)
    one_by_one = (
        f"{sys.executable} {program} 3; for n in $(seq 12); do {sys.executable} {program} 0; done"
    )
    cli("run", "-q", "--ring", "1MB", "-o", "run.tape", "--", "sh", "-c", one_by_one)
    said = " ".join(verb("top", "run.tape").stdout.split() + verb("top", "run.tape").stderr.split())
    assert float(re.search(r"covers the run from ([\d.]+) s", said)[1]) > 3


def test_where_takes_little_memory_from_a_job_whose_ring_is_large():
    def peak_of_where():
        with subprocess.Popen([TAPELINE, "where", "run.tape"], stdout=subprocess.PIPE) as where:
            assert b"waiting" in where.stdout.read()
            return os.wait4(where.pid, 0)[2].ru_maxrss * 1024

    with driven("-o", "run.tape", "--ring", "100MB") as job:
        job.ask("tapeline.push('waiting')")
        while_empty = peak_of_where()
        job.ask("!for _ in range(3_000_000): tapeline.push('item'), tapeline.pop()")
        assert peak_of_where() < while_empty + 30 * MB


def test_workers_that_are_killed_give_their_room_back(disk):
    killed = f"(items({ITEMS_IN_A_MB}), os.kill(os.getpid(), 9))"
    with driven("-o", disk / "run.tape") as job:
        for _ in range(15):
            job.ask(f"os.wait() if os.fork() else {killed}")
            assert bytes_in(disk / "run.tape") <= 5 * MB
    last = "(select max(process) from processes)"
    trace = tapeline.load(disk / "run.tape")
    assert value(trace, f"select count(*) from spans where kind = 'user' and process = {last}") == (
        ITEMS_IN_A_MB
    )


def test_ranks_that_end_early_keep_their_rings(script):
    program = script("""
        import os, sys, tapeline
        ready, go = os.pipe(), os.pipe()
        for rank in range(6):
            if not os.fork():
                os.write(ready[1], b".")
                os.read(go[0], 1)
                for number in range(30_000):
                    with tapeline.span(f"item {number}"):
                        pass
                sys.exit()
            os.read(ready[0], 1)
        for rank in range(6):
            os.write(go[1], b".")
            os.wait()
    """)
    cli("run", "-q", "--ring", "1MB", "-o", "run.tape", program)
    assert numbers_in(tapeline.load("run.tape")).count(29_999) == 6


def test_launchers_on_one_host_share_the_bound_and_spare_an_earlier_job(disk):
    tape = disk / "run.tape"
    with driven("-o", tape) as earlier:
        earlier.ask("items(100)")
    (file,) = tape.iterdir()
    with driven("-o", tape, "--append") as first, driven("-o", tape, "--append") as second:
        for job in (first, second, first, second):
            last = job.ask(f"items({4 * ITEMS_IN_A_MB})")
        assert bytes_in(tape) - file.stat().st_size <= 5 * MB
    assert numbers_in(tapeline.load(tape)).count(last) == 2


def test_hosts_that_share_a_disk_share_its_tenth(disk):
    tape = disk / "run.tape"
    tape.mkdir()
    for host in ("b", "c", "d"):
        (tape / f"{host}.tapeline-job").touch()
    with driven("-o", tape, "--append") as job:
        last = job.ask(f"items({4 * ITEMS_IN_A_MB})")
    assert bytes_in(tape) <= 5 * MB / 4
    assert_has_the_latest(tapeline.load(tape), last, 3000)


def test_a_tape_grows_no_further_once_the_disk_is_nearly_full(disk):
    tape = disk / "run.tape"
    with driven("-o", tape) as job:
        job.ask(f"items({ITEMS_IN_A_MB})")
        (disk / "checkpoint").write_bytes(bytes(shutil.disk_usage(disk).free - 2 * MB))
        before = bytes_in(tape)
        job.ask(f"items({5 * ITEMS_IN_A_MB})")
        for number in range(20):
            job.ask(f"worker('worker {number}', 1)")
        last = job.ask(f"items({ITEMS_IN_A_MB})")
        assert bytes_in(tape) - before < 0.2 * MB
    trace = tapeline.load(tape)
    assert numbers_in(trace)[-5000:] == list(range(last - 4999, last + 1))
    assert {"disk_nearly_full", "ring"} <= set(codes(trace))


def test_a_disk_that_something_else_fills_stops_the_recording_and_not_the_program(disk):
    with driven("-o", disk / "run.tape", "--max-size", "unlimited") as job:
        job.ask("items(1000)")
        with pytest.raises(OSError, match="No space"):
            (disk / "checkpoint").write_bytes(bytes(50 * MB))
        job.ask("items(100_000)")
        assert job.ask("tapeline.is_recording()") is False
    assert job.returncode == 0
    assert "No space left" in job.errors
    assert [row["code"] for row in cli_json("summary", disk / "run.tape")["health"]] == [
        "disk_full"
    ]


def test_a_damaged_ledger_removes_nothing_else(disk):
    tape = disk / "run.tape"
    Path(disk / "mine.tapeline").write_text("precious")
    with driven("-o", tape) as job:
        job.ask("worker('first', 1)")
        (ledger,) = tape.glob("*.tapeline-job")
        (name,) = {path.name for path in tape.glob("*.tapeline")} - {
            path.name for path in tape.glob(f"*-{job.ask('os.getpid()')}-*")
        }
        outside = b"../mine.tapeline".ljust(len(name), b"\0")
        ledger.write_bytes(ledger.read_bytes().replace(os.fsencode(name), outside))
        for _ in range(8):
            job.ask(f"worker('later', {ITEMS_IN_A_MB})")
    assert "processes_dropped" in codes(tapeline.load(tape))
    assert Path(disk / "mine.tapeline").read_text() == "precious"


def test_a_tape_in_memory_takes_a_tenth_of_the_jobs_memory_limit(mount):
    tape = mount(mounts.small_disk(1000 * MB)) / "run.tape"
    # A container's view of its limit, under either version of cgroups.
    limited = f"""mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        cd /sys/fs/cgroup && echo {30 * MB} | tee memory.max > memory/memory.limit_in_bytes &&
        cd - > /dev/null &&
        exec "$@" """
    launcher = ["unshare", "-m", "sh", "-c", limited, "sh", TAPELINE, "run", "-q"]
    with driven("-o", tape, launcher=launcher) as job:
        last = job.ask(f"items({6 * ITEMS_IN_A_MB})")
    assert bytes_in(tape) <= 3 * MB
    assert_has_the_latest(tapeline.load(tape), last, ITEMS_IN_A_MB)


def test_a_stand_in_for_torchs_profiler_keeps_the_latest_and_warns(disk, torch, monkeypatch):
    from tapeline.compat import profiler

    monkeypatch.setattr(tempfile, "tempdir", str(disk.absolute()))
    with profiler.profile() as profile:
        for _ in range(100_000):
            torch.empty(0)
        torch.ones(1).exp()
    with pytest.warns(UserWarning, match="reached its bound"):
        counts = {row.key: row.count for row in profile.key_averages()}
    assert counts["aten::exp"] == 1
    assert 10_000 < counts["aten::empty"] < 100_000
