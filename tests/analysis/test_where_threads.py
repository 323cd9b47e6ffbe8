"""What `where` says of one process's threads and coroutines."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from support import MS, TAPELINE, cli_json, line_of, verb, wait_until
from where_support import by_thread, kill, once, running, says

import tapeline
from tapeline import liveness, system


@contextlib.contextmanager
def recorded(program, *options):
    """The program writes the file `pid` once it has begun."""
    with running(TAPELINE, "run", "-q", *options, "-o", "run.tape", program):
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        yield int(Path("pid").read_text())


def coroutines(rows):
    return [row for row in rows if row["is_coroutine"]]


def settled(count):
    return lambda rows: (
        sum(row["longest_ns"] > 1e9 for row in coroutines(rows) if row["is_waiting"]) == count
    )


COROUTINES = """
    import asyncio, os, time, tapeline
    async def fetch():
        await asyncio.sleep(600)  # fetches
    async def items():
        await asyncio.Event().wait()  # produces
        yield
    async def request(i):
        with tapeline.span("request", id=i):
            await asyncio.sleep(0.3)
            if i == 0:
                await asyncio.sleep(600)  # sleeps
            if i == 1:
                await fetch()
            if i == 2:
                with tapeline.span("stream", part="a"):
                    async for _ in items():
                        pass
    @tapeline.span("decorated", id=3)
    async def decorated():
        await asyncio.sleep(600)  # decorated
    async def heartbeat():
        while not os.path.exists("block"):
            for _ in range(300):
                with tapeline.span("beat"):
                    pass
            await asyncio.sleep(0.01)
        with tapeline.span("blocker"):
            time.sleep(600)  # blocks
    async def main():
        open("pid", "w").write(str(os.getpid()))
        await asyncio.gather(heartbeat(), decorated(), *map(request, range(3)))
    with tapeline.span("serve"):
        asyncio.run(main())
"""


@pytest.mark.parametrize("options", [(), ("--ring", "1MB")], ids=["whole", "ring"])
def test_coroutines_stand_side_by_side_with_their_arguments_and_await_lines(script, options):
    program = script(COROUTINES)
    with recorded(program, *options) as pid:
        if options:
            wait_until(lambda: tapeline.load("run.tape")._events.processes[0].start_ns > 2e9)
        live = once(settled(4), "run.tape")
        Path("block").touch()
        blocked = once(
            lambda rows: (
                len(by_thread(rows)["MainThread"]["inside"]) == 2
                and by_thread(rows)["MainThread"]["line"] == line_of(program, "blocks")
                and len(coroutines(rows)) == 4
            ),
            "run.tape",
        )
        text = verb("where", "run.tape").stdout
        kill([pid])
        dead = once(says("died"), "run.tape")

    for rows in (live, blocked, dead):
        found = {
            row["args"]["id"]: (row["line"], [span["name"] for span in row["inside"]])
            for row in coroutines(rows)
            if row["args"]
        }
        assert found == {
            0: (line_of(program, "sleeps"), ["request"]),
            1: (line_of(program, "fetches"), ["request"]),
            2: (line_of(program, "produces"), ["request", "stream"]),
            3: (line_of(program, "decorated"), ["decorated"]),
        }
    (first,) = (row for row in coroutines(live) if row["args"] == {"id": 0})
    assert first["inside"][0]["for_ns"] - first["longest_ns"] >= 300 * MS
    assert [one["name"] for one in by_thread(blocked)["MainThread"]["inside"]] == [
        "serve",
        "blocker",
    ]
    assert text.startswith("4 coroutines have waited for up to ")
    assert sum("id=" in line and "program.py:" in line for line in text.splitlines()) == 4


def test_a_generator_awaits_nothing_and_torch_s_ranges_in_one_are_its_thread_s(torch):
    class Asking(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return recording.trace.where().data

    def batches():
        with tapeline.span("epoch"):
            yield from torch.utils.data.DataLoader(Asking(), collate_fn=list)  # yields

    with tapeline.profile(memory=False) as recording:
        (rows,) = next(suspended := batches())
        later = once(
            lambda rows: any(
                row["line"] == line_of(__file__, "yields") for row in coroutines(rows)
            ),
            recording.path,
        )
        suspended.close()
    assert coroutines(rows) == []
    assert [span["name"][:9] for span in by_thread(rows)["MainThread"]["inside"]][:2] == [
        "epoch",
        "enumerate",
    ]
    assert [row["is_waiting"] for row in coroutines(later)] == [None]


def test_without_the_sampler_a_coroutine_has_the_line_of_its_span():
    async def request(number):
        with tapeline.span("request", id=number):  # opens
            await asyncio.sleep(600)

    async def main():
        tasks = [asyncio.create_task(request(number)) for number in range(30)]
        await asyncio.sleep(0)
        return recording.trace.where(), tasks

    with tapeline.profile(sample=False, memory=False) as recording:
        answer, _ = asyncio.run(main())
    rows = coroutines(answer.data)
    assert [row["args"]["id"] for row in rows] == list(range(30))
    assert {(row["line"], row["is_waiting"]) for row in rows} == {
        (line_of(__file__, "opens"), None)
    }
    assert "and 10 more" in str(answer)


@pytest.mark.parametrize("options", [(), ("--ring", "1MB")], ids=["whole", "ring"])
def test_threads_have_their_names_and_what_they_wait_for(script, options):
    program = script("""
        import os, socket, threading, time, tapeline
        def listen():
            socket.create_server(("127.0.0.1", 0)).accept()
        def read():
            threading.current_thread().name = "renamed"
            os.read(os.pipe()[0], 1)
        threading.Thread(target=listen, name="listener", daemon=True).start()
        threading.Thread(target=read, daemon=True).start()
        open("pid", "w").write(str(os.getpid()))
        time.sleep(0.5)
        for _ in range(200_000):
            with tapeline.span("filler"):
                pass
        time.sleep(600)  # sleeps
    """)
    wanted = {"MainThread": "sleep", "listener": "network", "renamed": "pipe"}
    with recorded(program, *options):
        rows = once(
            lambda rows: (
                says("idle")(rows)
                and by_thread(rows)["MainThread"]["line"] == line_of(program, "sleeps")
            ),
            "run.tape",
        )
        text = verb("where", "run.tape").stdout
    assert {name: row["reason"] for name, row in by_thread(rows).items()} == wanted
    assert text.startswith("Process 0 (program.py) is idle")
    assert "waits   for the network" in text


def test_naming_threads_leaves_nothing_behind():
    before = dict(vars(threading.Thread))
    with tapeline.profile(memory=False):
        thread = threading.Thread(target=int)
        thread.name = "early"
        thread.start()
        thread.join()
    assert (dict(vars(threading.Thread)), thread.name) == (before, "early")


def test_two_threads_at_each_other_s_locks_are_not_called_idle(script):
    program = script("""
        import os, threading
        first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def cross(mine, theirs):
            with mine:
                both.wait()
                theirs.acquire()  # waits
        threading.Thread(target=cross, args=(first, second), name="other").start()
        open("pid", "w").write(str(os.getpid()))
        cross(second, first)
    """)
    with recorded(program):
        message = once(says("waiting"), "run.tape")[0]["verdict"]["message"]
    assert message.count(f"program.py:{line_of(program, 'waits')}") == 2
    assert "deadlock" in message


def test_a_busy_thread_in_library_code_alone_is_not_idle():
    command = (
        "-m",
        "timeit",
        "-n",
        "1000000000",
        "-s",
        "open('pid', 'w').write('1')",
        "sum(range(999))",
    )
    with running(TAPELINE, "run", "-q", "-o", "run.tape", *command):
        wait_until(Path("pid").exists)
        rows = once(
            lambda rows: (rows[0]["longest_ns"] or 0) > 0 and rows[0]["is_waiting"] is False,
            "run.tape",
        )
    assert (rows[0]["verdict"]["code"], rows[0]["is_idle"]) == ("running", False)


@pytest.mark.parametrize("options", [(), ("--no-sample",)], ids=["sampled", "unsampled"])
def test_a_stopped_process_is_called_stopped(script, options, monkeypatch):
    program = script("""
        import os, time, tapeline
        open("pid", "w").write(str(os.getpid()))
        while True:
            with tapeline.span("work"):
                time.sleep(0.005)
    """)
    with recorded(program, *options) as pid:
        once(lambda rows: rows[0]["inside"], "run.tape")
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: system.process_status(pid).state == "T")
        time.sleep(1.5)
        (row,) = cli_json("where", "run.tape")
        assert (row["state"], row["is_stopped"], row["pids"]) == ("live", True, [pid])
        assert row["longest_ns"] >= 1500 * MS
        assert verb("where", "run.tape").stdout.startswith(
            "Process 0 (program.py) is stopped by a signal"
        )
        if not options:
            # From another host, only the silence shows. After a while it counts as dead.
            with monkeypatch.context() as patch:
                patch.setattr(system, "boot_id", lambda: 1)
                for seconds in (30, 1):
                    patch.setattr(liveness, "SILENCE_SECONDS", seconds)
                    (row,) = once(says("unclear"), "run.tape")
                    assert "is silent" in row["verdict"]["message"]
        os.kill(pid, signal.SIGCONT)
        assert not once(says("running"), "run.tape")[0]["is_stopped"]
