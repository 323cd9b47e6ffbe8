"""A tail gives each record once, however its polls fall among the writes."""

import threading
from pathlib import Path

import numpy as np
import pytest

import tapeline
from tapeline.events import Events
from tapeline.readers.tape.notes import Definitions
from tapeline.readers.tape.tail import FileTail
from tapeline.schema.layout import ChunkKind


class Follower:
    def __init__(self, tape):
        (path,) = Path(tape).glob("*.tapeline")
        self.tail, self.events = FileTail(path, [ChunkKind.SPANS]), Events()
        self.definitions = Definitions(self.events, [], False)
        self.names, self.gaps = [], 0

    def poll(self, **options):
        news = self.tail.poll(**options)
        self.definitions.extend(news.notes, True)
        self.gaps += news.has_gap
        self.names += self.named(news.records.values())
        self.open = self.named(news.open_spans.values())

    def named(self, parts):
        labels = [self.definitions.labels(part["label"]) for part in parts]
        return [self.events.labels[one].name for one in np.concatenate([[0], *labels])[1:]]


def write(numbers):
    for number in numbers:
        with tapeline.span(f"item {number}"):
            pass


def items(count):
    return [f"item {number}" for number in range(count)]


@pytest.mark.parametrize("ring", [None, "1MB"])
def test_each_span_comes_once_and_the_open_one_every_time(ring):
    with tapeline.profile("run.tape", ring=ring, sample=False):
        follower = Follower("run.tape")
        with tapeline.span("outer"):
            for first in range(0, 60_000, 1000):
                write(range(first, first + 1000))
                follower.poll()
                assert follower.open == ["outer"]
        assert follower.tail.is_live
    follower.poll()
    assert follower.names == [*items(60_000), "outer"]
    assert (follower.open, follower.gaps, follower.tail.is_live) == ([], 0, False)
    assert bool(follower.tail.horizon) == bool(ring)


def test_polls_beside_the_writer_lose_nothing():
    with tapeline.profile("run.tape", sample=False):
        follower = Follower("run.tape")
        (writer := threading.Thread(target=write, args=[range(200_000)])).start()
        while writer.is_alive():
            follower.poll()
    follower.poll()
    assert follower.names == items(200_000)


def test_a_ring_that_has_overtaken_the_tail_is_a_gap():
    with tapeline.profile("run.tape", ring="1MB", sample=False):
        follower = Follower("run.tape")
        with tapeline.span("outer"):
            write(range(60_000))
            follower.poll()
            assert (follower.gaps, follower.open) == (1, ["outer"])
            assert follower.names[-3000:] == items(60_000)[-3000:]
            follower.poll()
            assert follower.gaps == 1


def test_a_limit_keeps_the_latest_records():
    with tapeline.profile("run.tape", sample=False):
        write(range(100_000))
        follower = Follower("run.tape")
        follower.poll(most_bytes=44_000)
        write([100_000])
        follower.poll()
    assert 1000 <= len(follower.names) < 20_000
    assert follower.names == items(100_001)[-len(follower.names) :]
