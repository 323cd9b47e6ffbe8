"""Code that a library generates is charged to the user's line that called it."""

import pytest
from support import record, rows

INDUCTOR_FILE = f"/anywhere/ab/cab{'x2' * 24}y.py"
GENERATED = ["<class 'argmap'> compilation 25", "<string>", "<lambdifygenerated-1>", INDUCTOR_FILE]
TYPED = ["<ipython-input-3-0f>", "<stdin>", INDUCTOR_FILE.replace("/ab/", "/my/")]


def test_a_generated_function_is_not_the_users_and_what_a_person_typed_is(script):
    # In a process of its own: one that `python -c` started has other rules for "<string>".
    program = script(f"""
        import torch
        for file in {GENERATED + TYPED!r}:
            exec(compile("def wrapper(x):\\n    return x.cos()", file, "exec"))
            wrapper(torch.ones(2))
        exec("\\n\\ntorch.ones(2).cos()")
    """)
    places = """select if(file like '%program.py', 'program.py', file), line from spans
        where name = 'aten::cos' order by start_ns"""
    assert rows(record(program), places) == [
        *[("program.py", 4)] * len(GENERATED),
        *((file, 2) for file in TYPED),
        ("<string>", 3),
    ]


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
