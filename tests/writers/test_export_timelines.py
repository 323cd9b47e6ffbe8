"""The real Perfetto must find the trace's own spans in both timeline formats."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
from export_support import gpu_trace, made, span
from support import perfetto, record, rows

from tapeline.cli.export import export as export_command
from tapeline.events import Frame, Label, Process, SpanFlag, Thread
from tapeline.schema.layout import Origin
from tapeline.writers import timeline
from tapeline.writers.timeline import ExportWarning

both_formats = pytest.mark.parametrize("name", ["out.json", "out.pftrace"])

SLICES = """
    select hex(s.name) as name, s.ts, s.dur, p.ts as parent_ts, p.dur as parent_dur
    from slice s left join slice p on p.id = s.parent_id where s.category != 'mark'"""
FLOWS = """
    select a.name as source, a.ts as source_ts, b.name as target, b.ts as target_ts
    from flow join slice a on a.id = slice_out join slice b on b.id = slice_in"""
TRACKS = """
    select s.name, pid, tid, process.name as process, thread.name as thread
    from slice s join thread_track t on t.id = track_id join thread using (utid)
        join process using (upid)"""


def ask(shared, file, *queries):
    answers = perfetto(shared, file, *queries)
    return [Counter(tuple(row.values()) for row in answer) for answer in answers]


def slices_of(trace, file):
    """A span that overlaps others is on a track of its own, and its children move up."""
    spans = rows(trace, "select name, start_ns, dur_ns, parent_id from spans order by id")
    overlaps = trace._run.events.spans.has(SpanFlag.OVERLAPS)
    expected = Counter()
    for row, (name, start, dur, parent) in enumerate(spans):
        # JSON states nesting by time alone, so what begins as its parent ends is beside it.
        while parent is not None and (
            overlaps[parent] or ("json" in file and sum(spans[parent][1:3]) == start)
        ):
            parent = spans[parent][3]
        outer = (None, None) if parent is None or overlaps[row] else spans[parent][1:3]
        expected[name.encode().hex().upper(), start, dur, *outer] += 1
    return expected


def flows_of(trace):
    """Perfetto draws each from the span that starts first."""
    query = """
        select a.name, a.start_ns, b.name, b.start_ns
        from flows join spans a on a.id = from_id join spans b on b.id = to_id"""
    return Counter(r if r[1] <= r[3] else r[2:] + r[:2] for r in rows(trace, query))


def test_training_with_workers_threads_and_coroutines(shared, script, torch):
    program = script("""
        import asyncio, threading, torch, tapeline

        async def request(number):
            with tapeline.span("request", number=number):
                await asyncio.sleep(0.002 * (number % 3))
                torch.ones(2) + 1

        async def serve():
            await asyncio.gather(*map(request, range(6)))

        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.multiprocessing.set_start_method("fork")
        for batch in torch.utils.data.DataLoader(torch.ones(12, 8), 3, num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
        server = threading.Thread(target=asyncio.run, args=[serve()], name="server")
        server.start()
        server.join()
    """)
    trace = record(program)
    assert trace._run.events.spans.has(SpanFlag.OVERLAPS).any()
    assert {"backward", "batch"} <= {kind for (kind,) in rows(trace, "select kind from flows")}
    threads = "select distinct pid, tid, p.name, thread from spans join processes p using (process)"
    for name in ("out.json.gz", "out.pftrace"):
        slices, flows, tracks = ask(shared, trace.export(name), SLICES, FLOWS, TRACKS)
        assert slices == slices_of(trace, name)
        assert flows == flows_of(trace)
        assert {track[1:] for track in tracks} == set(rows(trace, threads))


def test_a_killed_programs_open_spans_are_drawn_and_flagged(shared, script):
    program = script("""
        import os, tapeline
        with tapeline.span("outer"):
            with tapeline.span("done"):
                pass
            with tapeline.span("inner"):
                os.kill(os.getpid(), 9)
    """)
    trace = record(program, status=None)
    for name, key in (("out.json", "args.finished"), ("out.pftrace", "debug.finished")):
        flagged = f"select name from slice where extract_arg(arg_set_id, '{key}') = 0"
        slices, unfinished = ask(shared, trace.export(name), SLICES, flagged)
        assert slices == slices_of(trace, name)
        assert set(unfinished) == {("outer",), ("inner",)}


@both_formats
def test_equal_times_and_empty_spans_nest_as_they_did(shared, name, monkeypatch):
    monkeypatch.setattr(timeline, "BATCH", 3)
    trace = made(
        [
            span("outer", 0, 100),
            span("twin", 0, 100, parent=0),
            span("first", 0, 40, parent=1),
            span("empty inside", 20, 20, parent=2),
            span("second", 40, 100, parent=1),
            span("next", 100, 200),
            span("empty at the end", 200, 200, parent=5),
            span("empty alone", 300, 300),
            span("a", 400, 600, flags=SpanFlag.OVERLAPS),
            span("a", 500, 700, flags=SpanFlag.OVERLAPS),
            span("within", 550, 560, parent=9),
            span("a", 600, 800, flags=SpanFlag.OVERLAPS),
            span("a", 800, 800, flags=SpanFlag.OVERLAPS),
            span("days later", 10**15 + 1, 10**15 + 1000),
        ]
    )
    assert ask(shared, trace.export(name), SLICES) == [slices_of(trace, name)]


@both_formats
def test_any_name_survives(shared, name):
    names = ['"quoted" \\" \'twice\'', "\x7f", "%s %d {}", "🔥 日本\u2028", "x" * 70_000]
    # Perfetto's JSON reader shows these with their escapes.
    escaped = {
        "a\nb\t": r"a\nb\t",
        "nul\0 escape\x1b": r"nul\u0000 escape\u001b",
        "C:\\": r"C:\u005c",
    }
    labels = [Label("user", text, args=json.dumps({"a": text})) for text in (*names, *escaped)]
    trace = made(
        [span(label, 10 * at, 10 * at + 5) for at, label in enumerate(labels)],
        processes=[Process(0, pid=1, name=names[0])],
        threads=[Thread(0, 1, names[3])],
    )
    slices, tracks = ask(
        shared, trace.export(name), SLICES, f"select distinct process, thread from ({TRACKS})"
    )
    shown = [bytes.fromhex(one[0]).decode() for one in sorted(slices, key=lambda one: one[1])]
    assert list(tracks) == [(names[0], names[3])]
    if name == "out.json":
        assert shown == [*names, *escaped.values()]
        written = json.loads(Path(name).read_bytes())["traceEvents"][2:]
        assert [event["name"] for event in written] == [*names, *escaped]
        assert [event["args"]["args"]["a"] for event in written] == [*names, *escaped]
    else:
        assert shown == [*names, "a\nb\t", "nul", "C:\\"]  # its SQL ends a string at NUL


@both_formats
def test_missing_and_colliding_ids_get_tracks_of_their_own(shared, name):
    threads = [
        Thread(0, 7, None, "cuda:0", 7),
        Thread(0, 7, "host"),
        Thread(0, None, None, "cuda:1", 7),
        Thread(0, 0, "zero"),
        Thread(0, 2**32 + 7, "wide"),
        Thread(1, 7, "same ids"),
        Thread(2, None, "no ids"),
    ]
    processes = [Process(0, 7, name="a"), Process(1, 7, name="b"), Process(2, None, name="c")]
    spans = [span(str(at), at, 100 + at, thread=at) for at in range(len(threads))]
    trace = made(spans, processes=processes, threads=threads)
    slices, tracks = ask(shared, trace.export(name), SLICES, TRACKS)
    assert slices == slices_of(trace, name)
    assert len({track[1:3] for track in tracks}) == len(threads)
    assert ("1", 7, 7, "a", "host") in tracks
    assert [track[3:] for track in sorted(tracks)] == [
        *(("a", name) for name in ("cuda:0 stream 7", "host", "cuda:1 stream 7", "zero", "wide")),
        ("b", "same ids"),
        ("c", "no ids"),
    ]


@pytest.mark.parametrize(("name", "prefix"), [("out.json", "args"), ("out.pftrace", "debug")])
def test_details_marks_and_counters(shared, name, prefix):
    label = Label("op", "aten::mm", "[[2,3],[3,4]]", '["float32","float32"]', '{"n":3}', "cpu_op")
    loss = Label("counter", "loss")
    trace = made(
        [span(label, 10, 20, stack=1)],
        frames=[Frame(0, "train.py", "main", 41, Origin.USER)],
        points=[
            *((loss, at, value) for at, value in enumerate((0.25, math.inf, math.nan))),
            (Label("mark", "saved", args='{"to":"disk"}'), 30, 0),
            (Label("step", "step"), 50, 0),
        ],
    )
    slices, args, counters = ask(
        shared,
        trace.export(name),
        "select name, category, ts, dur from slice",
        "select key, display_value from slice join args using (arg_set_id)",
        "select substr(name, 1, 4) n, ts, cast(value as text) v"
        " from counter join counter_track t on t.id = track_id",
    )
    assert set(slices) == {("aten::mm", "cpu_op", 10, 10), ("saved", "mark", 30, 0)}
    details = {"kind": "op", "file": "train.py", "line": 41, "flops": 48, "step": 0, "args.n": 3}
    assert {(f"{prefix}.{key}", str(value)) for key, value in details.items()} <= set(args)
    assert any(key.endswith("args.to") and value == "disk" for key, value in args)
    assert set(counters) == {("loss", 0, "0.25"), ("loss", 1, "Inf"), ("loss", 2, None)}


def test_flows_go_any_way_and_those_that_json_cannot_draw_are_counted(shared, monkeypatch, capsys):
    spans = [
        span("source", 100, 110),
        span("waiting", 50, 150, thread=1),
        span("first", 200, 210, thread=1),
        span("second", 210, 220, thread=1),
        span("task", 300, 400, thread=1, flags=SpanFlag.OVERLAPS),
    ]
    threads = [Thread(0, 10, "main"), Thread(0, 11, "other")]
    links = [(0, 1), (0, 2), (0, 3), (2, 3), (3, 4)]
    trace = made(spans, threads=threads, flows=[(*link, "other") for link in links])
    assert ask(shared, trace.export("out.pftrace"), FLOWS) == [flows_of(trace)]
    with pytest.warns(ExportWarning, match="Left out 1 flow:"):
        trace.export("out.json")
    monkeypatch.setattr("tapeline.api.reading.load", lambda _, ray: trace)
    export_command("made", Path("out.json"), force=True)
    assert capsys.readouterr().err.startswith("tapeline: Left out 1 flow:")
    lost = Counter([("second", 210, "task", 300)])
    assert ask(shared, "out.json", FLOWS) == [flows_of(trace) - lost]


@both_formats
def test_a_trace_with_no_spans_still_opens(shared, name):
    named = "select name from process where pid = 10"
    assert ask(shared, made([]).export(name), SLICES, named) == [{}, {("train",): 1}]


def test_the_json_is_as_the_manual_says():
    lines = gpu_trace().export("out.json", steps="0").read_text().splitlines()
    assert lines[0] == '{"tapeline":{"format":1},"displayTimeUnit":"ms","traceEvents":['
    assert lines[-4:] == [
        '{"ph":"X","name":"kernel0","cat":"kernel","args":{"device":"cuda:0","stream":7,"step":0},'
        '"pid":10,"tid":7,"ts":1.200,"dur":0.300},',
        '{"ph":"s","name":"launch","cat":"launch","id":1,"pid":10,"tid":10,"ts":0.200},',
        '{"ph":"f","bp":"e","name":"launch","cat":"launch","id":1,"pid":10,"tid":7,"ts":1.200}',
        "]}",
    ]
