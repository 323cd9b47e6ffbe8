"""Real gloo jobs on loopback, with planted delays."""

import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import MS, TAPELINE, cli, cli_json, column, execute, line_of, record, rows, value

import tapeline

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
STEPS = 8
# Each launcher poses as a host of its own, as do its ranks.
LAUNCHER = """
    import os, torch.distributed.run
    from tapeline.record import notes

    notes.describe_process(host="host" + os.environ["SLURM_PROCID"])
    torch.distributed.run.main()
"""
TRAINING = f"""
    import json, os, time, torch, torch.distributed as dist
    from tapeline.record import notes

    notes.describe_process(host="host" + os.environ["GROUP_RANK"])
    dist.init_process_group("gloo")
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    slept = []
    torch.multiprocessing.set_start_method("fork")
    for x in torch.utils.data.DataLoader(torch.ones({STEPS}, 8), num_workers=1):
        if rank == 2:
            start = time.monotonic_ns()
            time.sleep(0.2)  # late
            slept.append(time.monotonic_ns() - start)
        if rank:
            dist.all_reduce(torch.ones(7), group=pair)  # pair
        model(x).sum().backward()  # ddp
        if rank < 2:
            dist.recv(x, 0) if rank else dist.send(x, 1)
        total = torch.full((3,), rank)
        work = dist.all_reduce(total, async_op=True)  # async
        optimizer.step()
        work.wait()
        assert total.tolist() == [3, 3, 3]
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(6))
    dist.barrier()
    if slept:
        print(json.dumps(slept))
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, torch):
    """Two hosts start at once, into one folder. Also how long rank 2 slept in each step."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(textwrap.dedent(TRAINING))
    (folder / "launch.py").write_text(textwrap.dedent(LAUNCHER))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    hosts = [
        subprocess.Popen(
            f"{TAPELINE} run -q --append -o run.tape launch.py --nnodes 2 "
            f"--node-rank {node} --nproc-per-node {2 - node} --master-addr 127.0.0.1 "
            f"--master-port {port} train.py".split(),
            cwd=folder,
            # As under srun, where each torchrun is a task with a number of its own.
            env=os.environ | LOOPBACK | {"SLURM_PROCID": str(node), "SLURM_NTASKS": "2"},
            stdout=subprocess.PIPE,
        )
        for node in range(2)
    ]
    printed = [host.communicate()[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0]
    return folder, json.loads(printed[1].splitlines()[-1])


@pytest.fixture(scope="module")
def trace(job):
    return tapeline.load(job[0] / "run.tape")


@pytest.mark.alone
def test_ranks_have_their_hosts_and_launchers_and_workers_are_no_ranks(trace):
    ranks = "select rank, host from processes where rank is not null order by rank"
    assert rows(trace, ranks) == [(0, "host0"), (1, "host0"), (2, "host1")]
    others = column(trace, "select name from processes where rank is null order by name")
    assert others == ["DataLoader worker 0"] * 3 + ["launch.py"] * 2
    assert rows(trace, "from health") == []


@pytest.mark.alone
def test_each_collective_is_found_on_every_rank_of_its_group(job, trace):
    def at(marker):
        line = line_of(job[0] / "train.py", marker)
        return f"""select group_name, c.name, bytes, list(rank order by rank)
            from collectives c join spans on id = span_id
            where c.name = 'all_reduce' and stack[1] like '%:{line})' group by 1, 2, 3, seq"""

    assert rows(trace, at("pair")) == [("1", "all_reduce", 7 * 4, [1, 2])] * STEPS
    assert rows(trace, at("async")) == [("0", "all_reduce", 3 * 8, [0, 1, 2])] * STEPS
    assert rows(trace, at("ddp")) == [("0", "all_reduce", 2 * 72 * 4, [0, 1, 2])] * STEPS
    last = """select any_value(name), any_value(bytes), count(wait_ns) from collectives
        where group_name = '0' group by seq order by seq desc limit 2"""
    assert rows(trace, last) == [("barrier", None, 3), ("reduce_scatter", 24, 3)]


@pytest.mark.alone
def test_the_wait_is_the_time_that_the_late_rank_slept(job, trace):
    pair = "from collectives where group_name = '1' and seq > 1"
    ((waited, late),) = rows(trace, f"select median(wait_ns), mode(late_rank) {pair} and rank = 1")
    assert (waited, late) == (pytest.approx(sorted(job[1])[STEPS // 2], rel=0.2), 2)
    assert value(trace, f"select median(wait_ns) {pair} and rank = 2") == 0
    assert value(trace, "select bool_and(wait_ns between 0 and dur_ns) from collectives")


@pytest.mark.alone
def test_the_straggler_and_its_line_are_named(job, trace):
    line, found = line_of(job[0] / "train.py", "late"), cli_json("ranks", trace.path)
    late = found["straggler"]
    assert (late["rank"], late["host"], late["line"]) == (2, "host1", line)
    assert late["cost_ns"] == pytest.approx(sum(job[1][1:]) / (STEPS - 1), rel=0.3)
    assert found == trace.ranks().data
    assert rows(trace, "select line from findings where code = 'straggler'") == [(line,)]
    shown = cli("ranks", trace.path).stdout.splitlines()
    assert shown[0] == f"straggler: rank 2 at train.py:{line}"
    assert max(map(len, shown[:-1])) <= 80


@pytest.mark.alone
def test_folders_copied_from_hosts_whose_clocks_differ(job, trace):
    for source, host in rows(trace, "select source, host from processes"):
        folder = Path("copied", "b" if host == "host1" else "a", "run.tape")
        folder.mkdir(parents=True, exist_ok=True)
        data = bytearray(Path(trace.path, source).read_bytes())
        if host == "host1":  # the wall clock of the header's `start`
            struct.pack_into("<q", data, 64, struct.unpack_from("<q", data, 64)[0] - 5000 * MS)
        (folder / source).write_bytes(data)
    shutil.copytree("copied/a", "copied/a again")
    copied = tapeline.load("copied")
    assert copied.ranks().data["ranks"][2]["clock_offset_ns"] == pytest.approx(-5000 * MS, rel=0.01)
    for query in (
        "select wait_ns from collectives order by rank, group_name, seq",
        *(
            f"select min({time}) from {table} join processes using (process) where rank = 2"
            for table, time in [("samples", "time_ns"), ("allocations", "free_ns")]
        ),
    ):
        assert column(copied, query) == pytest.approx(column(trace, query), abs=30 * MS)


@pytest.mark.alone
def test_a_missing_rank_is_reported(trace):
    shutil.copytree(trace.path, "run.tape")
    os.remove("run.tape/" + value(trace, "select source from processes where rank = 0"))
    found = cli_json("ranks", "run.tape")
    assert (found["world_size"], found["missing"], found["straggler"]["rank"]) == (3, [0], 2)
    assert column(tapeline.load("run.tape"), "select code from health") == ["missing_ranks"]


def test_spawned_ranks_one_of_which_dies(script, torch):
    program = script("""
        import os, signal, time, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            for _ in range(5):
                time.sleep(0.1 * rank)  # late
                dist.all_reduce(torch.ones(2))
            if rank:
                time.sleep(2)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(torch.ones(2), async_op=True)
            for _ in range(150):
                time.sleep(0.01), torch.ones(1)
            os._exit(0)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    trace = record(program, env={**LOOPBACK, "RANK": "5"}, status=1)
    found = trace.ranks().data
    assert [(rank["rank"], rank["status"]) for rank in found["ranks"]] == [(0, "died"), (1, "died")]
    assert (found["straggler"]["rank"], found["straggler"]["line"]) == (1, line_of(program, "late"))
    assert value(trace, "select message from health where code = 'collective_unfinished'") == (
        "all_reduce 6 of group 0 did not end on rank 0. It was never called by rank 1."
    )


FORKED = """
    import os, time, torch, torch.distributed as dist, tapeline

    def work(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for number in range(1, 13):
            if number == 2 + 3 * rank:
                tapeline.start("late.tape", append=True)
            time.sleep(0.02 * rank)
            dist.all_reduce(torch.ones(number))
        tapeline.stop()

        with tapeline.profile("bare.tape", append=True, shapes=False):
            for number in range(6):
                time.sleep((0.05 + number / 100) * rank)
                dist.all_reduce(torch.ones(4))

        def doubled_sum(x):
            dist.all_reduce(x)
            return x * 2

        with tapeline.profile("compiled.tape", append=True):
            compiled = torch.compile(doubled_sum, fullgraph=True, backend="aot_eager")
            for _ in range(3):
                assert compiled(torch.ones(2)).tolist() == [4, 4]

    import torch._dynamo
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.fixture(scope="module")
def forked(tmp_path_factory, torch):
    folder = tmp_path_factory.mktemp("forked")
    execute(sys.executable, "-c", textwrap.dedent(FORKED), cwd=folder, env=LOOPBACK)
    return lambda name: tapeline.load(folder / f"{name}.tape")


def test_recordings_that_begin_at_different_collectives_match(forked):
    query = "select seq, any_value(bytes), count(*), count(wait_ns) from collectives group by 1"
    expected = [(n, 4 * n, 1, 0) for n in range(2, 5)] + [(n, 4 * n, 2, 2) for n in range(5, 13)]
    assert sorted(rows(forked("late"), query)) == expected
    assert rows(forked("late"), "from health") == []


def test_without_shapes_the_matching_is_inferred_and_says_so(forked):
    trace = forked("bare")
    assert value(trace, "select count(wait_ns) from collectives") == 12
    assert column(trace, "select code from health") == ["collectives_inferred"]
    assert trace.ranks().data["straggler"]["rank"] == 1


def test_compiled_collectives_run_as_they_would_and_are_matched(forked):
    query = "select count(wait_ns) from collectives where group_name = '0' group by seq"
    assert column(forked("compiled"), query) == [2, 2, 2]


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}, 3),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, None),
        ({"SLURM_PROCID": "0", "OMPI_COMM_WORLD_RANK": "2"}, 2),
        ({"RANK": "first"}, None),
    ],
)
def test_a_launchers_rank_is_not_passed_on_to_children(script, variables, rank):
    program = script("""
        import os, subprocess, sys
        subprocess.run(f"{sys.executable} -c pass; true", shell=True)
        os.fork() and os.wait()
    """)
    trace = record(program, env=variables)
    assert column(trace, "select rank from processes order by process") == [rank, None, None]


def test_ranks_that_start_at_once_all_join_the_tape_that_the_environment_names():
    program = "import sys; print(flush=True); input(); import tapeline; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    env = os.environ | {"TAPELINE_TRACE": "run.tape", "TAPELINE_OPTIONS": '{"sample": false}'}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program], env=env | {"RANK": str(rank)}, **pipes)
        for rank in range(6)
    ]
    for _ in range(2):
        assert all(rank.stdout.readline() for rank in ranks)
        assert all(rank.stdin.write(b"\n") for rank in ranks)
    for rank in ranks:
        rank.communicate()
    trace = tapeline.load("run.tape")
    assert sorted(column(trace, "select rank from processes")) == list(range(6))
    assert rows(trace, "from samples") == []


def test_a_rank_that_ran_twice_is_said_to_have(script):
    for _ in range(2):
        cli("run", "-q", "--append", "-o", "run.tape", script("pass"), env={"RANK": "0"})
    found = cli_json("ranks", "run.tape")
    assert [rank["rank"] for rank in found["ranks"]] == [0, 0]
    assert [problem["code"] for problem in found["health"]] == ["repeated_ranks"]
