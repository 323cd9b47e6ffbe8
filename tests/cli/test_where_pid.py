"""`where --pid`, on processes that know nothing of tapeline."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import cli_json, execute, line_of, refusal, verb, wait_until
from where_support import LOOPBACK, by_thread, once, running, says

from tapeline import system
from tapeline.readers.running import spy

THREADS = """
    import os, socket, threading, time
    def listen():
        password = "".join(["local", "secret"])
        socket.create_server(("127.0.0.1", 0)).accept()  # listens
    def compute():
        while not os.path.exists("go"):
            time.sleep(0.01)
        sum(range(10**15))  # computes
    def poll():
        while True:
            time.sleep(0.01)
    for work in (listen, compute, poll):
        threading.Thread(target=work, name=work.__name__, daemon=True).start()
    open("up", "w")
    os.read(os.pipe()[0], len(dict(api_key="in the source")))  # reads
"""


def test_each_thread_has_its_line_and_its_wait_and_one_has_the_gil(script):
    program = script(THREADS)
    with running(sys.executable, program, "--token=argsecret", env={"KEY": "envsecret"}) as job:
        wait_until(Path("up").exists)
        idle = once(says("idle"), "--pid", job.pid)
        Path("go").touch()
        rows = once(lambda rows: "holds the GIL" in rows[0]["verdict"]["message"], "--pid", job.pid)
        text = verb("where", "--pid", job.pid).stdout
    assert idle[0]["verdict"]["message"].startswith(f"Process {job.pid} (program.py) is idle")
    threads = by_thread(rows)
    found = {name: (row["reason"], row["holds_gil"]) for name, row in threads.items()}
    assert found == {
        "MainThread": ("pipe", False),
        "listen": ("network", False),
        "compute": (None, True),
        "poll": ("gil", False),
    }
    for name, marker in (("MainThread", "reads"), ("listen", "listens"), ("compute", "computes")):
        assert threads[name]["line"] == line_of(program, marker)
    assert threads["listen"]["call"].startswith("socket.accept (socket.py:")
    assert any("libc" in frame for frame in threads["MainThread"]["native"])
    assert f"Process {job.pid} (program.py, compute): running, and holds the GIL" in text
    assert "sum(range(10**15))" in text
    for secret in ("localsecret", "argsecret", "envsecret", "in the source"):
        assert secret not in text + json.dumps(rows)


def test_a_stopped_process_is_called_stopped_and_stays_so(script):
    program = script(THREADS)
    with running(sys.executable, program) as job:
        wait_until(Path("up").exists)
        once(says("idle"), "--pid", job.pid)
        job.send_signal(signal.SIGSTOP)
        wait_until(lambda: system.process_status(job.pid).state == "T")
        rows = cli_json("where", "--pid", job.pid)
        assert system.process_status(job.pid).state == "T"
        job.send_signal(signal.SIGCONT)
        once(says("idle"), "--pid", job.pid)
    assert rows[0]["verdict"]["code"] == "stopped"
    assert by_thread(rows)["MainThread"]["line"] == line_of(program, "reads")
    assert all(row["is_stopped"] for row in rows)


def test_the_process_goes_on_as_it_would_have(script):
    program = script("""
        import os, select, sys, time
        open("up", "w")
        turns = 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            start = time.monotonic()
            time.sleep(0.05)
            assert time.monotonic() - start >= 0.05
            turns += 1
        print(sys.stdin.read(), turns > 0, "tapeline" in sys.modules)
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running(sys.executable, program, **pipes) as job:
        wait_until(Path("up").exists)
        for _ in range(2):
            assert cli_json("where", "--pid", job.pid)[0]["native"] is not None
        assert (job.communicate("done")[0], job.returncode) == ("done True False\n", 0)


def test_source_that_has_changed_since_is_not_shown(script):
    program = script(THREADS)
    with running(sys.executable, program) as job:
        wait_until(Path("up").exists)
        time.sleep(0.1)
        Path(program).write_text("other = 1\n" * 50)
        assert {row["source"] for row in cli_json("where", "--pid", job.pid)} == {None}


def test_the_ranks_and_workers_under_a_shell_and_torchrun(script):
    program = script("""
        import os, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        open(f"up{rank}", "w")
        if rank == 1:
            batches = iter(torch.utils.data.DataLoader(range(9), num_workers=2))
            time.sleep(600)  # sleeps
        dist.barrier()  # waits
    """)
    launch = '"$0" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2'
    command = ("sh", "-c", f"{launch} {program}; true", sys.executable)
    with running(*command, env=LOOPBACK, stderr=subprocess.DEVNULL) as job:
        wait_until(lambda: len(list(Path().glob("up*"))) == 2, 180)

        def has_settled(rows):
            resting = [row["pids"] for row in rows if row["program"] == "DataLoader worker"]
            message = rows[0]["verdict"]["message"]
            return list(map(len, resting)) == [2] and "1 sleeps" in message and "barrier" in message

        rows = once(has_settled, "--pid", job.pid)
    assert rows[0]["verdict"]["message"].startswith(
        f"Rank 0 waits in barrier at program.py:{line_of(program, 'waits')} in <module>. "
        f"Rank 1 sleeps at program.py:{line_of(program, 'sleeps')} in <module>."
    )
    (waiting,) = (row for row in rows if row["collective"])
    assert any(frame.startswith("c10d::") for frame in waiting["native"])
    (workers,) = (row for row in rows if row["program"] == "DataLoader worker")
    assert (workers["ranks"], workers["is_idle"]) == ([], True)


def test_what_cannot_be_done_is_said_in_a_line(monkeypatch):
    assert "Give either a trace, or --pid" in refusal("where")
    assert "Give either a trace, or --pid" in refusal("where", "run.tape", "--pid", 5)
    assert "Leave them out with --pid" in refusal("where", "--pid", 5, "--steps", "1:2")
    with running("sleep", "600") as job:
        assert f"Process {job.pid} is not Python" in refusal("where", "--pid", job.pid)
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "which", lambda *_, **__: None)
            assert "pip install py-spy" in refusal("where", "--pid", job.pid)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            assert "needs Linux" in refusal("where", "--pid", job.pid)
    for pid in (job.pid, 0, -1, 10**30):
        assert f"No process {pid} is running" in refusal("where", "--pid", pid)


def test_a_py_spy_that_fails_is_quoted(script, monkeypatch):
    os.chmod(script("#!/bin/sh\necho 'Error: Unsupported version' >&2; exit 1\n", "spy"), 0o755)
    monkeypatch.setattr(spy, "command", lambda: "./spy")
    with running(sys.executable, script(THREADS)) as job:
        wait_until(Path("up").exists)
        assert "py-spy says: Unsupported version." in refusal("where", "--pid", job.pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_s_process_is_refused_with_the_remedy(script):
    asker = script(
        """
        import os, pwd
        from tapeline.cli.main import main
        from tapeline.readers import running
        def as_nobody(pid, family_of=running.family_of):  # who may be unable to import
            os.setuid(65534)
            return family_of(pid)
        running.family_of = as_nobody
        main()
        """,
        "asker.py",
    )
    with running(sys.executable, script(THREADS)) as job:
        wait_until(Path("up").exists)
        done = execute(sys.executable, asker, "where", "--pid", job.pid, status=2)
    (line,) = done.stderr.splitlines()
    assert f"Not permitted to reach process {job.pid}" in line
