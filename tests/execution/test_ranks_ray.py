"""Recording on, and reducing on, a real Ray cluster of two nodes."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from ranks_support import Job
from support import ROOT, TESTS, cli, cli_json, column, execute, refusal, rows

import tapeline

pytest.importorskip("ray")


@pytest.fixture(scope="module")
def cluster():
    """Its address, and the environment of a client."""
    # Not pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray to loopback, on Linux too
            "RAY_memory_monitor_refresh_ms": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, TESTS / "ray_cluster.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | env, cwd=home, **pipes) as running:
            address, env["RAY_AUTH_MODE"] = json.loads(running.stdout.readline())
            assert address.startswith("127.0.0.1:")
            yield address, env


def test_ray_gives_the_same_as_this_machine(cluster):
    address, env = cluster
    job = Job(6).train(12, lambda rank, _: 5000 * (rank == 4), numbered=False)
    folder = job.save(clock=lambda rank, us: us + rank // 2 * 2_000_000)
    job.save("whole")
    Path("job/rank1.json").write_text("{")
    found = json.loads(cli("ranks", folder, "--ray", address, "--json", env=env).stdout)
    assert found == cli_json("ranks", folder)
    assert (found["straggler"]["rank"], found["missing"]) == (4, [1])
    chosen = ("--steps", "3:7", "--process", 3)
    found = json.loads(cli("ranks", "whole", *chosen, "--ray", address, "--json", env=env).stdout)
    assert found == cli_json("ranks", "whole", *chosen)
    assert [(rank["rank"], rank["steps"]) for rank in found["ranks"]] == [(3, 4)]


@pytest.mark.parametrize("is_tape", [True, False])
def test_every_verb_gives_the_same_on_ray(cluster, is_tape):
    address, env = cluster
    path = TESTS / "data" / "format-2.tape" if is_tape else Job(3).train(6).save()
    path = os.path.relpath(path)  # which means something else on a node
    program = f"""
import json, ray, tapeline
from tapeline.model.run import Run
ray.init({address!r})
def answers(trace):
    found = [getattr(trace, verb)().data for verb in ("summary", "top", "tree", "lines", "where")]
    return [*found, trace.diff(trace).data, trace.memory().data if {is_tape} else None]
here = answers(tapeline.load({path!r}))
# So that nothing can be read in this process.
if {is_tape}:
    Run.windows = Run._first_pass = None
else:
    tapeline.readers.chrome.file.Document = None
assert answers(tapeline.load({path!r}, ray="auto")) == here
"""
    execute(sys.executable, "-c", program, env=env)
    query = "select count(*) as spans from spans"
    found = json.loads(cli("sql", path, query, "--ray", address, "--json", env=env).stdout)
    assert found == cli_json("sql", path, query)


PROGRAM = """
    @ray.remote(resources={"first": 1}, num_cpus=0)
    def prepare():
        time.sleep(1)  # a worker has a low priority, and so its sampler can be very late

    @ray.remote(num_cpus=0)
    class Trainer:
        def train(self, rank):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=2)
            for _ in range(6):
                if rank:
                    time.sleep(0.1)
                dist.all_reduce(torch.ones(4))
            return ray.get_runtime_context().get_node_id()

    ray.get(prepare.remote())
    trainers = [Trainer.options(resources={node: 1}).remote() for node in ("first", "second")]
    assert len(set(ray.get([one.train.remote(rank) for rank, one in enumerate(trainers)]))) == 2
    for trainer in trainers:
        ray.kill(trainer)
"""


@pytest.mark.usefixtures("torch")
def test_tasks_and_actors_record_through_the_manuals_runtime_env(cluster, script):
    address, env = cluster
    manual = (ROOT / "docs" / "ranks.md").read_text()
    start = re.search(r"```python\n(ray.init.*?)```", manual, re.S)[1]
    start = start.replace("/shared", os.getcwd())
    program = f"import os, time, ray\nHERE = os.getcwd()\n{start}{textwrap.dedent(PROGRAM)}"
    execute(sys.executable, script(program), env={**env, "RAY_ADDRESS": address})

    trace = tapeline.load("run.tape")
    assert "prepare" in " ".join(column(trace, "select distinct stack[-1] from samples"))
    ranks = "select rank, name from processes where rank is not null order by rank"
    assert rows(trace, ranks) == [(0, "Ray worker"), (1, "Ray worker")]
    assert "died" not in column(trace, "select code from health")
    assert {process.config["ring"] for process in trace._events.processes} == {"256MB"}
    late = json.loads(cli("ranks", "run.tape", "--ray", address, "--json", env=env).stdout)
    assert late == trace.ranks().data
    late = late["straggler"]
    assert late["rank"] == 1
    assert program.split("\n")[late["line"] - 1].strip() == "time.sleep(0.1)"


@pytest.mark.parametrize("verb", ["ranks", "summary"])
def test_a_cluster_that_is_not_there_is_refused_at_once(verb):
    folder = Job(2).train(2).save()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "Connection refused" in refusal(verb, folder, "--ray", address)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(tapeline.Error, match=r"tapeline\[ray\]"):
        tapeline.load(Job(2).train(2).save()).ranks(ray="auto")
