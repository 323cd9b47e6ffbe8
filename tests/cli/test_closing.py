"""The summary after a large recording is bounded, and says what it leaves out."""

import pytest

import tapeline
from tapeline.cli import closing

FOR_ALL = "For all of it: tapeline summary run.tape\n"


@pytest.fixture(autouse=True)
def _large_tape(monkeypatch):
    with tapeline.profile("run.tape"):
        for _ in range(30):
            with tapeline.span("work"):
                tapeline.step()
    monkeypatch.setattr(closing, "SMALL_BYTES", 0)
    monkeypatch.setattr(closing, "SECONDS", 300)


def said(capfd):
    closing.tell_of("run.tape", quiet=False, is_named=True)
    printed = capfd.readouterr()
    assert printed.out == ""
    return printed.err


def test_another_process_gives_the_same_summary(capfd):
    assert said(capfd).strip() == str(tapeline.load("run.tape").summary()).strip()


def test_past_a_size_it_reads_stated_steps_and_names_the_command_for_all(capfd, monkeypatch):
    monkeypatch.setattr(closing, "WHOLE_BYTES", 0)
    text = said(capfd)
    assert " to 29" in text
    assert text.endswith(f"tapeline: that is only the end of the run. {FOR_ALL}")


@pytest.mark.parametrize(
    "fate", ["import time; time.sleep(600)", "import os; os.kill(os.getpid(), 9)"]
)
def test_a_reader_that_is_slow_or_dies_costs_one_line(fate, capfd, monkeypatch):
    monkeypatch.setattr(closing, "_MAIN", fate)
    monkeypatch.setattr(closing, "SECONDS", 0.5)
    assert said(capfd) == f"tapeline: it is too large to summarize quickly. {FOR_ALL}"
