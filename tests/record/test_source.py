"""The source in a trace is the source that ran, or there is none, and it has no secrets."""

import json
import signal
import sys
from pathlib import Path

import pytest
from support import NAP, column, execute, record, verb

import tapeline
from tapeline.report.contents.excerpts import excerpts_of

SECRET = "made-up-secret"
MODEL = f"""import time, tapeline
def work():
    with tapeline.span("work"):
        {NAP}
"""
# Every line stays where it was, and as long, so only the text tells the versions apart.
EDITED = MODEL.replace(NAP, "time.sleep(0.6)")
PRELUDE = f"""
import importlib, os, pathlib, subprocess, sys, time
sys.dont_write_bytecode = True
MODEL, EDITED, file = {MODEL!r}, {EDITED!r}, pathlib.Path("model.py").absolute()
"""


@pytest.fixture
def job():
    """Runs a program beside model.py: under `tapeline run`, unless it starts its own recording."""

    def run(text, status=0):
        Path("model.py").write_text(MODEL)
        Path("job.py").write_text(PRELUDE + text.replace("; ", "\n"))
        if "tapeline.start" not in text:
            return record("job.py", status=status)
        execute(sys.executable, "job.py", status=status)
        return tapeline.load("run.tape")

    return run


def shown(trace, file="model.py", line=4):
    """The text of that line, which must have a cost."""
    (row,) = [row for row in trace.lines(file).data if row["line"] == line]
    return row["source"] and row["source"].strip()


def reasons(trace):
    return column(trace, "select code from health where code like 'source%'")


def bytes_of(tape):
    return b"".join(file.read_bytes() for file in Path(tape).iterdir())


START = "import tapeline; tapeline.start(file.with_name('run.tape'))"
RELATIVE = "names = {}; exec(compile(MODEL, 'model.py', 'exec'), names)"
ELSEWHERE = "os.mkdir('other'); os.chdir('other'); pathlib.Path('model.py').write_text(EDITED)"
KILL = "os.kill(os.getpid(), 9)"
SHOWN = {
    "edited before its first use": "import model; file.write_text(EDITED); model.work()",
    "removed before its first use": "import model; file.unlink(); model.work()",
    "written by the job": "file.write_text(MODEL); import model; model.work()",
    "reloaded as it was": "import model; model.work(); file.touch(); importlib.reload(model)",
    "relative, after a chdir": f"{RELATIVE}; {ELSEWHERE}; names['work']()",
    "touched before the start": f"import model; file.touch(); {START}; model.work()",
    "checked out again": f"import model; {START}; file.unlink(); file.write_text(MODEL); "
    "model.work()",
    "reloaded before the start": "file.write_text(EDITED); import model; old = model.work; "
    f"file.write_text(MODEL); importlib.reload(model); {START}; model.work()",
    "reloaded between recordings": "import tapeline; tapeline.start(); file.write_text(EDITED); "
    "import model; model.work(); tapeline.stop(); file.write_text(MODEL); "
    f"importlib.reload(model); {START}; model.work()",
}
WITHHELD = {
    "edited before the start": f"import model; file.write_text(EDITED); {START}; model.work()",
    "edited after the start": f"import model; {START}; file.write_text(EDITED); model.work()",
    "edited, with its old date": "import model; old = file.stat(); file.write_text(EDITED); "
    f"os.utime(file, (old.st_atime, old.st_mtime)); {START}; model.work()",
    "edited before a fork that starts": "import model; file.write_text(EDITED); time.sleep(0.05); "
    f"os.fork() and sys.exit(os.wait()[1]); {START}; model.work()",
    "both versions run": "import model; model.work(); file.write_text(EDITED); "
    "importlib.reload(model); model.work()",
    "the old version runs after a reload": "import model; old = model.work; "
    "file.write_text(EDITED); importlib.reload(model); old()",
    "a worker imports another version": "import model; model.work(); file.write_text(EDITED); "
    "subprocess.run([sys.executable, '-B', '-c', 'import model\\nmodel.work()'])",
    "other text under the file's name": "exec(compile(EDITED + 'work()', str(file), 'exec'))",
    "relative, from before the start": f"{RELATIVE}; {ELSEWHERE}; {START}; names['work']()",
}


@pytest.mark.parametrize("case", SHOWN)
def test_the_text_that_ran_is_shown(job, case):
    trace = job(SHOWN[case])
    assert (shown(trace), reasons(trace)) == (NAP, [])


@pytest.mark.parametrize("case", WITHHELD)
def test_any_other_text_is_withheld_and_health_says_why(job, case):
    trace = job(WITHHELD[case])
    assert (shown(trace), reasons(trace)) == (None, ["source_changed"])
    assert "No source is shown for model.py" in verb("summary", "run.tape").stdout


@pytest.mark.parametrize(
    ("program", "text", "reason"),
    [
        ("file.write_text(MODEL); import model; file.write_text(EDITED)", NAP, []),
        (f"import model; {START}", NAP, []),
        (f"import model; file.write_text(EDITED); {START}", None, ["source_unchecked"]),
        (f"import model; file.unlink(); {START}", None, ["source_unreadable"]),
    ],
)
def test_a_kill_leaves_only_proved_text(job, program, text, reason):
    trace = job(f"{program}; model.work(); {KILL}", status=None)
    assert column(trace, "select code from health where code = 'died'") == ["died"]
    assert (shown(trace), reasons(trace)) == (text, reason)


def test_moved_lines_are_noticed_when_reading(job):
    """No recorder vouches for an older tape's text, so this one's is swapped for another."""
    job("import model; model.work()")
    (file,) = Path("run.tape").glob("*.tapeline")
    moved = MODEL.replace("import time, tapeline", "import time\n\n#tapelin")
    file.write_bytes(file.read_bytes().replace(MODEL.encode(), moved.encode()))
    trace = tapeline.load("run.tape")
    assert (shown(trace), reasons(trace)) == (None, ["source_changed"])


def test_each_command_and_exec_has_its_own_text():
    child = f"import time; {NAP}"
    command = f"""import subprocess, sys, time
exec("{NAP}")
subprocess.run([sys.executable, "-c", {child!r}])"""
    found = {row["file"]: row for row in record("-c", command).top("line").data if row["line"] == 1}
    assert found["<generated>"]["source"] is None
    assert found["<string 2>"]["source"] == child


@pytest.mark.parametrize("by", ["line", "function"])
def test_code_with_an_empty_file_name_is_listed(script, by):
    record(script(f'import time\nexec(compile("{NAP}", "", "exec"))'))
    assert "<generated>" in verb("top", "run.tape", "--by", by).stdout
    event = {"ph": "X", "cat": "op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 0, "dur": 9}
    events = [{**event, "args": {"file": "", "line": 7, "function": "f"}}]
    Path("own.json").write_text(json.dumps({"tapeline": {}, "traceEvents": events}))
    assert "9.00 µs" in verb("top", "own.json", "--by", by).stdout


WITH_SECRET = f"""import os, time
def wait(token="{SECRET}"): {NAP}
wait(); os.kill(os.getpid(), {signal.SIGKILL:d})
"""


@pytest.mark.parametrize("arguments", [["program.py"], ["-c", WITH_SECRET]])
def test_no_secret_reaches_the_tape_of_a_killed_program(script, arguments):
    script(WITH_SECRET)
    record(*arguments, status=None)
    assert f'def wait(token="***"): {NAP}'.encode() in bytes_of("run.tape")
    assert SECRET.encode() not in bytes_of("run.tape")


def test_no_secret_reaches_the_tape_from_a_cell_or_a_checked_file(job):
    cell = f"token = '{SECRET}'\n{NAP}\n"
    job(
        f"file.write_text(MODEL + {cell!r}); import linecache, model; {START}; model.work(); "
        f"linecache.cache['<cell>'] = (0, None, {cell.splitlines(True)}, '<cell>'); "
        f"exec(compile({cell!r}, '<cell>', 'exec')); tapeline.stop()"
    )
    data = bytes_of("run.tape")
    assert data.count(f"token = '***'\n{NAP}\n".encode()) == 2
    assert SECRET.encode() not in data


def test_an_older_tapes_secret_is_masked_in_every_answer(script):
    record(script(f"import time\n{NAP}; harmless = 'made-up-secret'"))
    (file,) = Path("run.tape").glob("*.tapeline")
    file.write_bytes(file.read_bytes().replace(b"harmless", b"password"))
    assert b"password = 'made-up-secret'" in file.read_bytes()
    for arguments in (["lines"], ["top", "--by", "line"], ["top", "--by", "function"]):
        assert "password = '***'" in verb(*arguments, "run.tape", "--json").stdout
    assert "'***'" in verb("lines", "run.tape").stdout


def test_an_imported_traces_source_is_masked():
    call = {"ph": "X", "cat": "fee", "name": "f (/a.py:1)", "pid": 1, "tid": 1, "ts": 0, "dur": 9}
    files = {"/a.py": [f"def f(key='{SECRET}'): pass\n", 1]}
    document = {"viztracer_metadata": {}, "file_info": {"files": files}, "traceEvents": [call]}
    Path("viz.json").write_text(json.dumps(document))
    assert shown(tapeline.load("viz.json"), "a.py", 1) == "def f(key='***'): pass"


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_line_profile_shows_masked_text_that_ran(script, is_edited):
    script(f"def work():\n    token = '{SECRET}'\n    return 1\n", "model.py")
    program = f"""
        import pathlib, model, tapeline
        file = pathlib.Path("model.py")
        file.write_text(file.read_text().replace("1", "2" if {is_edited} else "1"))
        with tapeline.LineProfile() as profile:
            model.work()
        print(repr(*(one.source for one in profile.dump_stats() if one.name == "work")))
    """
    done = execute(sys.executable, script(program))
    expected = "" if is_edited else "def work():\n    token = '***'\n    return 1\n"
    assert done.stdout.strip() == repr(expected)
    assert ("model.py is not the text that ran" in done.stderr) == is_edited


# A line's mark says that it has a cost (!), or is shown for another's (+).
OUTLINED = """\
import torch
HOST = "internal"  # a remark
class Net:  #+
    limit = 3
    @cached  #+
    def forward(self, x):  #+
        # a remark  #+
        def unused():
            return 1
        return x @ x  #!
    def other(self):
        return 2
def defined_slowly(x=load()):  #!
    return 3
def outer():  #+
    y = 4  #+
    def inner():  #+
        return 5  #!
for step in range(3):  #+
    name = "a"
    train(  #!
        step)  #+
"""


def test_a_page_gets_only_the_functions_that_had_a_cost():
    lines = dict(enumerate(OUTLINED.split("\n"), 1))
    costly = [number for number, line in lines.items() if line.endswith("#!")]
    found = {
        number: line
        for first, text in excerpts_of("\n".join(lines.values()), costly)
        for number, line in enumerate(text.split("\n"), first)
    }
    assert found == {n: line for n, line in lines.items() if line.endswith(("#!", "#+"))}


def test_text_that_does_not_parse_gives_its_costly_lines():
    assert excerpts_of("a = 1\nb ?= 2\nc = 3", [2, 9]) == [(2, "b ?= 2")]


def test_no_collection_runs_while_other_threads_frames_are_read(script):
    """On Python 3.11, one that lets go of the GIL there hangs or crashes as a thread ends."""
    program = script("""
        import faulthandler, gc, threading, time
        from tapeline.record.source_check import running_codes
        faulthandler.dump_traceback_later(60, exit=True)
        gc.callbacks.append(lambda *_: time.sleep(0.0005))
        gc.set_threshold(1)
        for _ in range(20):
            threads = [threading.Thread(target=time.sleep, args=[0.002 * n]) for n in range(1, 9)]
            for thread in threads:
                thread.start()
            running_codes()
        print(gc.isenabled())
    """)
    assert execute(sys.executable, program).stdout == "True\n"
