"""A watcher's figures are true of every step, and of the stretch that they name."""

import os
import shutil
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from ranks_support import Job
from support import MIB, MS, TESTS, cli, column, driven, line_of, record, wait_until

import tapeline
from tapeline.analysis import watch
from tapeline.analysis.findings.evidence import Finding
from tapeline.analysis.watch import Watcher, job, pulse
from tapeline.analysis.watch.look import Look
from tapeline.analysis.watch.verdicts import Verdicts
from tapeline.readers.tape import kept_notes, survivors
from tapeline.readers.tape.file import RECORDS
from tapeline.schema.layout import ChunkKind

SECOND = 1000 * MS


@pytest.fixture
def follow(monkeypatch):
    """Makes a watcher that takes a look at each refresh, at a stretch of so many bytes."""

    def make(most_bytes=100_000, tape="job.tape", **options):
        monkeypatch.setattr(watch.Allowance, "is_due", True)
        monkeypatch.setattr(watch, "USUAL", job.USUAL._replace(most_bytes=most_bytes))
        return Watcher(Path(tape), **options)

    return make


@pytest.fixture
def train(torch):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.ones(4, 8)

    def run(steps, seconds=0):
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).sum().backward()
            time.sleep(seconds)  # nap
            optimizer.step()

    run.model = model
    return run


def pace(status):
    return status.members[0].pace


def test_a_short_run_has_the_figures_of_its_summary(torch):
    trace = record(TESTS / "data" / "collecting.py")
    found, summary = trace.watch().data, trace.summary().data
    stretch = found["stretch"]
    assert (found["state"], stretch["is_whole_run"]) == ("exited", True)
    assert "gc_pause" in [one["code"] for one in found["findings"]]
    assert found["findings"] == summary["findings"]
    assert stretch["step"] == summary["steps"]["kinds"][0]
    assert (stretch["lines"], stretch["modules"]) == (summary["lines"], summary["modules"])
    assert stretch["tensors"][0]["peak_bytes"] == summary["peak"]["bytes"]
    assert found["members"][0]["pace"]["count"] == len(column(trace, "select step from steps"))


@pytest.mark.parametrize("tape", sorted((TESTS / "data").glob("*.tape")), ids=lambda one: one.name)
def test_the_tapes_of_each_release_can_be_watched(tape):
    trace = tapeline.load(tape)
    assert trace.watch().data["stretch"]["lines"] == trace.summary().data["lines"]


def test_a_stretch_has_the_summarys_figures_for_its_steps(train, follow):
    watcher = follow()
    with tapeline.profile("job.tape") as recording:
        for _ in range(5):
            train(40, 0.01)
            status = watcher.status()
    stretch = status.stretch
    assert (stretch.last_step, stretch.is_whole_run, status.health) == (199, False, [])
    assert 150 < stretch.first_step == 200 - stretch.step.count
    assert stretch.step.warm_up == 0
    summary = recording.trace.summary(steps=f"{stretch.first_step}:").data
    step = summary["steps"]["kinds"][0]
    # The recorder goes on timing itself, and its clock's rate is known better by the end.
    assert stretch.step.parts_ns == pytest.approx(step["parts_ns"], rel=0.05, abs=20_000)
    assert stretch.step.mean_ns + stretch.step.recording_ns == pytest.approx(
        step["mean_ns"] + step["recording_ns"], rel=1e-3
    )
    assert [(one.line, one.operators) for one in stretch.lines if one.operators] == [
        (one["line"], one["operators"]) for one in summary["lines"] if one["operators"]
    ]
    assert [one.step for one in stretch.recent_steps] == [195, 196, 197, 198, 199]


def test_every_step_is_counted_and_timed_however_the_refreshes_fall(train, follow):
    watcher = follow()
    with tapeline.profile("job.tape") as recording:
        for steps in (1, 1, 0, 300, 7):
            train(steps)
            found = pace(watcher.status())
    lengths = column(recording.trace, "select dur_ns from steps where step > 0")
    assert (found.unit, found.count, found.timed) == ("step", 309, 308)
    assert found.timed_ns == pytest.approx(sum(lengths), rel=0.01, abs=20 * MS)


def test_a_round_of_two_optimizers_is_one_step(torch, follow):
    both = [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1) for _ in range(2)]
    watcher = follow()
    with tapeline.profile("job.tape"):
        for optimizer in both * 6 + both[:1]:
            optimizer.step()
            found = pace(watcher.status())
    assert (found.count, found.timed) == (6, 5)


def test_inference_counts_calls_and_gives_a_stretch_no_numbers(torch, train, follow):
    watcher = follow()
    with tapeline.profile("job.tape"), torch.no_grad():
        for _ in range(3):
            for _ in range(500):
                train.model(torch.ones(4, 8))
            status = watcher.status()
    assert (pace(status).unit, pace(status).count) == ("call", 1500)
    assert (status.stretch.first_step, status.stretch.step.warm_up) == (None, 0)


def test_a_call_that_is_under_way_is_no_step_yet(torch):
    seen = []

    class Model(torch.nn.Module):
        def forward(self, x, is_last):
            x = x + 1
            if is_last:
                seen.append(tapeline.load("job.tape").watch().data["stretch"])
            time.sleep(0.3)
            return x + 1

    model = Model()
    with tapeline.profile("job.tape"):
        for number in range(4):
            model(torch.ones(1), number == 3)
    assert seen[0]["last_step"] == 2


@pytest.mark.parametrize("options", [{}, {"ring": "1MB"}], ids=["growing", "ring"])
@pytest.mark.parametrize("steps", [10, 700], ids=["often", "seldom"])
def test_tensors_count_from_before_the_stretch_until_they_are_freed(
    torch, train, follow, options, steps
):
    watcher = follow(50_000)

    def alive():
        for _ in range(max(1, 400 // steps)):
            train(steps)
            status = watcher.status()
        return status.stretch.tensors[0].bytes // MIB

    with tapeline.profile("job.tape", **options):
        old, older = torch.empty(MIB), torch.empty(2 * MIB)
        before = alive()
        del older
        assert (before, alive()) == (old.nbytes * 3 // MIB, old.nbytes // MIB)


def test_joining_late_counts_old_tensors_and_reads_few_of_the_old_spans(
    torch, train, follow, monkeypatch
):
    monkeypatch.setattr(job, "MOST_BYTES", 300_000)
    with tapeline.profile("job.tape"):
        kept, freed = torch.empty(MIB), torch.empty(MIB)
        train(3000)
        del freed
        train(3000)
        watcher, before = follow(), bytes_read()
        status = watcher.status()
        assert bytes_read() - before < 0.5 * size_of("job.tape")
    assert status.stretch.tensors[0].bytes // MIB == kept.nbytes // MIB
    assert (pace(status).count, pace(status).timed) == (6000, 5999)


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def size_of(tape):
    return sum(file.stat().st_size for file in Path(tape).glob("*.tapeline"))


@pytest.mark.parametrize("options", [{}, {"ring": "4MB"}], ids=["growing", "ring"])
def test_a_late_refresh_reads_and_holds_no_more_than_an_early_one(
    train, follow, monkeypatch, options
):
    monkeypatch.setattr(kept_notes, "_LEAST_SWEPT", 500)
    watcher, read, held, notes = follow(), [], [], []
    with tapeline.profile("job.tape", sample=False, **options):
        for _ in range(30):
            train(150)
            before = bytes_read()
            status = watcher.status()
            (followed,) = watcher._job.followed.values()
            read.append(bytes_read() - before)
            held.append(followed.file.held_bytes)
            notes.append(len(followed.file.notes._definitions))
    for amounts in (read, held, notes):
        assert max(amounts[-8:]) < 2 * max(amounts[6:14])
    assert (pace(status).count, pace(status).timed) == (4500, 4499)
    assert {one.module for one in status.stretch.modules} >= {"0", "1"}


def test_a_ring_that_turns_while_it_is_read_gives_no_false_figure(follow, script):
    program = script("""
        import os, torch
        torch.set_num_threads(1)
        model, kept = torch.nn.Linear(8, 8), torch.empty(1 << 20)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        def train():
            while not os.path.exists("enough"):
                brief = torch.empty(1 << 20)
                model(torch.ones(4, 8)).sum().backward()  # pass
                del brief
                optimizer.step()
        train()
    """)
    runner = threading.Thread(
        target=cli, args=("run", "-q", "-o", "job.tape", "--ring", "1MB", program)
    )
    runner.start()
    try:
        watcher, looks = follow(10**6), []
        wait_until(
            lambda: (one := watcher.status()).stretch and pace(one) and pace(one).timed > 500
        )
        for number in range(15):
            time.sleep(0.03 * number)
            looks.append(watcher.status())
    finally:
        Path("enough").touch()
        runner.join()
    assert pace(looks[-1]).timed < pace(looks[-1]).count - 1  # so it did overtake the watcher
    for status in looks:
        assert status.stretch.tensors[0].peak_bytes // MIB == 8
        assert line_of(program, "pass") in [one.line for one in status.stretch.lines]
        assert "damaged" not in [one.code for one in status.health]


def test_survivors_go_by_the_latest_event_in_any_order(monkeypatch):
    monkeypatch.setattr(survivors, "_BATCH", 0)
    monkeypatch.setattr(survivors, "MOST_SURVIVORS", 2)
    made = [(1, 10, 1), (3, 10, 200), (4, 20, 4), (6, 30, 800), (7, 40, 16)]
    found = survivors.Survivors()
    found.add(np.array([(5, 20), (3, 10)], RECORDS[ChunkKind.FREES]))
    for one in reversed(made):
        found.add(np.array([(*one, 0, 0)], RECORDS[ChunkKind.ALLOCATIONS]))
    found.settle(resumed=0)
    assert (sorted(found.alive["bytes"]), found.forgotten) == ([200, 800], 1)


@pytest.mark.parametrize(
    ("lengths", "silent", "is_stalled"),
    [
        ([0.1] * 50, 2.9, False),
        ([0.1] * 50, 3.1, True),
        ([10] * 50, 49, False),
        ([10] * 50, 51, True),
        ([0.1] * 50 + [100] + [0.1] * 50, 4, True),  # it hung once before
        ([0.1] * 50 + [100] + [0.1] * 500 + [90], 130, False),  # it evaluates now and then
        ([0.1] * 50 + [100] + [0.1] * 500 + [90], 140, True),
        ([0.1], 1000, False),  # nothing is usual yet
    ],
)
def test_a_stall_is_far_longer_than_usual(lengths, silent, is_stalled):
    found = pulse.pace_of((np.array(lengths) * SECOND).astype(int), int(silent * SECOND))
    assert found.is_stalled == is_stalled


@pytest.mark.parametrize("sample", [True, False])
def test_the_warning_comes_and_goes(train, follow, monkeypatch, sample):
    monkeypatch.setattr(pulse, "LEAST_SILENCE_NS", SECOND)
    watcher = follow()
    with tapeline.profile("job.tape", sample=sample):
        train(20)
        wait_until(lambda: watcher.status().stalled)
        assert watcher.status().stretch.last_step == 19
        silent_ns = pace(watcher.status()).silent_ns
        train(1)
        found = pace(watcher.status())
        assert found.latest_ns[-1] >= silent_ns > SECOND
        assert found.is_stalled == (found.silent_ns > SECOND)
    assert (watcher.status().state, pace(watcher.status()).silent_ns) == ("stopped", None)


def test_a_loop_with_no_optimizer_and_no_module_stalls_too(torch, follow, monkeypatch):
    monkeypatch.setattr(pulse, "LEAST_SILENCE_NS", SECOND // 2)
    watcher, weight = follow(), torch.ones(4, requires_grad=True)
    with tapeline.profile("job.tape"):
        for _ in range(10):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.1 * weight.grad
        wait_until(lambda: watcher.status().stalled)
        assert pace(watcher.status()).count == 10


def test_a_pause_is_no_stall_no_step_and_no_second_copy_of_a_tensor(torch, follow, monkeypatch):
    monkeypatch.setattr(pulse, "LEAST_SILENCE_NS", 0)
    watcher = follow(2000)
    with driven("-o", "job.tape") as program:
        program.ask("!import torch; model = torch.nn.Linear(1024, 1024, bias=False)")
        steps = "!for _ in range(30): model(torch.ones(1024)); tapeline.step()"
        program.ask(steps)
        cli("pause", "job.tape")
        program.ask(steps)
        paused = watcher.status()
        assert (paused.state, paused.stalled, paused.stretch.last_step) == ("paused", [], 29)
        cli("resume", "job.tape")
        for _ in range(2):
            program.ask(steps)
            status = watcher.status()
            assert status.stretch.tensors[0].peak_bytes // MIB == 4
    assert (pace(status).count, pace(status).timed) == (120, 29 + 59)


def test_a_killed_job_is_called_dead(follow):
    watcher = follow()
    with driven("-o", "job.tape") as program:
        program.ask("!for _ in range(5): items(1); tapeline.step()")
        assert watcher.status().state == "live"
        assert program.ask("os.kill(os.getpid(), 9)") == "ended"
    status = watcher.status()
    assert (status.state, status.processes, pace(status).count) == ("died", 0, 5)


def test_processes_that_ended_are_let_go_and_files_may_be_removed(follow):
    watcher = follow(1000)
    with driven("-o", "job.tape") as program:
        for _ in range(3):
            program.ask("worker('helper', 10)")
            assert watcher.status().processes == 1
        program.ask("!for _ in range(50): items(10); tapeline.step()")
        assert len(watcher.status().members) == len(watcher._job.followed) == 1
        program.ask("worker('helper', 10)")
        watcher.status()
        for file in Path("job.tape").glob("*.tapeline"):
            if f"-{program.ask('os.getpid()')}-" not in file.name:
                file.unlink()
        assert pace(watcher.status()).count == 50


def test_joining_late_passes_over_the_workers_of_earlier_epochs(follow, monkeypatch):
    opened, followed = [], job.Followed
    monkeypatch.setattr(job, "Followed", lambda path: opened.append(path) or followed(path))
    with driven("-o", "job.tape") as program:
        program.ask("!for _ in range(150): worker('helper', 1); tapeline.step()")
        status = follow().status()
    assert len(opened) < 100
    assert (pace(status).count, status.stretch.last_step) == (150, 149)


def test_a_tape_that_is_replaced_is_followed_anew(train, follow):
    watcher = follow()
    for steps in (20, 5):
        assert watcher.status().state == "waiting"
        os.mkdir("job.tape")
        assert watcher.status().state == "waiting"
        with tapeline.profile("job.tape"):
            train(steps)
            assert pace(watcher.status()).count == steps
        shutil.rmtree("job.tape")


def test_ranks_are_compared_within_a_stretch_and_one_that_dies_stays_in_sight(
    torch, follow, script
):
    program = script(
        """
        import os, time, torch, torch.distributed as dist
        if __name__ == "__main__":
            rank = int(not os.fork())
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            torch.set_num_threads(1)
            for _ in range(60):
                time.sleep(0.04 * rank)  # late
                dist.all_reduce(torch.ones(4))
                tapeline.step()
            while not os.path.exists(f"end{rank}"):
                time.sleep(0.01)
            os._exit(0)
    """.replace("import os,", "import tapeline, os,")
    )
    runner = threading.Thread(target=cli, args=("run", "-q", "-o", "job.tape", program))
    runner.start()
    try:
        watcher = follow(20_000)
        wait_until(
            lambda: [one.pace and one.pace.count for one in watcher.status().members] == [60] * 2
        )
        status = watcher.status()
        assert status.stretch.first_step > 0
        assert status.stretch.ranks[0].wait_ns > 20 * MS > status.stretch.ranks[1].wait_ns
        late = next(one for one in status.findings if one.code == "straggler")
        assert (late.rank, late.process, late.line) == (1, 1, line_of(program, "late"))
        assert [one.rank for one in follow(process=1).status().members] == [1]
        Path("end1").touch()
        wait_until(lambda: watcher.status().processes == 1)
        status = watcher.status()
        assert [(one.rank, one.state) for one in status.members] == [(0, "live"), (1, "died")]
        assert "missing_ranks" not in [one.code for one in status.health]
    finally:
        Path("end0").touch()
        Path("end1").touch()
        runner.join()


def test_an_imported_trace_and_chosen_steps_have_the_summarys_figures():
    trace = tapeline.load(Job(3).train(12, lambda rank, _: 5000 * (rank == 2)).save("job"))
    for options in ({}, {"steps": "2:6"}, {"process": 1}):
        found, summary = trace.watch(**options).data, trace.summary(**options).data
        assert found["stretch"]["step"] == summary["steps"]["kinds"][0]
        assert found["findings"] == summary["findings"]
    assert str(trace.watch(steps="2:6")).startswith("Only steps 2-5.")
    assert [one["rank"] for one in trace.watch().data["members"]] == [0, 1, 2]


def test_each_call_of_the_method_reads_what_is_new(train):
    with tapeline.profile("job.tape"):
        train(3)
        trace, counts = tapeline.load("job.tape"), []
        for _ in range(2):
            counts.append(trace.watch().data["members"][0]["pace"]["count"])
            train(4)
    assert counts == [3, 7]


def test_a_finding_in_a_short_stretch_must_come_again(train, follow):
    with tapeline.profile("job.tape"):
        train(100)
        stretch = follow().status().stretch
    finding = Finding("gc_pause", "train.py", 1, MS, None, "")

    def shown(dur_ns, *has_it):
        verdicts, short = Verdicts(), replace(stretch, dur_ns=dur_ns)
        return [len(verdicts.after(Look(short, [finding] * one, []), False)) for one in has_it]

    assert shown(SECOND, 1, 0, 0, 1, 1, 0, 0) == [0, 0, 0, 0, 1, 1, 0]
    assert shown(10 * SECOND, 1, 0) == [1, 0]


def test_a_leak_is_found_in_a_stretch_and_a_bounded_buffer_is_not(torch, train, follow):
    watcher, leak, buffer = follow(), [], [None] * 50
    with tapeline.profile("job.tape"):
        for number in range(300):
            leak.append(torch.empty(1024))  # leak
            buffer[number % 50] = torch.empty(4096)
            train(1)
            if number % 50 == 49:
                status = watcher.status()
    growing = [one for one in map(asdict, status.findings) if one["code"] == "memory_growth"]
    assert [(one["line"], one["cost_bytes"]) for one in growing] == [
        (line_of(__file__, "leak"), 4096)
    ]
