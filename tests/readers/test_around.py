"""A question about a few steps reads little else, and has the answer of the whole tape."""

import json
from pathlib import Path

import duckdb
import pytest
from support import cli, verb

import tapeline
from tapeline.readers.tape import around
from tapeline.readers.tape.file import TapeFile
from tapeline.schema.layout import ChunkKind

JOB = """
    import os, sys, time, torch, tapeline

    kind, model = sys.argv[1], torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())

    def evaluate():
        with torch.no_grad():
            for _ in range(4):
                model(torch.ones(3, 8))

    batches = torch.ones(400, 8)
    if kind == "workers":
        batches = torch.utils.data.DataLoader(batches, num_workers=1)
    with tapeline.span("epoch"):
        for step, batch in enumerate(batches):
            with torch.set_grad_enabled(kind != "inference"):
                loss = model(batch).sum()
            if step == 301:
                time.sleep(0.05)
            if kind == "inference":
                continue
            loss.backward()
            optimizer.step()
            if step % 50 == 0 and "RANK" not in os.environ:
                evaluate()
            if kind == "declared" and step % 2:
                tapeline.step()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


@pytest.fixture
def narrow(monkeypatch):
    """Makes a short tape count as long, from its call on."""
    monkeypatch.setattr(around, "LEAST_SKIPPED", 10**9)

    def turn_on():
        monkeypatch.setattr(around, "LEAST_SKIPPED", 100)
        monkeypatch.setattr(around, "MARGIN_SPANS", 0)

    return turn_on


def answers(steps):
    trace = tapeline.load("job.tape")
    found = {by: trace.top(by, steps=steps).data for by in ("op", "line", "module", "thread")}
    found["tree"] = trace.tree(steps=steps, percent=0).data
    trace.export("part.json", steps=steps, force=True)
    events = json.loads(Path("part.json").read_text())["traceEvents"]
    found["spans"] = [(e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    for table in ("spans", "allocations"):
        trace.export("part.parquet", steps=steps, table=table, force=True)
        # A span whose children were not all read has its self time by the recorder's clock.
        columns = (
            "* replace (if(name = 'epoch', 0, self_ns) as self_ns)" if table == "spans" else "*"
        )
        found[f"table {table}"] = duckdb.sql(
            f"select {columns} from 'part.parquet' order by all"
        ).fetchall()
    return found | trace.summary(steps=steps).data


@pytest.mark.parametrize(
    ("kind", "options", "chosen"),
    [
        ("workers", (), "300:304"),
        ("declared", (), "150:152"),
        ("inference", (), "300:304"),
        ("plain", ("--steps", "50:390"), "300:304"),
        ("plain", ("--ring", "3MB"), "380:384"),
        ("plain", ("--every", "2"), "300:304"),
    ],
)
def test_the_answers_are_those_of_the_whole_tape(script, narrow, kind, options, chosen):
    cli("run", "-q", "-o", "job.tape", *options, script(JOB), kind)
    choices = chosen, "-12:-2"
    whole = [answers(steps) for steps in choices]
    narrow()
    for steps, expected in zip(choices, whole, strict=True):
        found = answers(steps)
        assert [one["code"] for one in found["health"]].count("memory_unread") == 1
        assert expected["peak"]
        assert found["peak"] is None
        for key in expected.keys() - {"peak", "peak_process", "peak_rank", "health"}:
            assert found[key] == expected[key], (steps, key)


def test_ranks_are_matched_within_what_is_read(script, narrow):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    cli("run", "-q", "-o", "job.tape", *launcher, script(JOB), "plain")
    whole = answers("300:304")
    narrow()
    found = answers("300:304")
    assert [one["code"] for one in found["health"]] == ["memory_unread"]
    for key in ("steps", "findings", "op", "spans"):
        assert found[key] == whole[key]


def test_early_steps_have_their_memory_too(script, narrow):
    cli("run", "-q", "-o", "job.tape", script(JOB), "plain")
    whole = answers("6:9")
    narrow()
    assert whole["peak"]
    assert answers("6:9") == whole


def test_a_slow_step_that_a_ring_has_kept(script, narrow):
    cli("run", "-q", "-o", "job.tape", "--ring", "2MB", script(JOB.replace("400", "900")), "plain")
    whole = answers("301")
    narrow()
    assert whole["steps"]["mean_ns"] > 45_000_000
    assert answers("301") == whole


def test_most_of_the_tape_is_not_read(script, narrow, monkeypatch):
    cli("run", "-q", "-o", "job.tape", script(JOB.replace("400", "4000")), "plain")
    trace, read, records = tapeline.load("job.tape"), [], TapeFile.records

    def counted(file, kind, *more):
        found = records(file, kind, *more)
        read.append(len(found) * (kind == ChunkKind.SPANS))
        return found

    monkeypatch.setattr(TapeFile, "records", counted)
    whole = trace.summary(steps="3000:3002").data
    of_whole, read[:] = sum(read), []
    narrow()
    assert trace.summary(steps="3000:3002").data["steps"] == whole["steps"]
    assert 0 < sum(read) < of_whole / 5
    assert trace.memory(steps="3000:3002").data["peak"]["bytes"] == whole["peak"]["bytes"]


def test_the_command_reads_no_more_than_the_method(script, narrow, monkeypatch):
    cli("run", "-q", "-o", "job.tape", script(JOB), "plain")
    narrow()
    monkeypatch.setattr(tapeline.Trace, "_run", None)
    assert (
        "steps 300-301" in verb("export", "job.tape", "-o", "a.json", "--steps", "300:302").stdout
    )


def test_steps_that_are_not_there_are_refused_with_all_that_are(script, narrow):
    cli("run", "-q", "-o", "job.tape", script(JOB), "plain")
    narrow()
    with pytest.raises(tapeline.Error, match="400 steps: 0-399"):
        tapeline.load("job.tape").summary(steps="900:910")
