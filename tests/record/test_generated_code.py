"""Code that a library generates is charged to the user's line that called it."""

import pytest
import torch
from support import line_of, record, rows

import tapeline

pytestmark = pytest.mark.usefixtures("torch")

X = torch.ones(2)
INDUCTOR_FILE = f"/anywhere/ab/cab{'x2' * 24}y.py"


def generated(file):
    names = {}
    exec(compile("def wrapper(x):\n    return x.cos()", file, "exec"), names)
    return names["wrapper"]


def place_of_cosine(trace):
    (place,) = rows(trace, "select file, line from spans where name = 'aten::cos'")
    return place


@pytest.mark.parametrize(
    "file", ["<class 'argmap'> compilation 25", "<string>", "<lambdifygenerated-1>", INDUCTOR_FILE]
)
def test_a_generated_function_is_not_the_users(file):
    with tapeline.profile() as recording:
        generated(file)(X)  # call
    assert place_of_cosine(recording.trace) == (__file__, line_of(__file__, "call"))


@pytest.mark.parametrize(
    "file", ["<ipython-input-3-0f>", "<stdin>", INDUCTOR_FILE.replace("/ab/", "/my/")]
)
def test_what_a_person_typed_is(file):
    with tapeline.profile() as recording:
        generated(file)(X)
    assert place_of_cosine(recording.trace) == (file, 2)


def test_so_is_text_that_the_user_gives_to_exec():
    with tapeline.profile() as recording:
        exec("\n\nX.cos()")
    assert place_of_cosine(recording.trace) == ("<string>", 3)


@pytest.mark.slow
def test_inductors_cache_can_move_after_torch_is_imported(script):
    program = script("""
        import os, torch

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("cache")
        torch.compile(lambda x: x @ x)(torch.ones(8, 8))
    """)
    trace = record(program, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    products = """select distinct parse_filename(file), line from spans
        where name = 'aten::mm' and stack[-1] like '%/cache/%'"""
    assert rows(trace, products) == [("program.py", 4)]
