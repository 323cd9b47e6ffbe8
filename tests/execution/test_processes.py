"""A loaded trace gives the same answers when workers read its processes."""

import signal

import pytest
from ranks_support import Job
from support import cli, rows

import tapeline
from tapeline.execution import pool
from tapeline.model.run import Run
from tapeline.readers.chrome import file, trace

FORKS = """
    import os, time, tapeline
    child = os.fork()
    for step in range(6):
        with tapeline.span("work", rows=step):
            time.sleep(0.005 if child else 0.002)
        tapeline.step()
    if child:
        os.wait()
"""


@pytest.fixture
def tape(script):
    cli("run", "-q", "-o", "job.tape", script(FORKS))
    return "job.tape"


def test_the_processes_of_a_tape(tape, monkeypatch):
    def answers(trace):
        return trace.top("thread").data, trace.top(steps="2:4").data, trace.tree().data

    here = tapeline.load(tape)
    expected = answers(here), here.summary().data
    assert expected[1]["processes"] == 2
    monkeypatch.setattr(pool, "_worker_count", lambda _: 2)
    spread = tapeline.load(tape)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "windows", None)
        patch.setattr(Run, "_first_pass", None)
        assert answers(spread) == expected[0]
    assert spread.summary().data == expected[1]


def test_the_files_of_an_import(monkeypatch):
    folder, query = Job(3).train(4).save(), "from spans order by id"
    expected = rows(tapeline.load(folder), query)
    monkeypatch.setattr(pool, "_worker_count", lambda _: 2)
    monkeypatch.setattr(trace, "MOST_BYTES_HELD", 0)
    monkeypatch.setattr(file, "Document", None)
    assert rows(tapeline.load(folder), query) == expected


def test_a_worker_that_dies_is_no_silent_loss(tape, monkeypatch):
    monkeypatch.setattr(pool, "_worker_count", lambda _: 2)
    monkeypatch.setattr(
        pool._Worker, "send", lambda worker, _: worker._process.send_signal(signal.SIGKILL)
    )
    with pytest.raises(tapeline.Error, match=r"died\. Was memory short"):
        tapeline.load(tape).top()


def test_one_large_file_among_small_ones_gets_no_pool():
    assert pool._worker_count([8 << 30, *[1 << 20] * 8]) < 2
