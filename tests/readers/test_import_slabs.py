"""However few of a file's events are handled at once, the import is the same."""

import gc
import json
import os
import random
from pathlib import Path

import pytest
from export_support import cut_at

import tapeline
from tapeline.readers.chrome import piles, trace


def imported(path):
    events = tapeline.load(path)._events
    stacks = [()]
    for frame in events.frames[1:]:
        stacks.append((stacks[frame.caller], *frame[1:5], events.modules[frame.module]))

    def listed(*sets):
        columns = {name: one.tolist() for some in sets for name, one in vars(some).items()}
        if "stack" in columns:
            columns["stack"] = [stacks[one] for one in columns["stack"]]
        return list(zip(*columns.values(), strict=True))

    return {
        "spans": listed(events.spans),
        "flows": sorted(listed(events.flows)),
        "points": sorted(listed(events.points)),
        "allocations": listed(events.allocations, events.outcomes),
        "lists": (events.processes, events.threads, events.labels, events.health),
    }


def check(path, at_once, monkeypatch):
    whole, summary = imported(path), tapeline.load(path).summary().data
    monkeypatch.setattr(piles, "AT_ONCE", at_once)
    monkeypatch.setattr(trace, "MOST_BYTES_HELD", 0)
    assert imported(path) == whole
    again = tapeline.load(path)
    assert len(again._events._stores[0].slabs.cuts) > 5
    end_ns = again._events.processes[0].end_ns
    assert cut_at(again, range(0, end_ns, end_ns // 5)).summary().data == summary
    return whole


def random_events(chance):
    """Of every sort, in any order. They overlap, and lack their partners, now and then."""
    for _ in range(600):
        ts, number = chance.randrange(3000), chance.randrange(1, 150)
        dur = chance.choice([0, 3, 20, 900])
        host = {"pid": 1, "tid": chance.randrange(1, 3), "ts": ts, "name": chance.choice("ab")}
        linked = {"ph": "X", "dur": dur, "args": {"correlation": number}}
        block = {"Addr": number % 20, "Bytes": chance.choice([-8, 8]), "Total Allocated": 9000}
        yield host | chance.choice(
            [
                {"ph": "X", "cat": "cpu_op", "dur": dur},
                {"ph": "X", "cat": "python_function", "name": f"a.py({number % 3}): f", "dur": dur},
                {**linked, "cat": "cuda_runtime"},
                {**linked, "cat": "kernel", "pid": 0, "tid": 7},
                {"ph": chance.choice("BE"), "tid": 3},
                {"ph": chance.choice("be"), "cat": "request", "id": number % 4},
                {"ph": chance.choice("stf"), "cat": "arrow", "id": number % 30},
                {"ph": "i", "name": "[memory]", "args": block},
                {"ph": "C", "args": {"value": number}},
            ]
        )


@pytest.mark.parametrize("seed", range(8))
def test_random_events(seed, monkeypatch):
    Path("a.json").write_text(json.dumps(list(random_events(random.Random(seed)))))
    assert all(check("a.json", 40, monkeypatch).values())


@pytest.mark.parametrize("name", ["tracelens/h100_qwen.json.gz", "hta/two_ranks"])
def test_a_real_trace(shared, name, monkeypatch):
    assert check(shared / "traces" / name, 500, monkeypatch)["flows"]


def test_the_rows_of_a_large_file_lie_in_the_temporary_folder_until_the_trace_goes(monkeypatch):
    Path("a.json").write_text(json.dumps(list(random_events(random.Random(0)))))
    os.mkdir("temporary")
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("temporary"))
    monkeypatch.setattr(trace, "MOST_BYTES_HELD", 0)
    loaded = tapeline.load("a.json")
    assert loaded.top().data
    assert os.listdir("temporary")
    del loaded
    gc.collect()
    assert not os.listdir("temporary")
