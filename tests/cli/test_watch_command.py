"""`tapeline watch` on a terminal, in a log, and for Prometheus."""

import contextlib
import io
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import urllib.parse
import urllib.request
from dataclasses import replace
from pathlib import Path

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ranks_support import Job
from rich.console import Console
from support import ROOT, TAPELINE, TESTS, cli, cli_json, driven, execute, refusal, verb, wait_until

import tapeline
from tapeline.analysis.problems import Problem
from tapeline.analysis.watch import Watcher
from tapeline.analysis.watch.rows import NOTHING_YET
from tapeline.cli import watch as command
from tapeline.render import metrics
from tapeline.render.watch import Screen, answer
from tapeline.units import duration

STEPS = "!for _ in range(20): items(1); tapeline.step()"
MANUAL = (ROOT / "docs" / "watch.md").read_text()


@contextlib.contextmanager
def started(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([str(word) for word in words], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def watching(*arguments, **options):
    return started(TAPELINE, "watch", "job.tape", "--interval", 0.1, *arguments, **options)


def line_with(text, stream):
    return next(line for line in stream if text in line)


@pytest.fixture(scope="module")
def status(torch, tmp_path_factory):
    """With something in every section."""
    folder = tmp_path_factory.mktemp("watch")
    cli(
        "run",
        "-q",
        "-o",
        "run.tape",
        TESTS / "data" / "collecting.py",
        cwd=folder,
    )
    found = Watcher(folder / "run.tape").status(at_once=True)
    ranks = Watcher(Path(Job(2).train(4).save(folder / "job"))).status(at_once=True).stretch.ranks
    main = found.members[0]
    pace = replace(main.pace, silent_ns=10**10, is_stalled=True)
    members = [replace(main, process=n, rank=n, state="live", pace=pace) for n in range(2)]
    return replace(
        found, state="live", members=members, stretch=replace(found.stretch, ranks=ranks)
    )


def test_a_log_waits_for_the_job_warns_of_a_stall_and_ends_with_it():
    with watching() as watcher:
        assert "Waiting for a recording at job.tape." in watcher.stdout.readline()
        with driven("-o", "job.tape") as program:
            program.ask(STEPS)
            assert "driven.py is running: 20 steps" in line_with("20 steps", watcher.stdout)
            assert "No step has ended for" in line_with("WARNING", watcher.stdout)
            program.ask(STEPS)
        rest = watcher.stdout.readlines()
        assert (watcher.wait(), watcher.stderr.read()) == (0, "")
    assert "driven.py has ended: 40 steps" in rest[-1]
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S[^\x1b]*\n", line) for line in rest)


def test_a_streamed_file_is_followed_to_its_end():
    with started(TAPELINE, "watch", "job.json", "--interval", 0.05) as watcher:
        watcher.stdout.readline()
        with driven("-o", "job.json") as program:
            program.ask(STEPS)
            assert "is running" in line_with("20 steps", watcher.stdout)
            program.ask(STEPS)
        rest = watcher.stdout.read()
        assert (watcher.wait(), watcher.stderr.read()) == (0, "")
    assert "has ended: 40 steps" in rest.splitlines()[-1]
    assert "Waiting" not in rest


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_json_is_a_line_for_each_refresh_and_it_ends_quietly(ending):
    with driven("-o", "job.tape") as program:
        program.ask(STEPS)
        with watching("--json") as watcher:
            for _ in range(2):
                assert json.loads(watcher.stdout.readline())["members"][0]["pace"]["count"] == 20
            if ending == "interrupt":
                watcher.send_signal(signal.SIGINT)
                assert watcher.wait() == 0
            watcher.stdout.close()
            assert watcher.stderr.read() == ""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_is_put_back_and_keeps_the_last_view(ending):
    ours, theirs = pty.openpty()
    with driven("-o", "job.tape") as program, open(ours, "rb", buffering=0) as terminal:
        program.ask(STEPS)
        with watching(stdout=theirs, env=os.environ | {"TERM": "xterm"}) as watcher:
            os.close(theirs)
            shown = b""
            while shown.count(b"20 steps") < 2:
                shown += terminal.read(4096)
            watcher.send_signal(ending)
            with contextlib.suppress(OSError):
                while more := terminal.read(4096):
                    shown += more
            assert (watcher.wait(), watcher.stderr.read()) == (0, "")
    on_screen, after = shown.split(b"\x1b[?1049l")
    assert b"\x1b[?1049h" in on_screen
    assert b"\x1b[?25h" in after  # the cursor
    assert b"20 steps" in after


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 12), (20, 5), (1, 1)])
def test_the_screen_fits_and_keeps_what_is_urgent(status, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(Screen(status, "job.tape"))
    shown = console.file.getvalue()
    assert 0 < len(shown.splitlines()) <= height
    assert ("No step has ended" in shown) == (height >= 5)
    assert ("gc_pause" in shown) == (height >= 12)
    assert all(word in shown for word in ("Lines", "Layers", "Memory", "Ranks")) == (height >= 24)


def test_a_job_that_has_ended_gets_one_line_or_one_view():
    with tapeline.profile("job.tape"):
        for _ in range(3):
            tapeline.step()
    assert len(verb("watch", "job.tape").stdout.splitlines()) == 1
    trace = tapeline.load("job.tape")
    assert cli_json("watch", "job.tape", "--once") == trace.watch().data
    assert verb("watch", "job.tape", "--once").stdout.rstrip() == str(trace.watch())
    assert "has no process 1. Choose from 0" in refusal("watch", "job.tape", "--process", 1)


def test_what_is_no_trace_is_refused(monkeypatch):
    assert "job.tape does not exist" in refusal("watch", "job.tape", "--once")
    monkeypatch.setattr(command, "PATIENCE_SECONDS", 0)
    assert "job.tape does not exist" in verb("watch", "job.tape", status=2).stderr
    os.mkdir("job.tape")
    assert "holds no recording" in refusal("watch", "job.tape", "--once")
    Path("job.tape/a.tapeline").write_text("something else")
    assert "was not written by tapeline" in refusal("watch", "job.tape")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((["--metrics", one], "Give HOST:PORT") for one in ("9400", ":9400", "localhost", "")),
        (["--metrics", "127.0.0.1:99999"], "Give HOST:PORT"),
        (["--metrics", "http://127.0.0.1:9400"], "Give HOST:PORT"),
        (["--metrics", "127.0.0.1:0", "--once"], "Leave out --once"),
        *((["--interval", one], "from 0.05 to 3,600") for one in ("0", "nan")),
    ],
)
def test_bad_options_are_refused(options, message):
    assert message in refusal("watch", "job.tape", *options)


def test_a_port_that_is_taken_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"at {address}: Address already in use" in refusal(
            "watch", "job.tape", "--metrics", address
        )


def test_the_json_has_the_keys_that_the_manual_lists(status):
    found = answer(status, "").data
    stretch, member = found["stretch"], found["members"][0]
    examples = {
        "watch": found,
        "watch.members": member,
        "watch.members.pace": member["pace"],
        "watch.stretch": stretch,
        **{f"watch.stretch.{key}": stretch[key][0] for key in ("recent_steps", "tensors")},
    }
    listed = dict(re.findall(r"^\| `(watch[^`]*)` \| .*? \| (.*) \|$", MANUAL, re.M))
    assert {name: re.findall(r"`(\w+)`", keys) for name, keys in listed.items()} == {
        name: list(example) for name, example in examples.items()
    }


def tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing")
    return name


def exposed(status):
    collector = metrics.Metrics()
    collector.status = status
    return prometheus_client.generate_latest(collector).decode()


def series_in(text):
    return [one for family in text_string_to_metric_families(text) for one in family.samples]


def every_metric(status):
    """Between them, these have all."""
    odd = 'a"\\\n\x1b' + "x" * 500
    lines = [replace(row, file=odd, line=1) for row in status.stretch.lines]
    calls = [replace(one, pace=replace(one.pace, unit="call")) for one in status.members]
    finding = replace(status.findings[0], cost_bytes=1)
    health = [Problem("died", 1, [], "")]
    stretch = replace(status.stretch, step=None, per_step=False, lines=lines)
    return status, replace(
        status, members=calls, stretch=stretch, findings=[finding], health=health
    )


def test_promtool_finds_no_fault(status):
    for one in (*every_metric(status), NOTHING_YET):
        done = execute(tool("promtool"), "check", "metrics", input=exposed(one))
        assert done.stdout + done.stderr == ""
        keys = [(one.name, *one.labels.items()) for one in series_in(exposed(one))]
        assert len(set(keys)) == len(keys)


def test_the_manual_lists_every_metric(status):
    names = re.findall(r"^# TYPE (\w+)", "".join(map(exposed, every_metric(status))), re.M)
    assert set(names) == set(re.findall(r"`(tapeline_\w+)`", MANUAL))


def test_the_number_of_series_does_not_grow_with_the_job(status):
    def series(ranks):
        main, stretch = status.members[0], status.stretch
        members = [replace(main, process=n, rank=n) for n in range(ranks)]
        members[-1] = replace(members[-1], state="died")
        stretch = replace(
            stretch,
            tensors=[replace(stretch.tensors[0], process=n) for n in range(ranks)],
            ranks=[replace(stretch.ranks[0], rank=n) for n in range(ranks)],
        )
        findings = [replace(status.findings[0], line=n) for n in range(ranks)]
        return series_in(
            exposed(replace(status, members=members, stretch=stretch, findings=findings))
        )

    assert len(series(5000)) == len(series(300)) < 3000
    assert [one.value for one in series(5000) if one.labels.get("rank") == "4999"][:1] == [0]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def test_a_real_prometheus_follows_a_job():
    prometheus = tool("prometheus")
    with (
        driven("-o", "job.tape") as program,
        watching("--metrics", "127.0.0.1:0", stdout=subprocess.DEVNULL) as watcher,
        open("prometheus.log", "w") as log,
    ):
        target = re.search(r"http://(\S+)/metrics", watcher.stderr.readline())[1]
        scraped = {"job_name": "train", "static_configs": [{"targets": [target]}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scraped]}
        Path("prometheus.yml").write_text(json.dumps(config))
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        with started(prometheus, *options, "--web.listen-address=127.0.0.1:0", stderr=log):
            wait_until(lambda: "ready to receive" in Path(log.name).read_text())
            server = re.search(r'"Listening on" .*address=(\S+)', Path(log.name).read_text())[1]

            def ask(query):
                said = fetch(f"http://{server}/api/v1/query?query={urllib.parse.quote(query)}")
                return [float(one["value"][1]) for one in json.loads(said)["data"]["result"]]

            program.ask("!import time")
            program.ask("!for _ in range(20): time.sleep(0.02); tapeline.step()")
            wait_until(lambda: ask("tapeline_steps_total") == [20])
            assert ask("tapeline_step_duration_seconds_count") == [19]
            assert 19 * 0.02 <= ask("tapeline_step_duration_seconds_sum")[0] < 30
            (alert,) = re.findall(r"expr: (.*)", MANUAL)
            wait_until(lambda: ask(alert) == [1])
            execute(tool("promtool"), "check", "metrics", input=fetch(f"http://{target}/metrics"))
            program.ask("os._exit(0)")
            wait_until(lambda: ask('tapeline_state{state="died"}') == [1])
            assert (ask(alert), ask("up"), watcher.poll()) == ([], [1], None)


def test_it_says_why_its_steps_are_shorter_than_the_pace(torch):
    x = torch.ones(1)
    with tapeline.profile("run.tape") as recording:
        for _ in range(12):
            for _ in range(2000):
                x + 1
            tapeline.step()
    view = recording.trace.watch()
    taken = duration(view.data["stretch"]["step"]["recording_ns"])
    assert f"less {taken} each for recording" in str(view)
