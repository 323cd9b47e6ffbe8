"""Traces that torch made on real GPUs go through the stand-in's tables and exporter."""

import collections
import gzip
import json
import os
import sys
from pathlib import Path

import pytest
from support import execute

import tapeline
from tapeline.compat import profiler
from tapeline.compat._chrome import TorchDialect
from tapeline.compat._config import ProfilerConfig, ProfilerState, Request
from tapeline.compat._events import Listing, event_list
from tapeline.compat._excerpt import Excerpt
from tapeline.readers.opening import open_trace

WORK = ("kernel", "gpu_memcpy", "gpu_memset")
CALLS = ("cuda_runtime", "cuda_driver")
TRACES = [
    "hta/a100_event_sync_multi_stream.json",
    "hta/a100_triton.json",
    "hta/mi250_minitoy.json",
    "tracelens/h100_bert_small.json.gz",
]


def excerpt_of(path, lists_operators=True):
    events = open_trace(path)
    request = Request(ProfilerConfig(ProfilerState.KINETO, True, True), "cuda", lists_operators)
    return Excerpt(events, request, 0, events.processes[0].end_ns)


def document(path):
    data = Path(path).read_bytes()
    return json.loads(gzip.decompress(data) if str(path).endswith(".gz") else data)


def export(source, target):
    metadata = {key: value for key, value in document(source).items() if key == "distributedInfo"}
    Path(target).parent.mkdir(exist_ok=True)
    Path(target).write_bytes(b"".join(TorchDialect(excerpt_of(source)).chunks(metadata)))
    return target


def launches(path):
    """Each piece of device work, with the call and the operator that its ids lead to."""
    events = [event for event in document(path)["traceEvents"] if event["ph"] == "X"]
    calls = {e["args"]["correlation"]: e for e in events if e["cat"] in CALLS}
    operators = {e["args"]["External id"]: e for e in events if e["cat"] == "cpu_op"}
    found = []
    for work in sorted((e for e in events if e["cat"] in WORK), key=lambda e: (e["ts"], e["tid"])):
        args = work["args"]
        call, operator = calls[args["correlation"]], operators.get(args["External id"], {})
        found.append(
            {
                "work": [work[key] for key in ("cat", "name", "dur", "pid", "tid")],
                "details": [args.get(key) for key in ("device", "stream", "grid", "bytes")],
                "call": (call["cat"], call["name"], round(work["ts"] - call["ts"], 1)),
                "operator": operator.get("name"),
                "shapes": operator.get("args", {}).get("Input Dims"),
            }
        )
    return found


@pytest.mark.parametrize("name", TRACES)
def test_exported_ids_lead_from_each_kernel_to_the_same_call_and_operator(shared, name):
    source = shared / "traces" / name
    expected = launches(source)
    assert expected
    assert launches(export(source, "again.json")) == expected
    assert (
        tapeline.load("again.json").top("kernel").data == tapeline.load(source).top("kernel").data
    )


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("name", TRACES)
def test_device_columns_hold_the_time_that_torchs_ids_give(shared, name):
    source = shared / "traces" / name
    by_operator, by_kernel = collections.Counter(), collections.Counter()
    for launch in launches(source):
        _, kernel, duration, *_ = launch["work"]
        by_kernel[kernel] += duration
        if launch["operator"]:
            by_operator[launch["operator"]] += duration

    excerpt = excerpt_of(source)
    listing = Listing(excerpt)
    for parts in (listing.averages(by_stack=False), listing.events):
        averages = event_list(parts, excerpt.request).key_averages()
        timed = [row for row in averages if row.self_device_time_total > 1e-6]
        for device, expected in (("CPU", by_operator), ("CUDA", by_kernel)):
            found = {
                row.key: row.self_device_time_total
                for row in timed
                if row.device_type.name == device and not row.is_user_annotation
            }
            assert found == pytest.approx(dict(+expected), abs=0.01)
        table = averages.table(sort_by="self_cuda_time_total", time_unit="us")
        assert all(heading in table for heading in ("Self CUDA %", "CUDA total", "CUDA time avg"))
        assert table.endswith(f"Self CUDA time total: {sum(by_kernel.values()):.3f}us\n")


@pytest.mark.usefixtures("torch")
def test_the_device_activity_alone_lists_calls_and_kernels(shared):
    source = shared / "traces" / "hta" / "a100_alexnet.json.gz"
    listing = Listing(excerpt_of(source, lists_operators=False))
    names = collections.Counter(event.name for event in listing.events)
    assert names["cudaLaunchKernel"] == 79
    assert not any(name.startswith("aten::") for name in names)


ASK_HTA = """
import json, logging, sys
from hta.trace_analysis import TraceAnalysis
logging.disable(logging.CRITICAL)

def ask(folder):
    found = TraceAnalysis(trace_dir=folder)
    ranks = sorted(found.t.traces)
    tables = [
        found.get_temporal_breakdown(visualize=False),
        found.get_comm_comp_overlap(visualize=False),
        *found.get_gpu_kernel_breakdown(visualize=False),
    ]
    for table in found.get_cuda_kernel_launch_stats(ranks, visualize=False).values():
        tables.append(table.drop(columns="correlation"))
    rows = [sorted(table.round(1).values.tolist()) for table in tables]
    return ranks, found.get_profiler_steps(), rows

live = TraceAnalysis(trace_dir="live")
(rank,) = live.t.traces
names = [live.t.symbol_table.get_sym_table()[name] for name in live.t.get_trace(rank)["name"]]
answers = [rank, live.get_profiler_steps(), names.count("aten::exp"), ask("ours"), ask(sys.argv[1])]
json.dump(answers, open("answers.json", "w"), default=int)
"""


def test_holistic_trace_analysis_gives_the_same_answers(shared, torch, script):
    packages = Path(sys.prefix, "hta")
    if not packages.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"`make test` installs {packages}")
    originals = shared / "traces" / "hta" / "two_ranks"
    for source in originals.iterdir():
        export(source, Path("ours", source.stem))
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    try:
        plan = profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        save = profiler.tensorboard_trace_handler("live", use_gzip=True)
        with profiler.profile(schedule=plan, on_trace_ready=save, record_shapes=True) as prof:
            for _ in range(6):
                torch.ones(2).exp()
                prof.step()
    finally:
        torch.distributed.destroy_process_group()

    execute(sys.executable, script(ASK_HTA), originals, env={"PYTHONPATH": str(packages)})
    rank, steps, operators, ours, theirs = json.loads(Path("answers.json").read_text())
    # It leaves out the last step, which torch's own files may have only a part of.
    assert (rank, steps, operators) == (3, [2, 3], 2)
    assert theirs[0] == [0, 1]
    assert all(theirs[2])
    assert ours == theirs
