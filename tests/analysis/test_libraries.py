"""Rankings that go into libraries: of lines, functions and packages."""

import os
from pathlib import Path

import pytest
from library_support import Program, ms
from support import NAP, line_of, record, refusal

import tapeline
from tapeline.model.packages import home_of
from tapeline.schema.layout import Origin

MAIN = "train.py:9 main"


def charged(*frames):
    (row,) = Program().sampled(10, MAIN, *frames).trace().top("line", library=True).data
    return row["function"]


@pytest.mark.parametrize(
    ("function", "frames"),
    [
        ("expand", ["sympy/a.py:1 simplify", "sympy/a.py:5 expand"]),
        ("encode", ["lib/a.py:1 save", "std/json/encoder.py:1 encode"]),
        ("save", ["lib/a.py:1 save", "std/queue.py:1 get", "std/threading.py:1 wait"]),
        ("step", ["lib/a.py:1 step", "torch/optim/adam.py:1 adam", "std/inspect.py:1 signature"]),
        ("forward", ["lib/a.py:1 forward @:Net", "torch/nn/functional.py:1 relu"]),
        ("forward", ["lib/a.py:1 forward @:Net", "torch/distributions/normal.py:1 sample"]),
        ("trace", ["torch/export/__init__.py:1 export", "torch/_dynamo/a.py:1 trace"]),
        ("callback", ["lib/a.py:1 fit", "train.py:2 callback"]),
    ],
)
def test_the_line_that_a_library_ranking_charges(function, frames):
    assert charged(*frames) == function


def spending(own, *in_library, package="lib"):
    program = Program().sampled(own, "train.py:1 main")
    for line, time in enumerate(in_library, 1):
        program.sampled(time, MAIN, f"{package}/a.py:{line} f{line}")
    return program


def test_a_library_opens_unasked_when_it_has_most_of_the_time():
    trace = spending(30, 45, 25).trace()
    assert [row["function"] for row in trace.top("function").data] == ["f1", "main", "f2"]
    assert str(trace.top("line")).endswith("in lib under train.py:9; --no-library folds it.")
    assert [row["line"] for row in trace.top("line", library=False).data] == [9, 1]
    assert "--no-library" not in str(trace.top("line", library=True))


@pytest.mark.parametrize(
    "program",
    [
        spending(60, 20, 20),
        spending(10, 85, 5),
        spending(10, 45, 45, package="std"),
        spending(10)
        .sampled(45, MAIN, "std/importlib/_bootstrap.py:1 _find_and_load", "a/b.py:1 <module>")
        .sampled(45, MAIN, "std/importlib/_bootstrap.py:1 _find_and_load", "a/c.py:1 <module>"),
    ],
    ids=["less than half", "one call", "the standard library", "an import"],
)
def test_otherwise_the_users_lines_stay(program):
    assert {row["file"] for row in program.trace().top("line").data} == {"train.py"}


def test_a_program_that_is_all_a_librarys_has_its_lines():
    trace = Program().sampled(10, "tool/__main__.py:3 <module>").trace()
    assert [(row["package"], row["line"]) for row in trace.top("line").data] == [("tool", 3)]


def test_each_moment_is_one_packages():
    fit = MAIN, "lib/a.py:1 fit"
    trace = (
        Program()
        .operator(300, *fit, "torch/nn/functional.py:1 linear")
        .sampled(200, *fit)
        .sampled(50, *fit, "std/threading.py:1 wait", reason="lock")
        .sampled(110, *fit, "train.py:2 hook", reason="library", library="zlib")
        .sampled(40, *fit, "train.py:2 hook", reason="starved", library="zlib")
        .sampled(120, *fit, "numpy/a.py:1 sort", reason="library", library="numpy")
        .sampled(90, *fit, "std/copy.py:1 deepcopy")
        .sampled(60, MAIN)
        .sampled(30, *fit, "torch/optim/sgd.py:1 step")
        .trace()
    )
    keys = ("total_ns", "native_ns", "wait_ns", "with_calls_ns")
    assert [
        (row["name"], row["kind"], *(ms(row[key]) for key in keys))
        for row in trace.top("package").data
    ] == [
        ("torch operators", "op", 300, None, None, None),
        ("lib", "package", 250, None, 50, 940),
        ("zlib", "native", 150, 110, 40, None),
        ("numpy", "package", 120, 120, None, 120),
        ("standard library", "standard", 90, None, None, 90),
        ("your code", "own", 60, None, None, 1000),
        ("torch", "package", 30, None, None, 330),
    ]


@pytest.mark.parametrize(
    ("file", "origin", "package"),
    [
        ("/envs/torch/lib/python3.12/json/decoder.py", Origin.RUNTIME, "standard library"),
        ("/usr/lib/python3/dist-packages/six.py", Origin.LIBRARY, "six"),
        ("C:\\Python312\\Lib\\site-packages\\torch\\hub.py", Origin.RUNTIME, "torch"),
        ("/src/pytorch/torch/hub.py", Origin.RUNTIME, "torch"),
        ("/tmp/torchinductor_me/ab/cab.py", Origin.RUNTIME, "torch"),
        ("/venv/bin/pytest", Origin.LIBRARY, "pytest"),
        ("transformers/trainer.py", Origin.LIBRARY, "transformers"),
        ("<frozen os>", Origin.RUNTIME, "standard library"),
        ("<generated>", Origin.RUNTIME, None),
    ],
)
def test_whose_file_it_is(file, origin, package):
    assert home_of(file, origin).package == package


def test_the_users_file_is_meant_before_a_librarys_of_its_name():
    trace = Program().sampled(10, "utils.py:1 f", "a/utils.py:2 g", "b/utils.py:3 h").trace()
    assert [row["line"] for row in trace.lines("utils.py").data] == [1]
    assert [row["line"] for row in trace.lines("b/utils.py").data] == [3]


def test_a_librarys_source_is_shown_while_it_is_the_one_that_ran(script):
    text = f"import time\n\ndef rest():\n    password = 'hunter2hunter2'\n    {NAP}  # nap\n"
    library = script(text, "site-packages/zoo/slow.py")
    program = script("import zoo.slow\nzoo.slow.rest()\n")
    trace = record(program, env={"PYTHONPATH": os.path.abspath("site-packages")})
    first = trace.top("function", library=True).data[0]
    assert (first["function"], first["package"]) == ("rest", "zoo")
    assert first["line"] == line_of(library, "nap")
    shown = str(trace.lines("slow.py"))
    assert NAP in shown
    assert "hunter2" not in shown

    Path(library).write_text("\n" + text)
    assert "source is not in the trace" in str(tapeline.load("run.tape").lines("slow.py"))
    assert "slow.py" in refusal("lines", "run.tape", "quick.py")
