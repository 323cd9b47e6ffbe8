"""An export or a report harms neither the trace that it reads nor the privacy of a file."""

import json
import os
import stat
import threading
from pathlib import Path

import pytest
from support import refusal, value, verb

import tapeline
from tapeline.compat import _files

TRACE = json.dumps([{"ph": "X", "name": "a", "pid": 1, "tid": 1, "ts": 1, "dur": 9}])


@pytest.fixture
def trace(script):
    return script(TRACE, "traces/a.json")


@pytest.mark.parametrize("source", ["traces", "traces/a.json", "link.json"])
@pytest.mark.parametrize("output", ["traces/a.json", "alias/a.json", "new/../traces/a.json"])
def test_the_trace_is_never_replaced(trace, source, output):
    os.symlink("traces", "alias")
    os.symlink(trace, "link.json")
    assert "is being read" in refusal("export", source, "-o", output, "--force")
    with pytest.raises(tapeline.Error, match="is being read"):
        tapeline.load(source).export(output, force=True)
    assert Path(trace).read_text() == TRACE


def test_a_report_replaces_neither_of_its_traces(trace, script):
    page = script(TRACE, "odd.html")
    for traces in ([page], [trace, "--against", page]):
        assert "is being read" in refusal("report", *traces, "-o", page, "--force")
    assert Path(page).read_text() == TRACE


def test_only_what_will_not_be_read_goes_into_a_traces_folder(trace):
    for name in ("all.json", "all.JSON.gz"):
        assert "outside that folder" in refusal("export", "traces", "-o", f"traces/{name}")
    for name in ("all.folded", "all.pftrace", "all.parquet", "below/all.json"):
        verb("export", "traces", "-o", f"traces/{name}")
    verb("report", "traces", "-o", "traces/all.html")
    assert value(tapeline.load("traces"), "select count(*) from spans") == 1


def test_json_may_go_into_a_tape_and_not_beside_the_tapes_of_hosts():
    with tapeline.profile("job/host/run.tape"), tapeline.span("work"):
        pass
    assert "outside that folder" in refusal("export", "job", "-o", "job/all.json")
    verb("export", "job/host/run.tape", "-o", "job/host/run.tape/all.json")
    assert verb("top", "job/host/run.tape").stderr == ""


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
@pytest.mark.parametrize("name", ["a.json.gz", "a.parquet", "a.html", "torch.json"])
def test_a_replaced_file_keeps_its_mode_and_owners(trace, script, name, mode):
    os.chmod(script("old", name), mode)
    if os.geteuid() == 0:
        os.chown(name, 12, 34)
    before = os.stat(name)
    if name == "torch.json":
        _files.write(name, [b"new"])
    else:
        verb("report" if name == "a.html" else "export", trace, "-o", name, "--force")
    after = os.stat(name)
    assert Path(name).read_bytes() != b"old"
    assert stat.S_IMODE(after.st_mode) == mode
    assert (after.st_uid, after.st_gid) == (before.st_uid, before.st_gid)


def test_a_profiles_export_is_whole_or_leaves_what_was_there(script):
    def failing():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _files.write(script("old", "a.json"), failing())
    assert {file.name: file.read_text() for file in Path().iterdir()} == {"a.json": "old"}


def test_a_profiles_export_goes_through_a_link_or_a_pipe(script):
    os.symlink(script("old", "real.json"), "link.json")
    _files.write("link.json", [b"new"])
    assert Path("real.json").read_text() == "new"
    os.mkfifo("pipe")
    threading.Thread(target=_files.write, args=("pipe", [b"new"])).start()
    assert Path("pipe").read_text() == "new"
    assert Path("pipe").is_fifo()
