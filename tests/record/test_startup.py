"""`tapeline run` reaches each Python that it can, and leaves it the imports that it would have."""

import shlex
import sys
import sysconfig

import pytest
from support import cli, column, execute, record, rows, value

import tapeline

SHADOWED = ["types", "json", "token", "random", "signal", "numbers", "math", "tempfile", "inspect"]
# With its own recording, which makes tapeline import more once the program's modules are loaded.
SHADOWING = f"""
    import sys
    {{first}}
    import {", ".join(SHADOWED)}
    import tapeline
    with tapeline.span("work", rate=0.5):
        pass
    with tapeline.profile():
        pass
    print(*(sys.modules[name].MINE for name in {SHADOWED}))
"""


@pytest.mark.parametrize(
    ("folder", "first", "program", "variables"),
    [
        ("job", "", ["job/program.py"], {}),
        (".", "", ["-c", "import program"], {}),
        ("lib", "sys.path.insert(0, 'lib')", ["job/program.py"], {}),
        ("lib", "", ["job/program.py"], {"PYTHONPATH": "lib"}),
    ],
)
def test_the_program_gets_its_own_modules_and_tapeline_the_standard_ones(
    script, folder, first, program, variables
):
    names = [name for name in SHADOWED if name not in sys.builtin_module_names]
    for name in names:
        script(f"MINE = {name!r}; print('loading', MINE)", f"{folder}/{name}.py")
    text = SHADOWING.format(first=first).replace(str(SHADOWED), str(names))
    script(text, "program.py" if folder == "." else "job/program.py")
    done = cli("run", "-q", "-o", "run.tape", *program, env=variables)
    assert done.stdout.splitlines() == [*(f"loading {name}" for name in names), " ".join(names)]
    assert done.stderr == ""
    trace = tapeline.load("run.tape")
    assert value(trace, "select args->>'rate' from spans where name = 'work'") == "0.5"


def test_tapelines_later_imports_neither_run_nor_hide_the_programs_modules(script):
    script("print('loading mine')", "random.py")
    program = script("""
        import tapeline
        with tapeline.profile():
            print("recording")
        import random
    """)
    assert cli("run", "-q", program).stdout == "recording\nloading mine\n"


def test_no_module_is_loaded_twice(script):
    program = script("""
        import sys, tapeline
        assert "threading" not in sys.modules
        import importlib.util, json.decoder, threading, time, warnings
        from tapeline.record import notes, session
        assert (notes.json, session.threading) == (json, threading)
        assert importlib.util.find_spec("numbers").origin == __import__("numbers").__file__
        assert type(json.__spec__.loader).__name__ == "SourceFileLoader"
        threading.Thread(target=lambda: time.sleep(0.1) or tapeline.push("late"), name="a").start()
    """)
    query = "select name, thread from spans where kind = 'user'"
    assert rows(record(program), query) == [("late", "a")]


def test_a_module_that_tapeline_has_loaded_runs_as_a_program(script):
    program = ["-m", "tokenize", script("x = 1")]
    assert cli("run", "-q", *program).stdout == execute(sys.executable, *program).stdout


@pytest.mark.parametrize(
    "launch",
    ["PYTHONPATH=. {}", "PYTHONPATH=site:$PYTHONPATH {}", "env -u PYTHONPATH {}", "{} -I", "{} -E"],
)
def test_a_python_is_recorded_whatever_becomes_of_pythonpath(script, launch):
    script("print('my own site')", "site/sitecustomize.py")
    program = script("import sys; print([entry for entry in sys.path if entry.endswith('site')])")
    line = f"{launch.format(shlex.quote(sys.executable))} {program}"
    done = cli("run", "-q", "-o", "run.tape", "--", "sh", "-c", line)
    assert done.stdout == execute("sh", "-c", line).stdout
    assert column(tapeline.load("run.tape"), "select name from processes") == [program]


def test_reading_the_pth_files_again_leaves_the_programs_path(script):
    program = script("""
        import site, sys, sysconfig
        site.addsitedir(sysconfig.get_path("purelib"))
        print(sys.path)
    """)
    assert cli("run", "-q", program).stdout == execute(sys.executable, program).stdout


def test_other_pythons_are_left_alone():
    listing = "import sys; print('tapeline' in sys.modules, 'bootstrap' in str(sys.path))"
    assert execute(sys.executable, "-c", listing).stdout == "False False\n"


@pytest.mark.parametrize("launch", ["{} -S", "env -i {}", "PYTHONPATH=. other/bin/python"])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_python_that_is_out_of_reach_is_reported(script, launch, is_alone):
    execute(sys.executable, "-m", "venv", "--without-pip", "other")
    program = script("import os, time; print(os.getpid()); time.sleep(2)")
    line = f"{launch.format(sys.executable)} {program}; true"
    line += "" if is_alone else f"; {sys.executable} -c 'import time; time.sleep(0.5)'"
    done = cli("run", "-o", "run.tape", "--", "sh", "-c", line)
    said = " ".join(done.stderr.split())
    assert said.count("Missed") == 1
    assert f"python{sysconfig.get_python_version()}, first pid {done.stdout.strip()}." in said
