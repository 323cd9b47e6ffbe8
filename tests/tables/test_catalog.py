"""One catalog says what the tables mean, to `describe`, the help and the manual."""

import re
import runpy
import shlex
import sys

import pytest
from support import ROOT, TESTS, cli_json, column, execute, refusal, rows, verb

import tapeline
from tapeline.tables.catalog import CATALOG

TAPE = TESTS / "data" / "format-1.tape"


@pytest.fixture(scope="module")
def trace():
    return tapeline.load(TAPE)


def test_the_catalog_has_every_table(trace):
    assert column(trace, "show tables") == list(CATALOG)


@pytest.mark.parametrize("table", CATALOG)
def test_describe_has_the_real_columns_and_a_plain_meaning_for_each(trace, table):
    real, described = trace.sql(f"from {table}"), rows(trace, f"describe {table}")
    assert [row[:2] for row in described] == list(
        zip(real.columns, map(str, real.types), strict=True)
    )
    assert not [text for *_, text in described if not text or re.search(r"`|\.md", text)]


@pytest.mark.parametrize("query", ['DESCRIBE "Steps";', " desc steps\n", "describe table steps"])
def test_describe_can_be_spelled_in_several_ways(query):
    found = {row["column_name"]: row for row in cli_json("sql", TAPE, query)}
    assert found["comm_ns"] == {
        "column_name": "comm_ns",
        "column_type": "BIGINT",
        "meaning": "Communication that nothing else hid",
    }


def test_describing_a_query_is_left_to_duckdb(trace):
    assert rows(trace, "describe select step as n from steps")[0][:2] == ("n", "INTEGER")
    assert "The tables are processes, spans" in refusal("sql", TAPE, "describe stepz")


def test_a_terminal_gets_every_word_of_a_meaning(trace, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    lines = verb("sql", TAPE, "describe samples").stdout.splitlines()[1:]
    described = rows(trace, "describe samples")
    assert len(lines) > len(described)
    assert max(map(len, lines)) <= 80
    assert " ".join(lines).split() == " ".join(cell for row in described for cell in row).split()


def test_the_manual_is_written_from_the_catalog():
    script = runpy.run_path(ROOT / "docs" / "write_tables.py")
    assert script["PAGE"].read_text() == script["page"](), "Run python docs/write_tables.py"


def test_the_help_lists_the_tables_and_its_examples_run(script):
    text = verb("sql", "--help").stdout
    assert max(map(len, text.splitlines())) <= 80
    assert re.findall(r"^    (\w+) +Each ", text, re.M) == list(CATALOG)
    describe, ranking = (shlex.split(one) for one in re.findall(r'sql run.tape ("[^"]+")', text))
    bare = script('[{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 0, "dur": 500}]', "a.json")
    assert cli_json("sql", bare, *ranking) == [{"name": "a", "calls": 1, "ms": 0.5}]
    assert len(cli_json("sql", TAPE, *ranking)) == 5
    assert cli_json("sql", bare, *describe)[0]["column_name"] == "id"


def test_the_help_loads_no_large_library():
    code = "from tapeline.cli.main import main; main()"
    imports = execute(sys.executable, "-X", "importtime", "-c", code, "sql", "--help").stderr
    assert "tapeline.tables.catalog" in imports
    assert not re.search("duckdb|numpy", imports)
