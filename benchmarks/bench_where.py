"""How long `where` takes on a large tape of a hung job, and how long `--pid` holds a process up."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import seconds, show

from tapeline.readers.running.processes import family_of

TAPELINE = str(Path(sys.executable).with_name("tapeline"))
OPERATORS = 20_000_000
# The worst case: the absent rank's last collective lies at the very start of its file.
HANG = f"""
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
x = torch.zeros(1)
dist.all_reduce(x)
if dist.get_rank():
    for _ in range({OPERATORS}):
        x.neg_()
    open("ready", "w")
    time.sleep(600)
dist.all_reduce(x)
"""
TICKING = """
import select, sys, time, torch
open("ready", "w")
longest, last = 0, time.monotonic()
while not select.select([sys.stdin], [], [], 0.001)[0]:
    longest, last = max(longest, time.monotonic() - last), time.monotonic()
print(longest)
"""


@contextlib.contextmanager
def started(program: str, *launcher: str) -> Iterator["subprocess.Popen[bytes]"]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("job.py").write_text(program)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*launcher, "job.py"], **pipes) as job:
            try:
                while not os.path.exists("ready"):
                    assert job.poll() is None
                    time.sleep(0.1)
                yield job
            finally:
                for one in family_of(job.pid) if job.poll() is None else ():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(one.pid, signal.SIGKILL)


def where(*arguments: str) -> list[dict]:
    return json.loads(subprocess.check_output([TAPELINE, "where", "--json", *arguments]))


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
ranks = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
torchrun = (sys.executable, "-m", "torch.distributed.run", *ranks)
with started(HANG, TAPELINE, "run", "-q", "--max-size", "unlimited", "-o", "t", "--", *torchrun):
    size = sum(file.stat().st_size for file in Path("t").iterdir())
    assert "rank 1 has not called it" in where("t")[0]["verdict"]["message"]
    took = min(seconds(lambda: where("t")) for _ in range(3))
    show(f"where, {OPERATORS:,} operators since the last collective", f"{took:.2f} s")
    show("size of that tape", f"{size / 1e6:,.0f} MB")

with started(TICKING, sys.executable) as job:
    took = min(seconds(lambda: where("--pid", str(job.pid))) for _ in range(3))
    show("where --pid, a process with torch", f"{took:.2f} s")
    show("its longest pause meanwhile", f"{float(job.communicate(b'.')[0]) * 1e3:.0f} ms")
