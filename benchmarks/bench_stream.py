"""Recording to a .json path: how far the file is behind, and what its writer costs."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import check, show

from tapeline.scratch import owners

# Says the time in a mark and in a span that stays open, and else makes spans at a set rate.
PROGRAM = """
import sys, time
began = time.perf_counter()
import tapeline
ready, rate = time.perf_counter(), int(sys.argv[1])
busy = 0
for tick in range(600):
    if tick % 20 == 0:
        if tick:
            tapeline.pop()
        tapeline.push(f"open at {time.time_ns()}")
        tapeline.mark(f"mark at {time.time_ns()}")
    start = time.perf_counter()
    for _ in range(rate // 100):
        with tapeline.span("work"):
            pass
    busy += time.perf_counter() - start
    time.sleep(max(0, ready + (tick + 1) / 100 - time.perf_counter()))
print(ready - began, busy)
"""
STAMP = re.compile(rb'"name":"((?:open|mark) at (\d+))"')


def start(path: Path, rate: int) -> subprocess.Popen[str]:
    command, variables = [sys.executable, "-c", PROGRAM, str(rate)], {"TAPELINE_TRACE": str(path)}
    return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def follow(rate: int) -> tuple[list[float], float, float, float]:
    """Each stamp's delay, the writer's share of a core, and the program's own two figures."""
    with tempfile.TemporaryDirectory() as folder:
        job, delays, readings = start(path := Path(folder, "t.json"), rate), {}, []
        while not (path.exists() and path.stat().st_size):
            time.sleep(0.001)
        writer = owners.pid_of(next(Path(folder).glob(".tapeline-*/*.claim")).name)
        with path.open("rb") as file:
            while job.poll() is None:
                for name, stamp in STAMP.findall(file.read()):
                    delays.setdefault(name, (time.time_ns() - int(stamp)) / 1e9)
                if 2 < len(delays) < 58:
                    readings.append((time.monotonic(), cpu_seconds(writer)))
                time.sleep(0.005)
        (first, first_cpu), (last, last_cpu) = readings[0], readings[-1]
        share = (last_cpu - first_cpu) / (last - first)
        return list(delays.values()), share, *map(float, job.communicate()[0].split())


def to_a_tape(rate: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        return [float(one) for one in start(Path(folder, "t.tape"), rate).communicate()[0].split()]


for rate in (0, 100_000, 500_000):
    pairs = [(follow(rate), to_a_tape(rate)) for _ in range(3)]
    delays = [delay for (some, *_), _ in pairs for delay in some]
    what = f"{rate:,} spans a second"
    check(f"{what}: the longest of {len(delays)} delays", max(delays), " s", at_most=0.2)
    share = statistics.median(streamed[1] for streamed, _ in pairs)
    show(f"{what}: the writer's share of a core", f"{share:.1%}")
    if rate:
        ratio = statistics.median(streamed[3] / taped[1] for streamed, taped in pairs)
        show(f"{what}: a span's cost in the program, against a tape", f"{ratio:.2f}x")
    else:
        later = statistics.median(streamed[2] - taped[0] for streamed, taped in pairs)
        show("the recording starts later than a tape's by", f"{later:.2f} s")
