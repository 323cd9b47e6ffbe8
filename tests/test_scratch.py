"""Temporary tapes and half-written exports go when their owner has ended, and no sooner."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import cli, execute, wait_until

import tapeline
from tapeline import scratch

# Each prints its folder, and waits for its input to end.
TAPE = """
    import os, sys, tapeline
    with tapeline.profile() as recording:
        tapeline.mark("kept")
    os.closerange(3, 1000)
"""
WAIT = "print(recording.path, flush=True); sys.stdin.read()"
EXPORT = """
    import pathlib, sys
    from tapeline.writing import whole_or_not_at_all
    with whole_or_not_at_all(pathlib.Path("out/run.json"), False) as partial:
        partial.write_text("half")
        print(partial, flush=True); sys.stdin.read()
"""
NO_LOCKS = "    import sys; sys.modules['fcntl'] = None"
CONTAINER = ("unshare", "-rpf", "--mount-proc", "--kill-child")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    (tmp_path / "out").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))


def started(program, *before):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([*before, sys.executable, program], **pipes)


def left():
    return os.listdir("tmp") + os.listdir("out")


def left_after_a_command():
    cli("--version")
    return left()


def need(*command):
    if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot make namespaces or mounts")


@pytest.mark.parametrize("text", [f"{TAPE}    {WAIT}", EXPORT], ids=["tape", "export"])
@pytest.mark.parametrize("setting", ["", "no locks", "container"])
def test_what_a_killed_owner_left_goes_at_the_next_command(script, text, setting):
    before = CONTAINER if setting == "container" else ()
    need(*before, "true")
    with started(script(NO_LOCKS * (setting == "no locks") + text), *before) as owner:
        path = owner.stdout.readline().strip()
        assert left_after_a_command()
        assert os.path.exists(path)
        owner.send_signal(signal.SIGKILL)
        assert owner.stdout.read() == ""
        # Not yet waited for, as under a parent that is busy.
        wait_until(lambda: not left_after_a_command())


@pytest.mark.parametrize(
    ("first", "variables"),
    [("tapeline.start('run.tape')", {}), ("pass", {"TAPELINE_TRACE": "run.tape"})],
    ids=["own path", "environment"],
)
def test_any_recording_removes_what_a_killed_owner_left(script, first, variables):
    with started(script(f"{TAPE}    {WAIT}")) as owner:
        owner.stdout.readline()
        owner.kill()
    assert left()
    later = "os.environ['TMPDIR'] = os.path.abspath('out'); print(tempfile.gettempdir())"
    program = f"import os, tapeline, tempfile; {first}; {later}"
    done = execute(sys.executable, "-c", program, env=variables)
    assert (done.stdout, done.stderr) == (os.path.abspath("out") + "\n", "")
    assert left() == []


def test_a_sweep_that_fails_does_not_stop_a_recording(monkeypatch, capsys):
    monkeypatch.setattr(scratch, "sweep", mock.Mock(side_effect=RecursionError))
    with tapeline.profile("run.tape"):
        assert tapeline.is_recording()
    assert "Could not remove what ended processes left" in capsys.readouterr().err


def test_an_export_removes_what_one_with_another_temporary_folder_left_beside_it(script):
    with started(script(EXPORT)) as owner:
        owner.stdout.readline()
        owner.kill()
    execute(sys.executable, "program.py", input="", env={"TMPDIR": os.getcwd()})
    assert os.listdir("out") == ["run.json"]


FORKING = """
    if os.fork() == 0:
        print(recording.path, flush=True); sys.stdin.read()
        print(recording.trace.sql("select name from marks").fetchall())
"""


@pytest.mark.parametrize("first", ["", NO_LOCKS])
def test_a_forked_child_keeps_its_parents_tape_and_removes_it(script, first):
    with started(script(first + TAPE + FORKING)) as parent:
        parent.stdout.readline()
        assert parent.wait() == 0
        assert left_after_a_command()
        parent.stdin.close()
        assert parent.stdout.read() == "[('kept',)]\n"
    assert left() == []


def test_on_overlayfs_a_live_owner_keeps_its_tape(script):
    for name in ("lower", "upper", "work"):
        os.mkdir(name)
    mount = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none tmp"
    need("unshare", "-rm", "sh", "-c", mount)
    script(f"""{TAPE}    import subprocess
    for before in ((), {CONTAINER}):
        subprocess.run([*before, sys.executable, "-m", "tapeline", "--version"], stdout=-3)
    print(recording.trace.sql("select name from marks").fetchall(), flush=True)
    os._exit(0)""")
    steps = f"{mount}; {sys.executable} program.py; {sys.executable} -m tapeline -h >&2; ls -A tmp"
    assert execute("unshare", "-rm", "sh", "-c", steps).stdout == "[('kept',)]\n"


def test_multiprocessing_leaves_nothing(script):
    program = script("""
        import weakref; weakref.finalize(weakref, id, 0)
        import multiprocessing, time, tapeline
        def work():
            with tapeline.profile():
                pass
        context = multiprocessing.get_context("fork")
        child = context.Process(target=work)
        child.start()
        child.join()
        with tapeline.profile():
            context.Process(target=time.sleep, args=[600], daemon=True).start()
    """)
    for text in (Path(program).read_text(), Path(program).read_text().partition("\n")[2]):
        assert execute(sys.executable, script(text)).stderr == ""
        assert left() == []


def test_a_temporary_tape_keeps_no_descriptor(script):
    program = script("""
        import os, tapeline
        before = os.listdir("/dev/fd")
        with tapeline.profile():
            pass
        print(os.listdir("/dev/fd") == before)
    """)
    assert execute(sys.executable, program).stdout == "True\n"


def test_another_hosts_folder_stays_unless_its_lock_would_show(script):
    with started(script(f"{NO_LOCKS}{TAPE}    {WAIT}")) as owner:
        (claim,) = Path(owner.stdout.readline().strip()).parent.glob("*.claim")
        owner.kill()
    claim.rename(claim.with_name("0" * 16 + claim.name[16:]))
    assert left_after_a_command()


def test_copies_and_other_folders_stay(script):
    with started(script(f"{TAPE}    {WAIT}")) as owner:
        folder = Path(owner.stdout.readline().strip()).parent
        owner.kill()
    shutil.copytree(folder, "tmp/tapeline-my_copy.tape")
    shutil.copytree(folder, f"out/{folder.name}")
    script("mine", "tmp/tapeline-abcd1234.tape/notes.txt")
    os.symlink(os.path.abspath(f"out/{folder.name}"), "tmp/.tapeline-abcd1234.partial")
    expected = {*left(), "run.json"}
    execute(sys.executable, script(EXPORT), input="")
    assert not folder.exists()
    assert set(left()) == expected
