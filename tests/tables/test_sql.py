"""`sql` prints whatever DuckDB can compute, and installs nothing."""

import decimal
import json
import os
import sys
from pathlib import Path

import pytest
from support import cli, execute, refusal, rows, verb

import tapeline

BIG = 2**127 - 1


@pytest.fixture
def trace(script):
    return script('[{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 0, "dur": 5}]', "a.json")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"{BIG}", BIG),
        (f"[[-{BIG}], []]", [[-BIG], []]),
        (f"[{2**128 - 1}::uhugeint]::uhugeint[1]", [2**128 - 1]),
        (f"{{'sum': {BIG}, 'day': date '2020-01-02'}}", {"sum": BIG, "day": "2020-01-02"}),
        (f"map {{{BIG}: {BIG}}}", {str(BIG): BIG}),
        (f"{'9' * 36}.25::decimal(38, 2)", decimal.Decimal(f"{'9' * 36}.25")),
        ("map {1.5: 2}", {"1.5": 2}),
        ("'01:02:03+04'::timetz", "01:02:03+04:00"),
    ],
)
def test_json_holds_every_digit(trace, expression, expected):
    printed = verb("sql", trace, f"select {expression} as v", "--json").stdout
    assert json.loads(printed, parse_float=decimal.Decimal) == [{"v": expected}]


@pytest.mark.parametrize("query", ["select '::1'::inet", "attach 'a.db' (type sqlite)"])
def test_no_extension_is_installed(trace, query):
    """With local folders in place of DuckDB's own, so that even a failure reaches no host."""
    settings = ("extension_directory", "autoinstall_extension_repository")
    local = ""
    for name in (*settings, "custom_extension_repository"):
        os.mkdir(name)
        local += f"set {name} = '{Path(name).absolute()}';"
    assert "tapeline installs none by itself" in refusal("sql", trace, local + query)
    assert not [path for path in Path(settings[0]).rglob("*") if path.is_file()]
    setting = "select current_setting('autoinstall_known_extensions')"
    assert rows(tapeline.load(trace), setting) == [(False,)]


def test_what_outgrows_memory_spills_to_a_temporary_folder_that_goes(trace):
    os.mkdir("temporary")
    query = """set memory_limit = '60MB'; set threads = 1;
        create temp table big as select hash(range) as n from range(12_000_000);
        select distinct parse_dirpath(path) as folder from duckdb_temporary_files()"""
    done = cli("sql", trace, query, "--json", env={"TMPDIR": os.path.abspath("temporary")})
    (spilled,) = json.loads(done.stdout)
    assert Path(spilled["folder"]).is_relative_to(Path("temporary").absolute())
    assert (sorted(os.listdir()), os.listdir("temporary")) == ([trace, "temporary"], [])


def test_too_little_memory_is_said_in_one_line(trace, monkeypatch):
    query = "set memory_limit = '20MB'; select list(range) from range(50_000_000)"
    assert "too little memory" in refusal("sql", trace, query)
    monkeypatch.setattr(tapeline.Trace, "top", lambda *_, **__: bytearray(1 << 60))
    assert "too little memory" in refusal("top", trace)


def test_a_forked_child_may_drop_a_trace_that_was_queried(script):
    program = """
        import gc, os, sys, warnings, tapeline
        warnings.simplefilter("ignore")
        with tapeline.profile() as recording, tapeline.span("work"):
            pass
        trace = tapeline.load(recording.path)
        assert trace.sql("select name from spans").fetchall() == [("work",)]
        for leave in (os._exit, sys.exit):
            if not os.fork():
                del trace
                gc.collect()
                leave(0)
            print(os.wait()[1], flush=True)
    """
    assert execute(sys.executable, script(program)).stdout.split() == ["0", "0"]
