"""Export's options, its refusals, and the formats that are not timelines."""

import gzip
import json
import os
import resource
from pathlib import Path

import duckdb
import pytest
from export_support import gpu_trace, made, span
from support import cli, cli_json, refusal, rows

import tapeline
from tapeline.errors import ArgumentError, TraceError
from tapeline.events import Frame, Label, Samples, Thread
from tapeline.schema.layout import Origin

SUFFIXES = [".json", ".json.gz", ".pftrace", ".folded", ".parquet"]


@pytest.fixture
def tape():
    with tapeline.profile("run.tape"):
        for step in range(4):
            for _ in range(200):
                with tapeline.span(f"work {step}"):
                    tapeline.counter("loss", step)
            tapeline.step()
    return "run.tape"


def events_in(trace, phase, **options):
    events = json.loads(trace.export("out.json", force=True, **options).read_text())["traceEvents"]
    return [event for event in events if event["ph"] == phase]


def folded(trace, **options):
    lines = trace.export("out.folded", force=True, **options).read_text().splitlines()
    weights = {stack: int(ns) for stack, ns in (line.rsplit(" ", 1) for line in lines)}
    assert len(weights) == len(lines)
    return weights


def parquet(trace, columns, **options):
    trace.export("out.parquet", force=True, **options)
    return duckdb.sql(f"select {columns} from 'out.parquet' order by all").fetchall()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": "1"}, "loop host1 launch1 kernel1 fetch"),
        ({"steps": "-1"}, "loop host2 launch2 kernel2"),
        ({"steps": ":1"}, "loop host0 launch0 kernel0"),
        ({"steps": "1:99"}, "loop host1 launch1 kernel1 host2 launch2 kernel2 fetch"),
        ({"steps": "::2"}, "loop host0 launch0 kernel0 host2 launch2 kernel2"),
        ({"time": "1.25us:1300ns"}, "loop host1 kernel0 fetch"),
        ({"time": "0:100ns"}, "loop"),
        ({"time": "0.003ms:"}, "kernel2"),
        ({"steps": "1", "time": "1.5us:"}, "loop host1 kernel1"),
    ],
)
def test_a_selection_keeps_what_reaches_into_it_and_the_kernels_that_its_steps_launched(
    options, expected
):
    trace = gpu_trace()
    names = sorted(expected.split())
    assert sorted(event["name"] for event in events_in(trace, "X", **options)) == names
    assert parquet(trace, "name", **options) == [(name,) for name in names]


def test_a_span_that_straddles_an_edge_is_kept_whole():
    loop = events_in(gpu_trace(), "X", steps="1")[0]
    assert (loop["name"], loop["ts"], loop["dur"]) == ("loop", 0, 3)


def test_a_flow_is_kept_only_with_both_its_ends():
    trace = gpu_trace()
    assert [event["ts"] for event in events_in(trace, "s", time="1us:2.5us")] == [1.2]
    assert [event["ts"] for event in events_in(trace, "f", time="1us:2.5us")] == [2.2]
    assert parquet(trace, "from_id, to_id", table="flows", time="1us:2.5us") == [(4, 8)]


def test_counters_and_steps_are_selected_too(tape):
    trace = tapeline.load(tape)
    assert [event["args"]["value"] for event in events_in(trace, "C", steps="2")] == [2] * 200
    assert parquet(trace, "value", table="counters", steps="2") == [(2,)] * 200
    assert parquet(trace, "step", table="steps", steps="1:3") == [(1,), (2,)]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("options", "hint"), [({"steps": "7:9"}, "has 3 steps"), ({"time": "5s:"}, "lasts 3.50 µs")]
)
def test_an_empty_selection_says_what_there_is_and_leaves_nothing(suffix, options, hint):
    with pytest.raises(ArgumentError, match=hint):
        gpu_trace().export(f"new/out{suffix}", **options)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.txt", {}, "Cannot tell a format"),
        ("out.json", {"steps": "0"}, "has no steps"),
        *(("out.json", {"steps": x}, "Cannot read") for x in ("", "a", "1.5", "::0", "1:2:3:4", 3)),
        *(("out.json", {"time": x}, "Cannot read") for x in ("", "1s", "1:2", "-1s:", "1h:", 3)),
        ("out.json", {"time": "2s:1s"}, "is empty"),
        ("out.json", {"table": "spans"}, "Only Parquet"),
        ("out.parquet", {"table": "_spans"}, "no table '_spans'. Choose from processes, spans"),
        ("out.parquet", {"table": "spans; copy spans to 'x.csv'"}, "no table"),
        ("out.parquet", {"table": "health", "time": "0:1s"}, "covers the whole run"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(ArgumentError, match=message):
        made([span("only", 0, 10)]).export(name, **options)
    assert os.listdir() == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_force_replaces_a_file_whatever_its_name(suffix):
    path = Path("~", 'it\'s "a" [*] é\udcff', f"o'ut{suffix.upper()}")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"precious")
    with pytest.raises(TraceError, match="--force"):
        gpu_trace().export(path)
    assert path.read_bytes() == b"precious"
    plain = gpu_trace().export(f"plain{suffix}")
    assert gpu_trace().export(path, force=True).read_bytes() == plain.read_bytes()
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_write_that_fails_halfway_leaves_the_old_file(tape, suffix):
    old = Path(f"out{suffix}")
    old.write_bytes(b"precious")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))

    message = refusal("export", tape, "-o", old, "--force", preexec_fn=limit_files)
    assert f"Cannot write {old}: File too large" in message
    assert old.read_bytes() == b"precious"
    assert sorted(os.listdir()) == [old.name, tape]


def test_a_folder_or_a_path_through_a_file_is_refused():
    Path("folder.json").mkdir()
    Path("file").touch()
    with pytest.raises(TraceError, match="is a folder"):
        gpu_trace().export("folder.json", force=True)
    with pytest.raises(TraceError, match="Not a directory"):
        gpu_trace().export("file/out.json")


def test_the_command_passes_its_options_on(tape):
    options = "--table", "counters", "--steps", "-1", "--time", "0:1000s"
    written = cli_json("export", tape, "-o", "out.parquet", *options)
    assert written == {"path": "out.parquet", "bytes": os.path.getsize("out.parquet")}
    assert duckdb.sql("select distinct value from 'out.parquet'").fetchall() == [(3,)]
    assert "ui.perfetto.dev" in cli("export", tape, "-o", "out.pftrace").stdout


def test_gzip_holds_the_same_json():
    packed = gpu_trace().export("out.json.gz").read_bytes()
    assert gzip.decompress(packed) == gpu_trace().export("out.json").read_bytes()


def test_parquet_holds_every_public_table_as_sql_gives_it(torch):
    with tapeline.profile("run.tape") as recording:
        for _ in range(3):
            torch.nn.Linear(4, 4)(torch.ones(4)).sum().backward()
            tapeline.mark("saved", to="disk")
            tapeline.step()
    trace = recording.trace
    names = [name for (name,) in rows(trace, "show tables") if not name.startswith("_")]
    assert {"spans", "allocations", "findings"} <= set(names)
    for name in names:
        assert parquet(trace, "*", table=name) == rows(trace, f"from {name} order by all")
    alive = "from allocations, steps where step = 1 and coalesce(alloc_ns, 0) < start_ns + dur_ns"
    assert parquet(trace, "alloc_ns", table="allocations", steps="1") == rows(
        trace, f"select alloc_ns {alive} and coalesce(free_ns > start_ns, true) order by all"
    )


def test_folded_stacks_run_from_the_users_lines_to_operators_and_count_each_moment_once():
    frames = [
        Frame(0, "/home/train.py", "main", 3, Origin.USER),
        Frame(1, "/torch/module.py", "_call_impl", 99, Origin.RUNTIME),
        Frame(2, "/home/model.py", "forward", 7, Origin.USER),
    ]
    spans = [
        span("epoch", 0, 1000, stack=1),
        span(Label("op", "aten::linear"), 100, 400, parent=0, stack=3),
        span(Label("op", "aten::addmm"), 150, 350, parent=1, stack=3),
    ]
    # The second sample is inside an operator, whose time is measured. The others share the rest.
    samples = Samples.of(
        4,
        time_ns=[99, 250, 550, 999],
        weight_ns=[99, 151, 301, 300],
        running=[1, 1, 1, 0],
        stack=[1, 3, 1, 3],
    )
    main = "train;main;main (train.py:3)"
    assert folded(made(spans, frames=frames, samples=samples)) == {
        f"{main};[python]": 399,
        f"{main};forward (model.py:7);[waiting]": 299,
        f"{main};forward (model.py:7);aten::linear": 100,
        f"{main};forward (model.py:7);aten::linear;aten::addmm": 200,
    }
    assert folded(made(spans, frames=frames, samples=samples), time="300ns:600ns") == {
        f"{main};[python]": 200,
        f"{main};forward (model.py:7);aten::linear": 50,
        f"{main};forward (model.py:7);aten::linear;aten::addmm": 50,
    }


def test_without_samples_every_span_is_folded():
    assert folded(gpu_trace(), steps="1") == {
        "train;main;loop": 200,
        "train;main;loop;host1": 750,
        "train;main;loop;host1;launch1": 50,
        "train;cuda:0 stream 7;kernel1": 300,
        "worker;main;fetch": 200,
    }


def test_an_annotation_on_a_stream_is_not_folded_as_work():
    annotation = Label("other", "forward", category="gpu_user_annotation")
    spans = [span(annotation, 0, 900), span(Label("kernel", "gemm"), 10, 40, parent=0)]
    trace = made(spans, threads=[Thread(0, 7, None, "cuda:0", 7)])
    assert folded(trace) == {"train;cuda:0 stream 7;gemm": 30}


def test_a_name_cannot_break_a_folded_line():
    trace = made([span("a;b\nc\0", 0, 5), span("", 5, 7), span("a:b\nc\0", 7, 8)])
    assert folded(trace) == {"train;main;a:b\\nc\\x00": 6, "train;main;(no name)": 2}


def test_a_recorded_programs_folded_operators_add_up_to_their_time(torch):
    with tapeline.profile("run.tape") as recording:
        for _ in range(20):
            torch.ones(64, 64) @ torch.ones(64, 64)
    weights = folded(recording.trace)
    in_matmul = {stack: ns for stack, ns in weights.items() if ";aten::matmul" in stack}
    assert all("(test_export.py:" in stack for stack in in_matmul)
    assert [(sum(in_matmul.values()),)] == rows(
        recording.trace, "select sum(dur_ns) from spans where name = 'aten::matmul'"
    )
