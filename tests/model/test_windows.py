"""However a run is cut into windows, each answer is that of the whole."""

import operator
import random
from dataclasses import asdict

import numpy as np
import pytest
from device_support import Machine
from export_support import cut_at, made, span
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, cli, driven

import tapeline
from tapeline.analysis.ranks import ranks_of
from tapeline.analysis.scope import scopes
from tapeline.analysis.time.cores import core_use, starved_of
from tapeline.analysis.time.costs import Costs, CostsByPlace
from tapeline.analysis.time.lines import time_by_line
from tapeline.analysis.time.rankings import RANKINGS
from tapeline.analysis.time.reasons import time_by_reason
from tapeline.events import NONE, Frame, Label, Module, Process, Samples, SpanFlag, Thread
from tapeline.events.traits import TURN, UNIT
from tapeline.execution import pool
from tapeline.execution.files import ask_each_file
from tapeline.model import excerpts
from tapeline.model import run as run_module
from tapeline.model.account.entries import PARTS
from tapeline.readers.tape import outcomes
from tapeline.readers.tape.file import TapeFile
from tapeline.schema.layout import Origin, SampleReason

JOB = """
    import os, sys, threading, time, torch, tapeline
    from torch.utils.checkpoint import checkpoint

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

        def forward(self, x):
            return checkpoint(self.second, self.first(x).relu(), use_reentrant=True)

    def background():
        while not is_done.is_set():
            with tapeline.span("poll"):
                torch.ones(4).sum()
                time.sleep(0.003)

    model, kept, is_done = Net(), [], threading.Event()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.ones(int(sys.argv[1]), 8), num_workers=1)
    threading.Thread(target=background).start()
    with tapeline.span("epoch"):
        for step, batch in enumerate(loader):
            time.sleep(0.06 if step == 6 else 0.002 * int(os.environ.get("RANK", 0)))
            loss = model(batch).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            kept.append(torch.ones(1000))
            torch.empty(20 << 20, dtype=torch.uint8)
        if sys.argv[2:] == ["die"]:
            os._exit(0)
    is_done.set()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


def answers(trace):
    run = trace._run
    found = {"summary": trace.summary().data, "lines": trace.lines().data}
    found["tree"] = trace.tree(percent=0).data
    found |= {by: trace.top(by).data for by in RANKINGS}
    for scope in scopes(run):
        starved = starved_of(run, scope.loop) if scope.loop else None
        starved = None if starved is None else starved.tolist()
        found[scope] = time_by_reason(run, scope), core_use(run, scope), starved
    return found | {"ranks": asdict(ranks_of(run))}


def awkward_times(trace, chance, count):
    """At, just after and in the middle of spans, where something is sure to cross the edge."""
    spans = trace._run.events.spans
    for row in chance.choices(range(len(spans)), k=count):
        dur_ns = int(spans.dur_ns[row])
        yield int(spans.start_ns[row]) + chance.choice([0, 1, dur_ns // 2, dur_ns])


def check(trace, seeds=(1, 2), count=12):
    whole = answers(trace)
    for seed in seeds:
        assert (
            answers(cut_at(trace, list(awkward_times(trace, random.Random(seed), count)))) == whole
        )
    return whole


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--ring", "1MB"),
        ("--steps", "3:9"),
        ("--every", "4"),
        ("--no-stacks",),
        ("--engine", "kineto"),
    ],
    ids=" ".join,
)
def test_a_recorded_job(script, options, monkeypatch):
    monkeypatch.setattr(outcomes, "BLOCK", 100)
    arguments = 100 if "--ring" in options else 12, "exit" if "kineto" in options else "die"
    cli("run", "-q", "-o", "job.tape", *options, script(JOB), *arguments)
    summary = check(tapeline.load("job.tape"))["summary"]
    assert summary["steps"]["count"] > 3
    assert summary["peak"]["bytes"] > 20 << 20


def test_chosen_steps_need_no_later_window(script):
    cli("run", "-q", "-o", "job.tape", script(JOB), 12)
    trace = tapeline.load("job.tape")
    cut = cut_at(trace, list(awkward_times(trace, random.Random(1), 40)))
    for verb in ("summary", "lines"):
        assert getattr(cut, verb)(steps="5:7").data == getattr(trace, verb)(steps="5:7").data


def test_a_job_that_is_still_running():
    with driven("-o", "live.tape") as job:
        job.ask("exec('import torch, tapeline; weight = torch.ones(4, requires_grad=True)')")
        job.ask("tapeline.push('still open')")
        job.ask("len([((weight * 2).sum().backward(), tapeline.step()) for _ in range(300)])")
        summary = check(tapeline.load("live.tape"))["summary"]
    assert [problem["code"] for problem in summary["health"]] == ["live"]
    assert summary["steps"]["count"] + summary["steps"]["warm_up"] == 300


def test_two_ranks(script):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    cli("run", "-q", "-o", "job.tape", *launcher, script(JOB), 12)
    ranks = check(tapeline.load("job.tape"))["ranks"]["ranks"]
    assert [rank["collectives"] > 10 for rank in ranks] == [True, True]


@pytest.mark.parametrize("name", ["format-1.tape", "format-2.tape"])
def test_a_kept_tape(name):
    assert check(tapeline.load(TESTS / "data" / name))["module"]


@pytest.mark.parametrize("has_calls", [True, False])
def test_a_device_that_lags_its_host(has_calls):
    def step(machine, number):
        with machine.line(1), machine.module("Net_0"):
            machine.copy(300, "HtoD", "Pageable")
            for _ in range(8):
                machine.kernel(400, "aten::mm", **{"Input Dims": [[8, 8], [8, 8]]})
        with machine.line(2):
            machine.item() if number % 3 else None
            machine.python(2500)

    assert check(Machine(has_calls).run(step).trace())["summary"]["findings"]


@pytest.mark.parametrize(
    "name",
    ["kineto/resnet50_2021_06.json.gz", "hta/a100_nccl.json.gz", "hta/two_ranks"],
)
def test_a_real_trace(shared, name):
    assert check(tapeline.load(shared / "traces" / name), seeds=[1])["kernel"]


LABELS = [
    Label("op", "aten::mm", shapes="[[2,2],[2,2]]"),
    Label("op", "autograd::engine::evaluate_function: MmBackward0"),
    Label("op", "autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"),
    Label("op", "MmBackward0", is_autograd_node=True),
    Label("user", "Optimizer.step#SGD.step"),
    Label("user", "enumerate(DataLoader)#next"),
    Label("user", "range"),
    Label("compile", "compile"),
    Label("gc", "gc"),
    Label("other", "request", category=UNIT),
    Label("other", "request", category=TURN),
]


def random_run(chance):
    """Three threads of nested spans of every sort, of which some outlast their neighbours."""
    spans = []

    def fill(thread, parent, start, end):
        while (start := start + chance.randrange(30)) < end - 2:
            stop = min(end, start + chance.choice([0, 5, 40, 300]))
            label, overlaps = chance.choice(LABELS[:1] * 6 + LABELS), chance.random() < 0.1
            # Each thread counts its own nodes.
            link = start // 50 + 10_000 * thread - 3 * label.is_autograd_node + 3
            link = chance.randrange(3) if label.category else link if label.kind == "op" else 0
            flags = SpanFlag.OVERLAPS * overlaps | SpanFlag.HAS_LINK * (label.kind == "op")
            flags |= SpanFlag.STARTS_MODEL_CALL * (chance.random() < 0.2)
            columns = {"thread": thread, "stack": chance.randrange(6), "link": link, "flags": flags}
            spans.append(span(label, start, stop + 200 * overlaps, parent, **columns))
            fill(thread, len(spans) - 1, start, stop)
            start = stop + 1

    for thread in range(3):
        fill(thread, NONE, 0, 2000)
    times = np.arange(37, 2000, 37)
    samples = Samples.of(
        thread=chance.choices(range(3), k=len(times)),
        time_ns=times,
        weight_ns=chance.choices([30, 100], k=len(times)),
        running=chance.choices([0, 1], k=len(times)),
        stack=chance.choices([1, 2, 3, 4, 5, 6, 6, 6], k=len(times)),
        reason=chance.choices(list(SampleReason), k=len(times)),
        queued_ns=chance.choices([0, 7, 30], k=len(times)),
        knows_queued=True,
    )
    step_ends = sorted(chance.sample(range(100, 2000), chance.choice([0, 6])))
    trace = made(
        spans,
        processes=[Process(0, pid=10, rank=0, end_ns=2200)],
        threads=[Thread(0, 10 + index, None) for index in range(3)],
        frames=[
            *(Frame(n // 2, "a.py", "f", n, Origin.USER, int(n > 3)) for n in range(1, 6)),
            Frame(1, "/threading.py", "wait", 9, Origin.RUNTIME),
        ],
        points=[(Label("step", "step"), end, 0) for end in step_ends],
        samples=samples,
    )
    trace._events.modules.add(Module("Net", "", "Net"))
    return trace


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.lists(st.integers(0, 2200), min_size=1, max_size=8))
def test_random_runs(seed, times):
    trace = random_run(random.Random(seed))
    whole = answers(trace)
    assert answers(cut_at(trace, times)) == whole

    names = [f"{part}_ns" for part in (*PARTS, "evaluation")]
    steps = trace.sql(f"select dur_ns, [{', '.join(names)}] from steps")
    for dur_ns, parts in steps.fetchall():
        assert sum(parts) == dur_ns
        assert min(parts) >= 0
    if step := whole["summary"]["steps"]:
        lines = whole["summary"]["lines"]
        assert sum(line["self_ns"] for line in lines) <= step["mean_ns"] + len(lines) + len(PARTS)


@pytest.mark.parametrize("has_device", [False, True])
def test_a_thread_that_hangs_in_a_backward_pass_holds_up_no_window(has_device, monkeypatch):
    monkeypatch.setattr(excerpts, "_MOST_SPANS_HELD", 250)
    spans = [span(LABELS[1], 0, 10_000), span(LABELS[3], 1, 10_000, parent=0)]
    spans += [span(LABELS[0], start, start + 5, thread=1) for start in range(0, 10_000, 10)]
    threads = [
        Thread(0, 10, None),
        Thread(0, 11, None),
        *[Thread(0, 7, None, "cuda:0")] * has_device,
    ]
    trace = made(spans, threads=threads)
    run, cuts = trace._run, range(1000, 10_000, 1000)
    found = excerpts.excerpts(run.events, run.glossary, 0, run.events.cursor(0), cuts, True)
    assert max(len(one.is_own) for one in found) < 400
    assert answers(cut_at(trace, cuts)) == answers(trace)


def test_a_long_tape_is_never_in_memory_whole(script, monkeypatch):
    program = script("""
        import torch, tapeline
        weight = torch.ones(4, requires_grad=True)
        for _ in range(3000):
            (weight * 2).sum().backward()
            tapeline.step()
    """)
    cli("run", "-q", "-o", "long.tape", program)
    whole = tapeline.load("long.tape").summary().data
    monkeypatch.setattr(run_module, "EVENTS_IN_WINDOW", 5000)
    monkeypatch.setattr(outcomes, "BLOCK", 5000)
    sizes, records = [], TapeFile.records

    def counting(*arguments):
        sizes.append(len(found := records(*arguments)))
        return found

    monkeypatch.setattr(TapeFile, "records", counting)
    assert tapeline.load("long.tape").summary().data == whole
    assert max(sizes) < whole["spans"] / 3


def test_a_ranking_is_the_same_from_a_pool_of_workers(script, monkeypatch):
    cli("run", "-q", "-o", "job.tape", script(JOB), 8)
    monkeypatch.setattr(pool, "_worker_count", lambda _: 2)
    read, _ = ask_each_file(
        tapeline.load("job.tape")._location, operator.methodcaller("results", CostsByPlace())
    )
    costs = Costs.together([result for file in read for result in file.results])
    here = tapeline.load("job.tape")
    assert len(read) == 2
    assert [asdict(row) for row in time_by_line(costs, here._events.sources)] == here.top(
        "line"
    ).data
