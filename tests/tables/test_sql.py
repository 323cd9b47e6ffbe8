"""`sql` prints whatever DuckDB can compute, and installs nothing."""

import decimal
import json
import os
from pathlib import Path

import pytest
from support import refusal, rows, verb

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
