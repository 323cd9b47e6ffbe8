"""What `tapeline watch` costs, beside a training job of 100,000 operators a second.

The command runs as a user would run it, on a terminal, and the figure is the CPU time of its whole
process. To stand for a long run, the job writes a gigabyte at full speed in between.
"""

import contextlib
import json
import os
import pty
import resource
import statistics
import subprocess
import sys
import tempfile
import termios
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from harness import check, show

RATE = 100_000
SECONDS = 40  # of each measurement
FILLER = 15_000_000  # operators, each with a tensor of its own: about 1.4 GB
TAPELINE = Path(sys.executable).with_name("tapeline")


def train(operators_per_step: int) -> None:
    """A line on stdin makes it write the filler."""
    import select

    import torch
    from workloads import small_transformer, tiny_operators

    torch.set_num_threads(1)
    step = small_transformer(1)
    step()
    while True:
        print(flush=True)
        due = time.monotonic()
        while not select.select([sys.stdin], [], [], max(0, due - time.monotonic()))[0]:
            step()
            due += operators_per_step / RATE
        if not sys.stdin.readline():
            return
        for _ in range(FILLER // 10_000):
            tiny_operators(10_000)()
            step()


def operators_per_step() -> int:
    from workloads import small_transformer

    import tapeline

    step = small_transformer(1)
    step()
    with tapeline.profile() as recording:
        step()
    return recording.trace.sql("select count(*) from spans where kind = 'op'").fetchall()[0][0]


class Job:
    def __init__(self, process: subprocess.Popen[bytes], tape: str) -> None:
        self._process, self.tape = process, tape
        self._await_pace()

    def _await_pace(self) -> None:
        assert self._process.stdout
        self._process.stdout.readline()

    def fill(self) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"\n")
        self._await_pace()


@contextlib.contextmanager
def job(*options: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        tape = f"{folder}/job.tape"
        command = [TAPELINE, "run", "-q", "-o", tape, *options, __file__, str(PER_STEP)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as process:
            yield Job(process, tape)


@contextlib.contextmanager
def watching(tape: str) -> Iterator[int]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 120))
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [TAPELINE, "watch", tape], stdin=theirs, stdout=theirs, env=env
    ) as process:
        os.close(theirs)

        def drain() -> None:
            with contextlib.suppress(OSError), open(ours, "rb") as screen:
                screen.read()

        threading.Thread(target=drain).start()
        try:
            yield process.pid
            assert process.poll() is None
        finally:
            process.terminate()


def measure(what: str, pid: int) -> None:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    time.sleep(5)  # for it to start, or to catch up with the filler
    before = cpu_seconds()
    time.sleep(SECONDS)
    percent = (cpu_seconds() - before) / SECONDS * 100
    check(f"{what}: of a core", percent, "%", at_most=5)
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
    show(f"{what}: resident", f"{resident / 1e6:.0f} MB")


def refresh_costs(what: str, tape: str) -> None:
    """The command spaces its looks by their cost, so its share alone would hide a dearer one."""
    from tapeline.analysis.watch import Watcher

    watcher, costs, has_looked = Watcher(Path(tape)), [], []
    watcher.status()
    for _ in range(15):
        time.sleep(watcher.interval)
        before = time.thread_time()
        stretch = watcher.status().stretch
        costs.append((time.thread_time() - before) * 1e3)
        has_looked.append(stretch is not None and not stretch.age_ns)
    plain, looks = (
        [ms for ms, it in zip(costs, has_looked, strict=True) if it == wanted]
        for wanted in (False, True)
    )
    show(
        f"{what}: a refresh, and one with a look",
        ", ".join(
            f"{statistics.median(some):.0f} ms" if some else "none" for some in (plain, looks)
        ),
    )


def once(what: str, tape: str) -> None:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [TAPELINE, "watch", tape, "--once", "--json"], capture_output=True, check=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    rate = PER_STEP / json.loads(done.stdout)["members"][0]["pace"]["usual_ns"] * 1e9
    megabytes = sum(file.stat().st_size for file in Path(tape).iterdir()) / 1e6
    show(f"{what}: --once", f"{cpu:.1f} s of CPU ({megabytes:,.0f} MB, {rate:,.0f} operators/s)")


def report(what: str, tape: str, pid: int) -> None:
    measure(what, pid)
    refresh_costs(what, tape)
    once(what, tape)


if len(sys.argv) > 1:
    train(int(sys.argv[1]))
    sys.exit()

PER_STEP = operators_per_step()
with job("--max-size", "unlimited") as running, watching(running.tape) as pid:
    report("early", running.tape, pid)
    running.fill()
    report("late", running.tape, pid)
with job("--ring", "1GB") as running, watching(running.tape) as pid:
    running.fill()
    report("a ring of 1 GB", running.tape, pid)
for megabytes in (64, 8):
    with job("--ring", f"{megabytes}MB") as running, watching(running.tape) as pid:
        report(f"a ring of {megabytes} MB", running.tape, pid)
