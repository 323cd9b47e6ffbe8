"""Sends, receives and other libraries' kernels are waits, and name the rank that is slow."""

import itertools
import sys
import textwrap
from dataclasses import asdict

import pytest
from ranks_support import TRANSFER_US, US, Job
from support import MS, column, execute, line_of, rows, value

import tapeline
from tapeline.analysis.ranks import ranks_of
from tapeline.model.job.loading import as_one_job

STEPS, MICRO_BATCHES = 6, 4
ADVICE = "move layers off its stage"


def pipeline(layers, backend="gloo", copies=1, extra_us=lambda rank, step: 0):
    """A layer takes 1 ms forward and 2 ms backward. Each copy has a rank for every stage."""
    stages = len(layers)
    job = Job(stages * copies)
    for step in range(STEPS):
        starts = list(job.now)
        for rank in range(job.size):
            job.compute(rank, 1 + extra_us(rank, step), "aten::sort")
        for copy in range(copies):
            ranks = list(range(copy * stages, (copy + 1) * stages))
            for order, us in ((ranks, 1000), (ranks[::-1], 2000)):
                for _, (rank, following) in itertools.product(
                    range(MICRO_BATCHES), itertools.pairwise([*order, None])
                ):
                    job.compute(rank, us * layers[rank % stages])
                    if following is not None:
                        job.hand_over(rank, following, backend, f"pipeline {copy}")
        for stage in range(stages) if copies > 1 else ():
            job.meet(range(stage, job.size, stages), group=f"stage {stage}")
        job.end_step(step, starts)
    return tapeline.load(job.save())


@pytest.mark.parametrize("backend", ["gloo", "nccl", "nccl batch"])
@pytest.mark.parametrize("layers", [(1, 4), (4, 1, 1), (1, 4, 1, 1), (1, 1, 1, 4)], ids=str)
def test_the_stage_with_the_most_layers_is_named(layers, backend):
    trace = pipeline(layers, backend)
    late = trace.ranks().data["straggler"]
    assert late["rank"] == layers.index(4)
    assert late["cost_ns"] == pytest.approx(MICRO_BATCHES * 3 * 3 * MS, rel=0.01)
    assert ADVICE in late["message"]
    assert column(trace, "select message from findings where code = 'straggler'") == [
        late["message"]
    ]
    assert rows(trace, "from collectives") == []


@pytest.mark.parametrize("stages", [2, 4])
def test_the_bubbles_of_an_even_pipeline_are_nobodys_fault(stages):
    found = pipeline([2] * stages).ranks()
    assert all(rank["wait_ns"] > rank["step_ns"] / 5 for rank in found.data["ranks"])
    assert "No rank holds the others up" in str(found)


def test_a_stage_that_stalls_once_is_not_blamed():
    trace = pipeline([2, 2, 2], extra_us=lambda rank, step: 300_000 * ((rank, step) == (1, 3)))
    assert trace.ranks().data["straggler"] is None


def test_a_stage_that_is_slow_in_every_copy_has_too_many_layers():
    late = pipeline([1, 4], "nccl", copies=2).ranks().data["straggler"]
    assert late["rank"] == 1
    assert "rank 3" in late["message"]
    assert ADVICE in late["message"]


def test_a_rank_that_is_slower_than_its_copy_is_not_told_to_give_up_layers():
    trace = pipeline([2, 2], "nccl", copies=2, extra_us=lambda rank, _: 40_000 * (rank == 2))
    late = trace.ranks().data["straggler"]
    assert (late["rank"], late["causes"][0]["name"]) == (2, "aten::sort")
    assert ADVICE not in late["message"]


def test_one_stage_alone_does_not_say_who_is_late():
    pipeline([1, 4])
    assert "Who is late is unknown" in str(tapeline.load("job/rank0.json").ranks())


def test_only_the_wait_at_the_end_of_a_send_is_communication_however_it_is_cut():
    job = Job(2)
    for step, rank in itertools.product(range(4), range(2)):
        at = step * 10_000
        job.add(rank, "user_annotation", f"ProfilerStep#{step}", at, at + 10_000)
        job.add(rank, "cpu_op", "c10d::send", at + 100, at + 200)
        job.add(rank, "user_annotation", "gloo:send", at + 150, at + 9000)
        job.add(rank, "cpu_op", "aten::mm", at + 2000, at + 3000)
        job.add(rank, "cpu_op", "aten::mm", at + 5000, at + 6000)
    trace = tapeline.load(job.save())
    assert column(trace, "select distinct comm_ns from steps") == [3100 * US]
    whole = trace.ranks().data
    assert [rank["wait_ns"] for rank in whole["ranks"]] == [3100 * US] * 2
    for every_us in (700, 2500):
        cuts = list(range(every_us * US, 40 * MS, every_us * US))
        assert asdict(ranks_of(as_one_job(trace._events, lambda _, cuts=cuts: cuts))) == whole


def test_a_thread_that_only_listens_holds_nothing_up():
    job = Job(2).train(6)
    job.add(0, "cpu_op", "c10d::recv_", 0, 4, tid=2)
    job.add(0, "user_annotation", "gloo:recv", 2, job.now[0], tid=2)
    found = tapeline.load(job.save()).ranks().data
    assert found["ranks"][0]["wait_ns"] < MS
    assert found["straggler"] is None


def test_a_custom_all_reduce_shows_who_is_late_and_leaves_nccls_matched():
    job = Job(3)
    for step in range(STEPS):
        starts = list(job.now)
        for rank in range(3):
            job.compute(rank, 10_000 + 5000 * (rank == 1))
        end = max(job.now) + TRANSFER_US
        for rank in range(3):
            name = "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)"
            job.add(rank, "kernel", name, job.now[rank], end, pid=0, tid=7)
            job.now[rank] = end
        job.meet()
        job.end_step(step, starts)
    trace = tapeline.load(job.save())
    found = trace.ranks().data
    assert (found["straggler"]["rank"], found["straggler"]["cost_ns"]) == (1, 5 * MS)
    assert ADVICE not in found["straggler"]["message"]
    assert found["collectives"][0]["name"] == "cross_device_reduce_1stage"
    assert rows(trace, "select distinct name, wait_ns from collectives") == [("all_reduce", 0)]
    assert column(trace, "select distinct code from health") == ["no_launch"]


def test_torchs_own_kernel_is_the_work_of_the_call_that_launched_it():
    job = Job(2).train(STEPS, lambda rank, _: 5000 * rank)
    for event in itertools.chain(*job.events):
        if event["cat"] == "kernel":
            event["name"] = "void (anonymous namespace)::one_shot_all_reduce_kernel<float, 16>()"
    query = "select wait_ns from collectives where rank = 0 and name = 'all_reduce' order by seq"
    assert column(tapeline.load(job.save()), query) == [wait * US for _, wait, _ in job.truth[0]]


STAGES = """
    import os, time, torch, torch.distributed as dist, tapeline
    from torch.distributed import pipelining

    class Stage(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.05 if dist.get_rank() == 1 else 0.002)  # nap
            return super().forward(x)

    def scheduled(rank, model):
        stage = pipelining.PipelineStage(model, rank, 3, torch.device("cpu"))
        schedule = pipelining.Schedule1F1B(stage, 3, loss_fn=torch.nn.functional.mse_loss)
        x = torch.ones(6, 8)
        return lambda: schedule.step(*[x][: rank == 0], target=x if rank == 2 else None)

    def by_hand(rank, model):
        def step():
            x, sends = torch.ones(3, 8), []
            receives = [dist.irecv(row, rank - 1) for row in x] if rank else []
            for number in range(3):
                receives and receives[number].wait()
                y = model(x[number]).detach()
                sends += [dist.isend(y, rank + 1)] if rank < 2 else []
            for send in sends:
                send.wait()
            dist.barrier()
        return step

    def work(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        for make in (scheduled, by_hand):
            step = make(rank, Stage(8, 8))
            step()
            with tapeline.profile(f"{make.__name__}.tape", append=True):
                for _ in range(5):
                    step()
                    tapeline.step()

    torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


@pytest.fixture(scope="module")
def stages(tmp_path_factory, torch):
    program = tmp_path_factory.mktemp("stages") / "stages.py"
    program.write_text(textwrap.dedent(STAGES))
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    execute(sys.executable, program, cwd=program.parent, env=env)
    return program


@pytest.mark.alone
@pytest.mark.parametrize("name", ["scheduled", "by_hand"])
def test_a_real_stage_that_sleeps_is_named_and_its_sleep_is_no_wait(stages, name):
    trace = tapeline.load(stages.with_name(f"{name}.tape"))
    late = trace.ranks().data["straggler"]
    assert (late["rank"], late["line"]) == (1, line_of(stages, "nap"))
    assert late["cost_ns"] == pytest.approx(3 * 48 * MS, rel=0.3)
    comm = "select median(comm_ns) from steps join processes using (process) where rank ="
    assert value(trace, f"{comm} 1") < 75 * MS < value(trace, f"{comm} 2")
