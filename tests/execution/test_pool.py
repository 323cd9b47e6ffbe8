"""The pool fits the container that it runs in, and not the host."""

import sys

import pytest
from support import execute

COUNT = """
from tapeline import system
from tapeline.execution import pool
system.usable_cores = lambda: 64
print(pool._worker_count([50 << 20] * 100))
"""


@pytest.mark.parametrize(("cores", "memory", "workers"), [(3, 8 << 30, 3), (12, 1300 << 20, 2)])
def test_its_size_follows_the_cgroups_limits(cores, memory, workers):
    if execute("unshare", "-m", "true", status=None).returncode:
        pytest.skip("needs a mount namespace")
    # A container's view of its limits, under either version of cgroups.
    limited = f"""mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu memory &&
        echo {memory} | tee memory.max > memory/memory.limit_in_bytes &&
        echo {cores}00000 100000 | tee cpu.max > cpu/cpu.max && exec "$@" """
    done = execute("unshare", "-m", "sh", "-c", limited, "sh", sys.executable, "-c", COUNT)
    assert int(done.stdout) == workers
