"""Recording to a .json path: Chrome JSON that grows while the program runs."""

import json
import os
import random
import signal
import stat
import subprocess
import sys
from pathlib import Path

import mounts
import numpy as np
import pytest
from stream_support import (
    assert_as_the_tape,
    events_in,
    keeping_the_tape,
    phases_of,
    wait_for_writer,
)
from support import (
    TAPELINE,
    cli,
    cli_json,
    codes,
    column,
    driven,
    execute,
    numbers_in,
    perfetto,
    refusal,
    rows,
    value,
    verb,
    wait_until,
)

import tapeline
from tapeline.scratch import owners
from tapeline.writers.stream.file import GrowingFile
from tapeline.writers.stream.lane import NO_RECORDS, NO_SLOTS, Lane

TRACED = {"TAPELINE_TRACE": "t.json"}
SMALL = """
    import tapeline
    with tapeline.span("work", n=3):
        tapeline.mark("here")
    print("done")
"""


def traced_job(**options):
    return driven(launcher=[sys.executable], env={**os.environ, **TRACED}, **options)


def writer_pid(folder="."):
    (claim,) = Path(folder).glob(".tapeline-*/*.claim")
    return owners.pid_of(claim.name)


@pytest.mark.parametrize("way", ["variable", "run", "profile"])
def test_a_clean_exit_leaves_valid_json_and_nothing_else(way, script):
    program = script(SMALL)
    if way == "variable":
        done = execute(sys.executable, program, env=TRACED)
    elif way == "run":
        done = cli("run", "-q", "-o", "t.json", program)
    else:
        start = f"import tapeline; tapeline.start('t.json'); import {program[:-3]}"
        done = execute(sys.executable, "-Bc", start)
    assert (done.stdout, done.stderr) == ("done\n", "")
    document = json.loads(Path("t.json").read_text())
    names = [event["name"] for event in document["traceEvents"]]
    assert (names[0], names[-1], document["displayTimeUnit"]) == ("TRACE_START", "TRACE_END", "ms")
    assert phases_of("TRACE_START") == phases_of("TRACE_END") == phases_of("here") == ["i"]
    trace = tapeline.load("t.json")
    assert rows(trace, "select args, line from spans where name = 'work'") == [('{"n":3}', 2)]
    assert codes(trace) == []
    assert stat.S_IMODE(os.stat("t.json").st_mode) == 0o600
    wait_for_writer()
    assert sorted(os.listdir()) == [program, "t.json"]


def test_run_prints_the_files_summary_and_keeps_the_exit_status(script):
    done = cli("run", "-o", "T.JSON", script(SMALL + "    raise SystemExit(7)"), status=7)
    assert done.stderr.strip() == verb("summary", "T.JSON").stdout.strip()
    assert phases_of("TRACE_END", "T.JSON") == ["i"]


def test_a_recording_in_the_program_has_its_trace_during_and_after():
    with tapeline.profile("t.json") as recording:
        with tapeline.span("first"):
            pass
        assert "first" in column(recording.trace, "select name from spans")
    assert recording.path == os.path.abspath("t.json")
    assert "first" in column(recording.trace, "select name from spans")
    with tapeline.profile("t.json", force=True), tapeline.span("second"):
        pass
    assert (phases_of("first"), len(phases_of("second")) > 0) == ([], True)


def test_it_grows_and_shows_what_is_open(shared):
    with traced_job() as job:
        job.ask("!tapeline.push('outer'); items(3)")
        wait_until(lambda: phases_of("outer") == ["B"])
        assert phases_of("item 2")
        Path("copy.json").write_bytes(Path("t.json").read_bytes())
        assert "outer" in verb("where", "t.json").stdout
        job.ask("tapeline.pop()")
        wait_until(lambda: phases_of("outer") == ["B", "E"])
    query = "select dur, depth from slice where name in ('outer', 'item 2') order by ts"
    outer, item = perfetto(shared, "copy.json", query)[0]
    assert (outer, item["depth"]) == ({"dur": -1, "depth": 0}, 1)


@pytest.mark.parametrize("with_writer", [False, True])
def test_after_kill_9_it_opens_in_perfetto_and_here(with_writer, shared):
    with traced_job(start_new_session=True) as job:
        job.ask("!tapeline.push('outer')")
        wait_until(lambda: phases_of("outer"))
        # At a pace that the writer can keep, or a busy machine leaves it minutes of work.
        endless = "[(items(50), __import__('time').sleep(0.001)) for _ in range(10**7)]"
        print(endless, file=job.stdin, flush=True)
        wait_until(lambda: os.path.getsize("t.json") > 2_000_000)
        if with_writer:
            os.kill(writer_pid(), signal.SIGKILL)
        os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: tapeline.scratch.sweep(".") or not list(Path().glob(".tapeline-*")))
    assert not phases_of("TRACE_END")
    trace = tapeline.load("t.json")
    numbers = numbers_in(trace)
    assert numbers == list(range(len(numbers)))
    assert len(numbers) > 5000
    assert ("cut_short" if with_writer else "died") in codes(trace)
    assert value(trace, "select finished from spans where name = 'outer'") is False
    counted = "select count(*) n from slice where name glob 'item *' and depth = 1"
    assert perfetto(shared, "t.json", counted) == [[{"n": len(numbers)}]]


def test_threads_and_children_never_tear_it(script, shared):
    program = script("""
        import multiprocessing, subprocess, sys, threading, tapeline
        def work(name):
            for _ in range(5000):
                with tapeline.span(name + ' "quoted" ,\\n{'):
                    pass
        if __name__ == "__main__" and sys.argv[1:]:
            work("started")
        elif __name__ == "__main__":
            others = [
                multiprocessing.get_context(way).Process(target=work, args=[way])
                for way in ("fork", "spawn")
            ]
            others += [threading.Thread(target=work, args=[f"thread {n}"]) for n in range(4)]
            for other in others:
                other.start()
            subprocess.run([sys.executable, __file__, "child"])
            for other in others:
                other.join()
    """)
    job = subprocess.Popen([sys.executable, program], env={**os.environ, **TRACED})
    while job.poll() is None:
        data = Path("t.json").read_bytes() if os.path.exists("t.json") else b""
        if data.startswith(b"[") and not data.endswith(b"}\n"):
            json.loads(data + b"]")
    assert job.returncode == 0
    query = "select count(*) from spans where name like '%quoted%' group by name"
    assert column(tapeline.load("t.json"), query) == [5000] * 7
    query = "select count(*) n from slice where name glob '*quoted*'"
    assert perfetto(shared, "t.json", query) == [[{"n": 35_000}]]


def test_a_spawned_child_has_its_scripts_name_and_a_command_its_lines(script):
    program = script("""
        import multiprocessing, time
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[0.5])
            child.start()
            child.join()
    """)
    with keeping_the_tape():
        cli("run", "-q", "-o", "t.json", program)
    assert column(assert_as_the_tape(), "select name from processes") == [program] * 2
    cli("run", "-q", "-o", "c.json", "-c", "import tapeline\nwith tapeline.span('a'): pass")
    assert value(tapeline.load("c.json"), "select line from spans where name = 'a'") == 2


def test_a_write_that_is_cut_at_any_page_leaves_whole_events():
    chance, sizes = random.Random(1), []
    Path("t.json").touch()
    file = GrowingFile("t.json")
    file.begin(b'{"traceEvents":[', b',\n{"n":""}')
    for _ in range(40):
        batch = [chance.randrange(4080) >> chance.randrange(6) for _ in range(chance.randrange(30))]
        file.add(b"".join(b',\n{"n":"%b"}' % (b"x" * size) for size in batch))
        file.flush()
        sizes += batch
    data = Path("t.json").read_bytes()
    for end in range(4096, len(data), 4096):
        assert json.loads(data[:end] + b"]")
    file.add(b',\n{"n":"%b"},\n{"n":""}' % (b"x" * 10_000))
    file.ending = b"]}"
    file.flush()
    assert [len(event["n"]) for event in events_in()] == [0, *sizes, 10_000, 0]


@pytest.mark.parametrize("is_seen_open", [False, True])
def test_a_span_whose_slot_a_kill_left_taken_is_shown_once(is_seen_open):
    record, slot = np.zeros(1, NO_RECORDS.dtype), np.zeros(1, NO_SLOTS.dtype)
    record["start"] = slot["start"] = record["duration"] = 5
    lane, no_pauses = Lane(), np.zeros(0, np.int64)
    assert len(lane.changes(record, slot[:is_seen_open], no_pauses, None).whole) == 1
    assert not any(map(len, lane.changes(NO_RECORDS, slot, no_pauses, until=20)))


def test_training_gives_the_answers_of_its_tape(torch, script, shared):
    program = script("""
        import time, torch, tapeline
        from torch import nn
        class Data(torch.utils.data.Dataset):
            __len__ = lambda self: 48
            def __getitem__(self, index):
                time.sleep(0.01)
                return torch.ones(16)
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for batch in torch.utils.data.DataLoader(Data(), 4, num_workers=2):
            loss = model(batch).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            tapeline.counter("loss", loss)
        with torch.no_grad(), tapeline.span("evaluate", split="test"):
            model.eval()(torch.ones(8, 16))
    """)
    with keeping_the_tape():
        cli("run", "-q", "-o", "t.json", program)
    trace = assert_as_the_tape()
    assert value(trace, "select count(*) from steps") == 12
    assert value(trace, "select count(*) from spans where phase = 'backward' and module = '0'")
    mine, theirs = (cli_json("summary", path) for path in ("t.json", "kept.tape"))
    for summary in (mine, theirs):
        summary["findings"] = [(one["code"], one["line"]) for one in summary["findings"]]
    assert mine["findings"] == theirs["findings"]
    assert [one["kind"] for one in mine["stages"]] == [one["kind"] for one in theirs["stages"]]
    (found,) = perfetto(shared, "t.json", "select depth, name from slice where name glob 'aten::*'")
    nested = (
        "select name from spans where name like 'aten::%' and parent_id is not null order by all"
    )
    assert sorted(one["name"] for one in found if one["depth"]) == column(trace, nested)


def test_spans_that_overlap_are_not_nested_though_they_began_alone(script, shared):
    program = script("""
        import asyncio, pathlib, time, tapeline
        def wait_until_shown(name):
            while name not in pathlib.Path("t.json").read_text():
                time.sleep(0.01)
        async def request(name, seconds):
            with tapeline.span(name + " request"):
                wait_until_shown(name + " request")
                await asyncio.sleep(seconds)
                with tapeline.span(name + " reply"):
                    pass
        async def main():
            await asyncio.gather(request("one", 0.01), request("two", 0.3), request("three", 0.1))
        asyncio.run(main())
    """)
    with keeping_the_tape():
        cli("run", "-q", "-o", "t.json", program)
    trace = assert_as_the_tape()
    assert phases_of("one request") == phases_of("two request") == ["b", "e"]
    query = "select name, dur from slice where name glob '* request' and depth = 0 order by ts"
    expected = "select name, dur_ns from spans where name like '% request' order by start_ns"
    (found,) = perfetto(shared, "t.json", query)
    assert [one["name"] for one in found] == [name for name, _ in rows(trace, expected)]
    assert [one["dur"] for one in found] == pytest.approx(
        [ns for _, ns in rows(trace, expected)], abs=2
    )


def test_pauses_and_chosen_steps_are_as_in_a_tape(script):
    with keeping_the_tape(), driven("--paused", "-o", "t.json") as job:
        job.ask("items(5)")
        verb("resume", "t.json")
        job.ask("!tapeline.push('cut'); items(5)")
        verb("pause", "t.json")
        wait_until(lambda: phases_of("cut") in (["X"], ["B", "E"]))
        job.ask("items(5)")
        verb("resume", "t.json")
        job.ask("items(5)")
    assert numbers_in(assert_as_the_tape()) == [*range(5, 10), *range(15, 20)]
    assert "has ended" in refusal("pause", "t.json")

    program = script("import tapeline\nfor _ in range(9):\n    tapeline.mark('a'); tapeline.step()")
    cli("run", "-q", "--force", "--steps", "4:7", "-o", "t.json", program)
    assert column(tapeline.load("t.json"), "select step from steps order by all") == [4, 5, 6]


def test_the_ranks_of_a_job_share_the_file(script):
    program = script("""
        import os, time, tapeline
        open(os.environ["RANK"], "w").close()
        with tapeline.span("work"):
            while not all(map(os.path.exists, "012")):
                time.sleep(0.01)
    """)
    variables = {**os.environ, **TRACED, "WORLD_SIZE": "3"}
    ranks = [
        subprocess.Popen([sys.executable, program], env={**variables, "RANK": rank})
        for rank in "012"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert phases_of("TRACE_START") == phases_of("TRACE_END") == ["i"]
    query = "select rank from spans s join processes using (process) where s.name = 'work'"
    assert sorted(column(tapeline.load("t.json"), query)) == [0, 1, 2]


def test_it_is_valid_at_the_exit_and_again_after_a_child_that_lives_on(script):
    program = script("""
        import os, time, tapeline
        if not os.fork():
            os.close(1); os.close(2)
            while not os.path.exists("go"):
                time.sleep(0.01)
            tapeline.mark("late")
        else:
            time.sleep(0.2)
    """)
    try:
        execute(sys.executable, program, env=TRACED)
        assert json.loads(Path("t.json").read_text())["traceEvents"][-1]["name"] == "TRACE_END"
    finally:
        Path("go").touch()
    wait_for_writer()
    assert (phases_of("late"), events_in()[-1]["name"]) == (["i"], "TRACE_END")


def test_the_program_has_no_child_and_no_library_that_it_did_not_ask_for(script):
    program = script("""
        import os, sys, tapeline
        try:
            os.wait()
        except ChildProcessError:
            print(sorted({"numpy", "orjson"} & set(sys.modules)))
    """)
    assert execute(sys.executable, program, env=TRACED).stdout == "[]\n"


def test_an_exec_and_a_recording_of_the_programs_own_lose_nothing(script):
    program = script("""
        import os, sys, time, tapeline
        tapeline.mark(sys.argv[-1])
        if not sys.argv[1:]:
            with tapeline.profile():
                time.sleep(0.3)
            tapeline.mark("resumed")
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """)
    assert execute(sys.executable, program, env=TRACED).stderr == ""
    wait_for_writer()
    marks = column(tapeline.load("t.json"), "select name from marks order by time_ns")
    assert (marks, phases_of("TRACE_END")) == ([program, "resumed", "again"], ["i"])


MANY = """
    import time, tapeline
    with tapeline.span("outer"):
        for number in range(100_000):
            with tapeline.span(f"item {number}"):
                pass
            if number % 1000 == 0 and tapeline.is_recording():
                time.sleep(0.05)
        while tapeline.is_recording():
            time.sleep(0.01)
"""


def assert_ends_early(path, code, said):
    document = json.loads(Path(path).read_text())
    assert document["tapelineEndedEarly"] in said
    assert said.count("\n") == 1
    trace = tapeline.load(path)
    assert codes(trace) == [code]
    assert numbers_in(trace) == list(range(len(numbers_in(trace))))
    assert value(trace, "select finished from spans where name = 'outer'") is False


def test_at_its_size_it_ends_as_valid_json_and_says_why(script, shared):
    done = cli("run", "-q", "--max-size", "1MB", "-o", "t.json", script(MANY))
    assert 700_000 < os.path.getsize("t.json") <= 1_000_000
    assert_ends_early("t.json", "size_limit", done.stderr)
    assert perfetto(shared, "t.json", "select count(*) n from slice where dur < 0") == [[{"n": 0}]]


def test_by_default_it_takes_a_tenth_of_the_disk(script, mount):
    path = Path(mount(mounts.small_disk("128m")), "t.json")
    done = execute(sys.executable, script(MANY), env={"TAPELINE_TRACE": str(path)})
    assert 1_000_000 < path.stat().st_size <= (128 << 20) // 10
    assert "--max-size unlimited" in done.stderr
    assert_ends_early(path, "size_limit", done.stderr)


def test_a_writer_that_the_tape_overtakes_ends_the_file_and_leaves_no_hole(mount):
    path = Path(mount(mounts.small_disk("64m")), "t.json")
    with driven("-o", path) as job:
        job.ask("!tapeline.push('outer'); items(100)")
        wait_until(lambda: phases_of("outer", path))
        os.kill(writer := writer_pid(path.parent), signal.SIGSTOP)
        job.ask("items(100_000)")
        os.kill(writer, signal.SIGCONT)
    assert "fell too far behind" in job.errors
    assert_ends_early(path, "write_failed", job.errors)
    assert len(numbers_in(tapeline.load(path))) == 100


def test_a_disk_that_fills_leaves_valid_json(script, mount):
    path = Path(mount(mounts.small_disk("24m")), "t.json")
    program = script(
        MANY.replace("100_000", "200_000").replace("{number}", "0").replace("0.05", "0.01")
    )
    done = cli("run", "-q", "--max-size", "unlimited", "-o", path, program)
    assert "ends early" in done.stderr
    assert json.loads(path.read_text())["tapelineEndedEarly"] in done.stderr


def test_the_program_outlives_its_writer_and_says_so():
    with traced_job() as job:
        os.kill(writer_pid(), signal.SIGKILL)
        assert job.ask("items(10)") == 9
    assert job.returncode == 0
    assert "The process that wrote it was killed" in job.errors


def test_a_path_that_cannot_be_opened_is_raised_for_json_only(script):
    program = script(SMALL)
    os.mkdir("folder.json")
    for path, reason in (("missing/t.json", "No such file"), ("folder.json", "Is a directory")):
        message = f"Can't open trace file {path}: {reason}"
        done = execute(sys.executable, program, env={"TAPELINE_TRACE": path}, status=1)
        assert (done.stdout, message in done.stderr.splitlines()[-1]) == ("", True)
        assert message in refusal("run", "-o", path, program)
        with pytest.raises(tapeline.Error, match=message):
            tapeline.start(path)
    done = execute(sys.executable, program, env={"TAPELINE_TRACE": "/proc/t.tape"})
    assert (done.stdout, "Can't open trace file /proc/t.tape" in done.stderr) == ("done\n", True)


def test_an_existing_file_is_replaced_only_when_asked(script):
    program = script(SMALL)
    Path("t.json").write_text("mine")
    assert "--force" in refusal("run", "-o", "t.json", program)
    assert "only a tape" in refusal("run", "--append", "-o", "t.json", program)
    assert "not recording" in execute(sys.executable, program, env=TRACED).stderr
    assert Path("t.json").read_text() == "mine"
    with driven("--force", "-o", "t.json"):
        assert "A running job" in refusal("run", "--force", "-o", "t.json", program)
        assert "being read" in refusal("export", "t.json", "-o", "t.json", "--force")
        execute(TAPELINE, "run", "-q", "--append", "-o", "t.json", program)
    assert phases_of("here") == ["i"]


@pytest.mark.parametrize(
    "options",
    [("--ring", "8MB"), ("--lines",), ("--engine", "kineto"), ("-o", "t.json.gz")],
    ids=str,
)
def test_what_a_growing_file_cannot_do_is_refused(options, script):
    assert ".tape" in refusal("run", "-o", "t.json", *options, script(SMALL))
    assert os.listdir() == ["program.py"]


def test_a_tape_with_such_a_name_still_opens():
    with tapeline.profile("run.tape"), tapeline.span("work"):
        pass
    os.rename("run.tape", "t.json")
    assert "work" in column(tapeline.load("t.json"), "select name from spans")
