"""JSON has every row, unless a limit is given."""

from dataclasses import replace

import diff_support
import pytest
from ranks_support import Job
from support import TESTS, cli_json, verb

import tapeline
from tapeline.analysis.time.modules import ModuleTime
from tapeline.analysis.time.rankings import RANKINGS
from tapeline.render.limits import slowest_modules

TAPE = TESTS / "data" / "format-1.tape"
TABLES = ("phases", "modules", "lines", "operators")


def wide_job(folder="job", size=2):
    """Thirty operators, of which the later take longer. Rank 1 is late."""
    job = Job(size)
    for rank in range(size):
        for number in range(30):
            job.compute(rank, 1 + number, f"aten::op{number}")
    return job.train(6, lambda rank, step: 5000 * (rank == 1)).save(folder)


def test_top_has_every_row_until_a_limit_is_given():
    every = cli_json("top", wide_job())
    assert len(every) > 30
    assert f"and {len(every) - 20} more" in verb("top", "job").stdout
    assert cli_json("top", "job", "-n", 0) == every
    assert cli_json("top", "job", "-n", 3) == every[:3]
    assert cli_json("top", "job", "--limit", 20) == every[:20]


@pytest.mark.parametrize("by", RANKINGS)
def test_every_ranking_obeys_a_limit(by):
    trace = tapeline.load(TAPE)
    assert trace.top(by, limit=1).data == trace.top(by).data[:1]


def test_shares_are_still_of_all_rows():
    trace = diff_support.run()
    assert str(trace.top(limit=1)).split("\n")[1].split() == str(trace.top()).split("\n")[1].split()


def test_the_slowest_layers_are_kept_with_their_parents():
    trace = diff_support.run(diff_support.changed(3, ms=2.5), noise=0)
    found = trace.top("module", limit=5)
    paths = [row["module"] for row in found.data]
    assert paths == ["", "blocks", "blocks.1", "blocks.1.fc", "blocks.0"]
    assert [line.split()[0] for line in str(found).split("\n")[1:6]] == ["Net", *paths[1:]]


def test_a_layer_that_seems_slower_than_its_parent_is_not_kept_alone():
    every = [ModuleTime(**row) for row in diff_support.run().top("module").data]
    every[2] = replace(every[2], total_ns=2 * every[0].total_ns)
    assert slowest_modules(every, 2) == every[:2]


def test_ranks_keeps_the_late_one_and_the_verdict():
    every = cli_json("ranks", wide_job(size=18))
    assert len(every["ranks"]) == 18
    assert "and 2 more" in verb("ranks", "job").stdout
    found = cli_json("ranks", "job", "-n", 1)
    assert found == every | {"ranks": [every["ranks"][1]]}
    assert tapeline.load("job").ranks(limit=1).data == found


def test_diff_keeps_the_largest_change_of_each_table_and_the_gate():
    program = diff_support.changed(0, device_ms=1)
    before = diff_support.run(program)
    after = diff_support.run(diff_support.changed(3, program, ms=6), seed=1)
    every, found = (before.diff(after, fail_over=10, limit=limit).data for limit in (None, 1))
    assert len(every["time"]["lines"]) > 5
    assert [row["name"] for row in found["time"]["modules"]] == ["blocks.1.fc"]
    assert found == every | {
        measure: every[measure] | {table: every[measure][table][:1] for table in TABLES}
        for measure in ("time", "device", "memory")
    }


def test_the_diff_verb_obeys_a_limit():
    assert len(cli_json("diff", wide_job(), "job", "--steps", 0)["time"]["operators"]) > 1
    assert len(cli_json("diff", "job", "job", "--steps", 0, "-n", 1)["time"]["operators"]) == 1


@pytest.mark.parametrize("limit", [-1, 2.5, "3"])
def test_a_limit_that_is_no_count_is_refused(limit):
    trace = tapeline.load(TAPE)
    for ask in (trace.top, trace.ranks, lambda limit: trace.diff(trace, limit=limit)):
        with pytest.raises(tapeline.Error, match="Give a number of rows, or 0 for all"):
            ask(limit=limit)
