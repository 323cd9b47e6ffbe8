"""Every reading verb takes steps and a process, and says whose its figures are."""

import base64
import json
import re
import zlib
from pathlib import Path

import pytest
from export_support import gpu_trace
from ranks_support import US, Job
from support import MIB, MS, cli, cli_json, column, line_of, refusal, rows, value, verb

import tapeline
from tapeline.execution import pool

STEPS = 12
VERBS = {
    "summary": (),
    "top": (),
    "tree": (),
    "lines": (),
    "memory": (),
    "sql": ("from steps",),
    "export": ("-o", "out.json"),
    "report": (),
    "ranks": (),
    "diff": ("job",),
    "watch": ("--once",),
    "where": (),
}


def job(folder="job", extra_us=5000, **options):
    """Rank 1 sorts in steps 2 to 5, and rank 2 twice as long in steps 8 to 11."""

    def extra(rank, step):
        return extra_us * rank * (step in {1: range(2, 6), 2: range(8, 12)}.get(rank, ()))

    return tapeline.load(Job(3).train(STEPS, extra).save(folder, **options))


def sorting(answer):
    found = [row for row in answer.data if row["name"] == "aten::sort"]
    return [(row["calls"], row["self_ns"], row["self_per_step_ns"]) for row in found]


def test_top_counts_only_what_is_chosen():
    trace = job()
    assert sorting(trace.top(steps="2:6", process=1)) == [(4, 20 * MS, 5 * MS)]
    assert sorting(trace.top(steps="-2:")) == [(2, 20 * MS, round(10 * MS / 3))]
    assert sorting(trace.top(process=0)) == []
    assert cli_json("top", "job", "--steps", "2:6", "--process", 1) == (
        trace.top(steps="2:6", process=1).data
    )


def test_the_summary_counts_the_spans_of_the_chosen_steps():
    trace = job()
    first, both = (trace.summary(steps=steps).data["spans"] for steps in ("6:7", "6:8"))
    assert both == 2 * first
    assert first < trace.summary().data["spans"] / 10


def test_the_summary_is_of_the_chosen_steps_and_process():
    trace = job()
    found = trace.summary(steps="8:11", process=2).data["steps"]
    lengths = column(trace, "select dur_ns from steps where process = 2 and step in (8, 9, 10)")
    assert found["count"] == 3
    assert found["mean_ns"] == pytest.approx(sum(lengths) / 3, abs=1)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({}, "Sum of 3 processes; per step is the mean of ranks 0-2. Rank 0 is --process 0."),
        ({"steps": "2:6"}, "Sum of 3 processes in steps 2-5; per step is the mean of ranks 0-2."),
        ({"steps": "::5", "process": 1}, "Only steps 0, 5, 10 of process 1 (rank 1"),
    ],
)
def test_a_ranking_says_whose_it_is(options, note):
    assert str(job().top(**options)).startswith(note)


def test_one_whole_process_needs_no_such_line():
    job()
    assert "process" not in str(tapeline.load("job/rank0.json").top())


def test_the_tables_hold_only_what_is_chosen():
    trace = job()

    def chosen(query):
        return trace.sql(query, steps="3:5", process=1).fetchall()

    assert chosen("select process, step from steps order by 2") == [(1, 3), (1, 4)]
    assert chosen("select rank from processes") == [(1,)]
    assert chosen("select seq, late_rank from collectives order by 1") == [(4, 1), (5, 1)]
    sorts = "select id from spans where name = 'aten::sort'"
    assert sorted(chosen(sorts)) == sorted(rows(trace, f"{sorts} and step in (3, 4)"))
    assert chosen("select process, comm_ns from device_time") == [(1, 2 * 300 * US)]
    assert len(chosen("from flows")) == 2
    assert value(trace, "select count(*) from steps") == 3 * STEPS
    done = verb("sql", "job", "select count(*) as n from steps", "--steps", "3:5", "--json")
    assert json.loads(done.stdout) == [{"n": 6}]
    assert "only steps 3-4" in done.stderr


def test_a_devices_work_stays_out_with_its_process():
    assert gpu_trace().sql("select name from spans", steps="1", process=1).fetchall() == [
        ("fetch",)
    ]


def test_an_export_holds_only_what_is_chosen():
    job()
    done = verb("export", "job", "-o", "part.json", "--steps", "8:10", "--process", 2)
    assert "only steps 8-9 of process 2 (rank 2" in done.stdout
    part = tapeline.load("part.json")
    assert rows(part, "select dur_ns from spans where name = 'aten::sort'") == [(10 * MS,)] * 2
    assert value(part, "select count(*) from spans where name = 'aten::mm'") == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_the_straggler_is_that_of_the_chosen_steps(workers, monkeypatch):
    monkeypatch.setattr(pool, "_worker_count", lambda _: workers)
    trace = job()
    for steps, rank in (("2:6", 1), ("8:", 2)):
        found = trace.ranks(steps=steps).data
        assert (found["straggler"]["rank"], found["collectives"][0]["calls"]) == (rank, 4)
        assert found["straggler"]["cost_ns"] == pytest.approx(rank * 5 * MS, rel=0.1)
        assert [row["steps"] for row in found["ranks"]] == [4] * 3


def test_one_ranks_row_comes_with_the_verdict_on_all():
    trace = job()
    found = cli_json("ranks", "job", "--steps", "2:6", "--process", 0)
    assert found["ranks"] == trace.ranks(steps="2:6").data["ranks"][:1]
    assert (found["straggler"]["rank"], found["collectives"][0]["ranks"]) == (1, 1)


def test_a_rank_that_lacks_the_steps_is_left_out_and_not_called_missing():
    found = job(keep=lambda rank, us: rank or us < 50_000).ranks(steps="8:")
    assert [row["rank"] for row in found.data["ranks"]] == [1, 2]
    assert (found.data["missing"], found.data["straggler"]["rank"]) == ([], 2)
    assert "2 of 3 ranks" in str(found)


def test_diff_compares_the_same_steps_of_the_same_rank():
    before = job()
    job("after", extra_us=20_000)
    Path("after/rank0.json").unlink()  # so rank 1 is process 0 there
    assert "(rank 1" in str(before.diff("after", process=1)).partition("against")[2]
    for steps, change_ns in (("2:6", 15 * MS), ("6:8", 0)):
        found = before.diff("after", steps=steps, process=1).data
        assert found["time"]["total"]["change_ns"] == change_ns
    assert "is rank 0, which after lacks" in refusal("diff", "job", "after", "--process", 0)


def test_a_report_has_one_process_figures():
    done = verb("report", job().path, "--process", 1)
    assert "for process 1 (rank 1" in done.stdout
    packed = re.search(r'text/plain">([^<]*)<', Path("job.html").read_text())[1]
    data = zlib.decompress(base64.b64decode(packed))
    assert b'"process 1 (rank 1)"' in data
    sorts = re.search(rb'"name": ?"aten::sort".*?"calls": ?(\d+)', data.partition(b'"rankings"')[2])
    assert sorts[1] == b"4"


@pytest.mark.parametrize("name", VERBS)
def test_a_choice_that_matches_nothing_is_refused_with_what_there_is(name):
    job()
    command = name, "job", *VERBS[name]
    assert " has 12 steps: 0-11." in refusal(*command, "--steps", "50:60")
    assert "Cannot read the steps" in refusal(*command, "--steps", "first")
    for number in (3, -1):
        message = refusal(*command, "--process", number)
        assert f"no process {number}. Choose from 0 (rank 0" in message


@pytest.mark.parametrize("process", ["1", True, 1.0])
def test_a_process_is_a_whole_number(process):
    with pytest.raises(tapeline.Error, match="has no process"):
        job().top(process=process)


PROGRAM = """
import torch, tapeline

for batch in torch.utils.data.DataLoader(range(6), num_workers=1):
    step = int(batch)
    kept = None
    torch.empty((step + 1) << 20, dtype=torch.uint8)  # passing
    if step == 1:
        kept = torch.empty(20 << 20, dtype=torch.uint8)  # kept
    with tapeline.span(f"ending {step}"):
        tapeline.step()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, torch):
    program = tmp_path_factory.mktemp("selection") / "program.py"
    program.write_text(PROGRAM)
    cli("run", "-q", "-o", "run.tape", program, cwd=program.parent)
    return tapeline.load(program.with_name("run.tape")), program


@pytest.mark.parametrize(
    ("steps", "step", "mib", "marker"),
    [("0", 0, 1, "passing"), ("3:5", 4, 5, "passing"), ("2:4", 2, 20, "kept")],
)
def test_the_peak_is_that_within_the_steps(recorded, steps, step, mib, marker):
    trace, program = recorded
    peak = trace.memory(steps=steps).data["peak"]
    assert (peak["step"], peak["bytes"] // MIB) == (step, mib)
    assert peak["by_line"][0]["line"] == line_of(program, marker)
    assert trace.summary(steps=steps).data["peak"] == peak
    assert max(point["bytes"] for point in trace.memory(steps=steps).data["curve"]) == peak["bytes"]


def test_the_end_of_memory_is_that_of_the_last_step(recorded):
    found = recorded[0].memory(steps=":2", end=True)
    assert (found.data["end"]["step"], found.data["end"]["bytes"] // MIB) == (1, 20)
    assert str(found).startswith("Memory of steps 0-1 of process 0 (program.py)\nOne of 2 ")


def test_lines_have_only_the_chosen_steps(recorded):
    trace, program = recorded
    found = {row["line"]: row["alloc_bytes"] for row in trace.lines(steps="2:4", process=0).data}
    assert found[line_of(program, "passing")] == 7 * MIB
    assert not found.get(line_of(program, "kept"))


def test_a_worker_follows_the_steps_of_its_loop(recorded):
    trace = recorded[0]
    spans = "select count(*) from spans where kind = 'op'"
    counted = sum(
        row["calls"] for row in trace.top(steps="0:", process=1).data if row["kind"] == "op"
    )
    assert counted == trace.sql(spans, steps="0:", process=1).fetchall()[0][0] > 0


def test_where_threads_were_as_a_step_ended(recorded):
    found = recorded[0].where(steps="1:4", process=0)
    inside = [(one["state"], span["name"]) for one in found.data for span in one["inside"]]
    assert inside == [("running", "ending 3")]
    assert str(found).startswith("At the end of steps 1-3 of process 0")
    assert [one["processes"] for one in recorded[0].where(process=1).data] == [[1]]
