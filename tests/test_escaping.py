"""No output passes on a control or a mark of direction from a name, a path or a source file."""

import gzip
import json
import os
import re
from pathlib import Path

import pytest
from browser_support import VIEWS, Visit, chromium
from support import cli, column, verb

import tapeline
from tapeline import progress
from tapeline.cli.output import showing_progress

NAME = "a\x1b[2J\x7f\x9b\u202e\u2066\u061cz"
SHOWN = r"a\x1b[2J\x7f\x9b\u202e\u2066\u061cz"
RAW = re.compile("[\x1b\x7f\x9b\u202e\u2066\u061c]")
PROGRAM = f"""
import os, threading, torch, tapeline
NAME = {NAME!r}
threading.current_thread().name = NAME
model = torch.nn.Sequential()
model.add_module(NAME, type(NAME, (torch.nn.Linear,), {{}})(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    with tapeline.span(NAME, **{{NAME: NAME}}):
        model(torch.ones(64, 64)).sum().backward()  # {NAME}
    optimizer.step()
    tapeline.mark(NAME, text=NAME)
    tapeline.counter(NAME, 1)
tapeline.push(NAME)
os._exit(0)
"""


@pytest.fixture(scope="module")
def tape(torch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("escaping")
    (folder / f"{NAME}.py").write_text(PROGRAM)
    said = cli("run", f"{NAME}.py", cwd=folder).stderr
    assert SHOWN in said
    assert not RAW.search(said)
    (found,) = folder.glob("*.tape")
    return found


def printed(*arguments):
    done = verb(*arguments, status=None)
    return done.stdout + done.stderr


@pytest.mark.parametrize("as_json", [(), ("--json",)])
def test_every_verb(tape, as_json):
    commands = [(name, tape) for name in ("summary", "lines", "memory", "where", "ranks")]
    commands += [("top", tape, "--by", by) for by in ("op", "module", "line", "function", "thread")]
    commands += [("diff", tape, tape, "-n", 0), ("lines", tape, NAME + "?"), ("top", NAME)]
    commands += [("sql", tape, f'select name as "{NAME}", args, [name] from spans')]
    commands += [("sql", tape, "select name::int from marks"), ("sql", tape, NAME)]
    commands += [("export", tape, "-o", f"{NAME}.json"), ("report", tape)] * 2
    commands += [("pause", tape), ("top", tape, NAME), ("top", f"--{NAME}"), (f"--{NAME}",)]
    for command in commands:
        assert not RAW.search(printed(*command, *as_json)), command


def test_json_keeps_the_true_name(tape):
    found = json.loads(verb("sql", tape, "select name, args from marks", "--json").stdout)
    assert found[0] == {"name": NAME, "args": {"text": NAME}}


def test_exports(tape):
    trace = tapeline.load(tape)
    assert f";{SHOWN};" in trace.export("a.folded").read_text()
    assert not RAW.search(Path("a.folded").read_text())
    text = gzip.decompress(trace.export("a.json.gz").read_bytes()).decode()
    assert set(RAW.findall(text)) == {"\x7f"}  # which a terminal ignores
    assert column(tapeline.load("a.json.gz"), "select distinct name from marks") == [NAME]


def test_notices_progress_and_errors(script, tape, capsys, monkeypatch):
    said = cli("run", "-q", script("pass", f"{NAME}.py")).stderr
    assert f"recorded to {SHOWN}-" in said
    for is_terminal in ("0", "1"):
        with monkeypatch.context() as patch:
            patch.setenv("TTY_COMPATIBLE", is_terminal)
            patch.setenv("TERM", "xterm")
            patch.setenv("COLUMNS", "200")
            with showing_progress():
                patch.setattr("time.monotonic", lambda: 1e18)
                progress.announce(NAME, 0.25)
        drawn = capsys.readouterr().err
        assert (SHOWN in drawn and "25%" in drawn) if is_terminal == "1" else drawn == ""
    with pytest.raises(tapeline.Error, match=re.escape(SHOWN)):
        tapeline.load(NAME)
    assert SHOWN in repr(tapeline.load(tape))


def test_the_stand_ins_for_torchs_profiler(torch, script):
    from tapeline.compat import profiler

    file = os.path.abspath(script(f"def work(torch):\n    torch.ones(2)  # {NAME}", f"{NAME}.py"))
    exec(compile(Path(file).read_text(), file, "exec"), names := {})
    with profiler.profile(with_stack=True) as profile, profiler.record_function(NAME):
        names["work"](torch)
    profile.export_stacks("stacks.txt")
    profile.export_chrome_trace(f"{NAME}.json")
    with tapeline.LineProfile() as lines:
        names["work"](torch)
    texts = [profile.table(), profile.key_averages(group_by_stack_n=1).table()]
    texts += [str(profile.key_averages()), Path("stacks.txt").read_text(), str(lines.dump_stats())]
    assert all(SHOWN in text for text in texts)
    assert not RAW.search("".join(texts) + Path(f"{NAME}.json").read_text())
    assert NAME in [average.key for average in profile.key_averages()]


def test_the_page(tape):
    with chromium() as browser:
        visit = Visit(browser)
        page = visit.open(tapeline.load(tape).report("page.html"))
        page.evaluate("""() => {
            window.drawn = "";
            CanvasRenderingContext2D.prototype.fillText = (text) => { window.drawn += text; };
        }""")
        for view in VIEWS:
            visit.show(view)
            assert not RAW.search(page.evaluate("document.body.innerHTML + window.drawn")), view
        assert SHOWN in visit.show("Source")
        assert SHOWN in page.evaluate("window.drawn")
        assert visit.faults == []
