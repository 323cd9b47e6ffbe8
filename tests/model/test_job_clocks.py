"""Putting a job's processes on one clock leaves the events that were read as they are."""

import pytest
from export_support import made, span

from tapeline.events import Process, Thread
from tapeline.events.view import View


@pytest.fixture
def events():
    return made(
        [span("first", 100, 200), span("second", 100, 300, thread=1)],
        processes=[Process(0, pid=10, end_ns=200), Process(1, pid=11, main_tid=7, end_ns=300)],
        threads=[Thread(0, 10, None), Thread(1, 11, None), Thread(1, 7, None)],
    )._events


def test_a_view_moves_its_own_times_and_not_those_that_were_read(events):
    view = View(events, [0, 50])
    assert (view.spans.start_ns.tolist(), view.processes[1].end_ns) == ([100, 150], 350)
    assert (events.spans.start_ns.tolist(), events.processes[1].end_ns) == ([100, 100], 300)


def test_an_analysis_cannot_write_to_a_column(events):
    with pytest.raises(ValueError, match="read-only"):
        View(events).spans.dur_ns[0] = 1


def test_the_main_thread_is_the_one_stated_and_else_the_pid(events):
    assert [events.is_main(thread) for thread in range(3)] == [True, False, True]
