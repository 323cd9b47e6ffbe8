"""Real files from other machines and tools, against numbers that were worked out elsewhere."""

import gzip
import json
from collections import Counter

import pytest
from support import ROOT, cli, cli_json, column, rows, value

import tapeline

_EXPECTED = ROOT.parent / "shared" / "traces" / "expected.json"
# With no folder, one case remains, so that the `shared` fixture skips or fails it.
FILES = json.loads(_EXPECTED.read_text())["files"] if _EXPECTED.exists() else {"missing": {}}
SLICES = "(from spans where thread is null or thread not like '%(async)')"


def ns(us):
    return round(us * 1000)


@pytest.fixture(scope="module", params=sorted(FILES))
def case(request, shared):
    return tapeline.load(shared / "traces" / request.param), FILES[request.param]


@pytest.fixture
def load(shared):
    return lambda name: tapeline.load(shared / "traces" / name)


def raw_events(shared, name):
    return json.loads(gzip.decompress((shared / "traces" / name).read_bytes()))["traceEvents"]


def test_slices_and_rank_are_as_expected(case):
    trace, expected = case
    found = rows(
        trace, f"select coalesce(category, ''), count(*) from {SLICES} where finished group by 1"
    )
    assert dict(found) == expected["slices"]["by_category"]
    unmatched = expected["slices"].get("unmatched", {"begin": 0, "end": 0})
    assert value(trace, f"select count(*) from {SLICES} where not finished") == unmatched["begin"]
    health = dict(rows(trace, "select code, count from health"))
    if not value(trace, "select count(*) from spans where thread like '%(async)'"):
        assert health.get("unmatched_begin", 0) == unmatched["begin"]
        assert health.get("unmatched_end", 0) == unmatched["end"]
    assert not health.keys() & {"damaged", "repaired", "not_an_event", "no_timestamp"}
    assert column(trace, "select distinct rank from processes") == [expected["rank"]]


def test_device_work_is_as_expected(case):
    trace, expected = case
    # TensorFlow's kernels are told by their row, and expected.json goes by category.
    work = rows(trace, """
        select kind, count(*), sum(dur_ns) from spans
        where kind in ('kernel', 'memcpy', 'memset') and category != 'Op'
        group by 1""")  # fmt: skip
    assert {kind: (count, total) for kind, count, total in work} == {
        kind: (sums["count"], ns(sums["total_us"]))
        for kind, sums in expected.get("gpu", {}).items()
        if sums["count"]
    }
    if work:
        times = expected["device_time"]
        columns = ", ".join(name.replace("_us", "_ns") for name in times)
        assert rows(trace, f"select {columns} from device_time") == [tuple(map(ns, times.values()))]
        kernels = [row for row in trace.top("kernel").data if row["kind"] == "kernel"]
        assert [(row["name"], row["total_ns"]) for row in kernels[:5]] == [
            (name, ns(us)) for name, us in expected["top5"]
        ]


def test_children_lie_inside_their_parents(case):
    trace, _ = case
    assert not rows(trace, """
        from spans child join spans parent on child.parent_id = parent.id
        where child.start_ns < parent.start_ns or child.tid != parent.tid or child.id < parent.id
            or child.start_ns + child.dur_ns > parent.start_ns + parent.dur_ns""")  # fmt: skip
    assert not rows(trace, "from spans where self_ns not between 0 and dur_ns or start_ns < 0")


def test_every_verb_answers(case):
    trace, _ = case
    spans = value(trace, "select count(*) from spans")
    assert trace.summary().data["spans"] == spans
    assert "Next:" in str(trace.summary())
    for key in ("op", "shape", "module", "line", "function", "kernel", "thread"):
        assert str(trace.top(key))
    assert str(trace.lines())
    if value(trace, "select count(*) from allocations"):
        assert "of tensors" in str(trace.memory())
    else:
        with pytest.raises(tapeline.Error, match="allocations"):
            trace.memory()
    for table in ("marks", "counters", "flows", "lines", "steps"):
        assert value(trace, f"select count(*) from {table}") >= 0


@pytest.mark.filterwarnings("ignore:Left out")
def test_an_export_loads_back_to_the_same_spans(case):
    trace, _ = case
    same = """
        select count(*), sum(hash(process, tid, kind, category, name, start_ns, dur_ns, self_ns,
            finished, shapes, dtypes, args, flops, file, line, module, device, stream)::hugeint)
        from spans"""
    assert rows(tapeline.load(trace.export("again.json")), same) == rows(trace, same)


def test_a_folder_is_its_ranks_on_one_clock(load):
    trace = load("param/dlrm_8_ranks")
    assert rows(trace, "select process, rank from processes") == [(n, n) for n in range(8)]
    assert column(trace, "select process from device_time") == list(range(8))
    for process, source, epoch_ns in rows(trace, "select process, source, epoch_ns from processes"):
        alone = load(f"param/dlrm_8_ranks/{source}")
        times = "select count(*), min(start_ns), count(parent_id) from spans"
        ((count, start, children),) = rows(alone, times)
        start += value(alone, "select epoch_ns from processes") - epoch_ns
        assert rows(trace, f"{times} where process = {process}") == [(count, start, children)]
    assert not rows(trace, """
        from flows join spans a on a.id = from_id join spans b on b.id = to_id
        where a.process != b.process""")  # fmt: skip


@pytest.mark.parametrize("name", ["hta/a100_nccl.json.gz", "kineto/resnet50_2021_06.json.gz"])
def test_kernels_go_to_the_operator_that_their_external_id_names(shared, load, name):
    """The reader goes by correlation and nesting. In these files the ids are a second witness."""
    events = [event for event in raw_events(shared, name) if event["ph"] == "X"]
    hosts = [event for event in events if event["cat"] in ("cpu_op", "Operator")]
    operators = {event["args"]["External id"]: event["name"] for event in hosts}
    expected = Counter(
        (operators[args.get("External id", args.get("external id"))], event["name"])
        for event in events
        if event["cat"].lower() == "kernel" and (args := event["args"])
    )
    found = rows(load(name), """
        select op.name, work.name from flows join spans op on op.id = from_id
            join spans work on work.id = to_id
        where flows.kind = 'launch' and work.kind = 'kernel'""")  # fmt: skip
    assert Counter(found) == expected


def test_work_with_no_launch_is_counted(load):
    assert rows(load("tracelens/h100_qwen.json.gz"), "select code, count from health") == [
        ("no_launch", 509)
    ]


def test_one_graph_launch_has_many_kernels(load):
    assert rows(load("tracelens/vllm_decode_graph.json.gz"), """
        select name, count(*) from flows join spans on id = from_id
        group by id, name order by 2 desc limit 1""") == [("hipGraphLaunch", 421)]  # fmt: skip


def test_a_gpu_annotation_is_not_another_step(shared, load):
    name = "tracelens/mi300_resnet_checkpointing.json.gz"
    steps = [e for e in raw_events(shared, name) if e.get("name", "").startswith("ProfilerStep#")]
    on_host = [event for event in steps if event["cat"] == "user_annotation"]
    assert len(on_host) < len(steps)
    assert value(load(name), "select count(*) from steps") == len(on_host)


def test_python_calls_with_pid_0_are_not_on_the_gpu(load):
    trace = load("tracelens/h100_bert_small.json.gz")
    assert column(trace, "select distinct device from spans where kind = 'python'") == [None]
    assert rows(trace, "select distinct device, stream from spans where kind = 'kernel'") == [
        ("cuda:0", 7)
    ]
    assert value(trace, "select count(*) from spans where kind = 'kernel' and module is null") == 0


def test_the_peak_is_the_highest_total_that_the_file_states(shared, load):
    name = "hta/v100_rank1_memory.json.gz"
    totals = [e["args"] for e in raw_events(shared, name) if e.get("name") == "[memory]"]
    peak = load(name).memory().data["peak"]
    assert peak["device"] == "cuda:1"
    assert peak["bytes"] == max(one["Total Allocated"] for one in totals if one["Device Type"])


def test_call_stack_arguments_give_lines_and_kernels_inherit_them(load):
    trace = load("kineto/resnet50_2021_06.json.gz")
    assert rows(trace, """
        select distinct parse_filename(file), line, phase from spans
        where kind = 'kernel' and name like '%cudnn::bn_%' order by phase""") == [
        ("resnet50_profiler_api.py", 46, "backward"),
        ("resnet50_profiler_api.py", 46, "forward"),
    ]  # fmt: skip


def test_tensorflow_work_is_counted_once(load):
    trace = load("tensorflow/gpu_timeline.json")
    kernels = {row["name"]: row for row in trace.top("kernel").data}
    assert kernels["RandomStandardNormal"]["total_ns"] == 370_000 + 190_000
    assert kernels["MEMCPYDtoH"]["calls"] == 1
    assert column(trace, "select device from device_time") == ["gpu:0"]


def test_viztracer_calls_have_their_file_and_line(load):
    assert rows(load("viztracer/multithread.json"), """
        select distinct kind, parse_filename(file), line, function from spans
        where name like 'fib %'""") == [("python", "multithread.py", 8, "fib")]  # fmt: skip


def test_the_command_ranks_kernels(shared):
    name = "hta/a100_alexnet.json.gz"
    best, us = FILES[name]["top5"][0]
    ranked = cli_json("top", shared / "traces" / name, "--by", "kernel")
    assert next(row for row in ranked if row["kind"] == "kernel")["total_ns"] == ns(us)
    assert best in [row["name"] for row in ranked]
    printed = cli("top", shared / "traces" / name, "--by", "kernel").stdout
    assert max(map(len, printed.splitlines())) <= 80
