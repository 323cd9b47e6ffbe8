"""What each sort of event becomes."""

import asyncio
import json
import runpy
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import column, line_of, record, rows, value

import tapeline
from tapeline.readers.opening import open_trace

US = 1000
LINKS = """
    select flows.kind, a.name, b.name from flows
    join spans a on a.id = from_id join spans b on b.id = to_id order by all"""


def event(ph, name, ts, dur=None, **fields):
    return {"ph": ph, "name": name, "ts": ts, "dur": dur, "pid": 1, "tid": 1, **fields}


def write(*events):
    Path("trace.json").write_text(json.dumps(events))
    return Path("trace.json")


def load(*events):
    return tapeline.load(write(*events))


def health(trace):
    return dict(rows(trace, "select code, count from health"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 20), st.integers(1, 12)), min_size=1))
def test_nesting_and_self_time_agree_with_counting_by_hand(slices):
    spans = open_trace(write(*(event("X", "a", ts, dur, tid=tid) for tid, ts, dur in slices))).spans
    ticks = [
        {(thread, tick) for tick in range(start // US, (start + dur) // US)}
        for thread, start, dur in zip(spans.thread, spans.start_ns, spans.dur_ns, strict=True)
    ]
    for row, mine in enumerate(ticks):
        assert spans.parent[row] == max((n for n in range(row) if mine <= ticks[n]), default=-1)
        children = [other for n, other in enumerate(ticks) if spans.parent[n] == row]
        assert spans.self_ns[row] == len(mine.difference(*children)) * US
        is_crossed = any(mine & later and later - mine for later in ticks[row:])
        assert bool(spans.flags[row]) == is_crossed


def test_very_deep_spans_nest():
    depth = 20_000
    deep = [event("X", "deep", n, 2 * (depth - n)) for n in range(depth)]
    arrow = [event(ph, "", 2 * depth - 0.5, id=1, bp="e") for ph in "sf"]
    events = open_trace(write(*deep, event("X", "late", 2 * depth - 2, 0.5), *arrow))
    assert events.spans.parent.tolist() == [*range(-1, depth - 1), 1]
    assert events.flows.source.tolist() == [0]


def test_begins_and_ends_pair_up_and_share_their_arguments():
    trace = load(
        event("E", None, 8, args={"rows": 3}),
        event("B", "outer", 0),
        event("B", "inner", 2, args={"file": "a.csv"}),
        event("E", "stray", 1, tid=2),
        event("i", "last", 20),
    )
    assert rows(trace, "select name, dur_ns, self_ns, finished, args from spans") == [
        ("outer", 20 * US, 14 * US, False, None),
        ("inner", 6 * US, 6 * US, True, '{"file":"a.csv","rows":3}'),
    ]
    assert health(trace) == {"unmatched_begin": 1, "unmatched_end": 1}


def test_async_spans_nest_by_id_and_hide_none_of_the_threads_time():
    trace = load(
        event("X", "work", 0, 30),
        event("b", "request", 1, id="0x1"),
        event("b", "request", 2, id="0x2"),
        event("b", "parse", 3, id="0x1"),
        event("e", "parse", 4, id="0x1"),
        event("e", "request", 9, id="0x2"),
        event("e", "request", 20, id="0x1", tid=7),
    )
    assert rows(trace, "select name, dur_ns, self_ns, parent_id from spans order by id") == [
        ("work", 30 * US, 30 * US, None),
        ("request", 19 * US, 18 * US, None),
        ("request", 7 * US, 7 * US, None),
        ("parse", US, US, 1),
    ]
    assert health(trace) == {}


def test_flows_bind_to_the_span_around_them_or_the_next():
    trace = load(
        event("f", "", 25, id=1, tid=3),
        event("X", "send", 0, 10),
        event("X", "done before", 1, 2),
        event("X", "relay", 12, 5, tid=2),
        event("X", "receive", 30, 5, tid=3),
        event("s", "", 5, id=1),
        event("t", "", 13, id=1, tid=2),
        event("s", "", 5, id=2),
    )
    assert rows(trace, LINKS) == [("other", "relay", "receive"), ("other", "send", "relay")]
    assert health(trace) == {"unmatched_flow": 1}


def test_an_async_id_holds_within_its_category_and_scope():
    trace = load(
        *(event("b", "x", ts, id=1, cat="c", scope=scope) for ts, scope in ((0, "a"), (1, "b"))),
        *(event("e", "x", ts, id=1, cat="c", scope=scope) for ts, scope in ((5, "a"), (9, "b"))),
        *(event(ph, "y", ts, id=1, cat="other", scope="a") for ph, ts in (("b", 2), ("e", 3))),
    )
    found = rows(trace, "select dur_ns // 1000, parent_id from spans order by id")
    assert found == [(5, None), (8, None), (1, None)]


@pytest.mark.parametrize(("key", "finished"), [("global", True), ("local", False)])
def test_only_a_global_id_crosses_processes(key, finished):
    trace = load(event("b", "x", 0, id2={key: "0x1"}), event("e", "x", 4, pid=2, id2={key: "0x1"}))
    assert column(trace, "select finished from spans") == [finished]


def test_slices_with_a_bind_id_are_linked():
    trace = load(
        event("X", "send", 0, 2, bind_id="0x7", flow_out=True),
        event("X", "relay", 3, 2, tid=2, bind_id="0x7", flow_in=True, flow_out=True),
        event("X", "receive", 6, 2, tid=3, bind_id="0x7", flow_in=1),
        event("X", "unrelated", 9, 2, bind_id="0x7"),
    )
    assert rows(trace, LINKS) == [("other", "relay", "receive"), ("other", "send", "relay")]
    assert health(trace) == {}


def test_an_end_may_spell_its_thread_otherwise():
    trace = load(event("B", "x", 0, tid=5), event("E", "x", 4, tid="5"))
    assert rows(trace, "select dur_ns, finished from spans") == [(4 * US, True)]


def test_samples_beside_the_events_are_counted_as_skipped():
    document = {"traceEvents": [event("X", "x", 0, 1)], "samples": [{"ts": 0}, {"ts": 1}]}
    Path("trace.json").write_text(json.dumps(document))
    assert health(tapeline.load("trace.json")) == {"unsupported_event": 2}


def test_sizes_may_be_spelled_as_floats_or_text():
    trace = load(
        event("X", "aten::mm", 0, 1, cat="cpu_op", args={"Input Dims": [[2.0, "3"], [3, 4]]})
    )
    assert rows(trace, "select shapes, flops from spans") == [("[[2,3],[3,4]]", 48)]


def test_counters_marks_and_names():
    trace = load(
        event("M", "process_name", None, pid="web", args={"name": "server"}),
        event("M", "thread_name", None, pid="web", tid="5", args={"name": "main"}),
        event("X", "a", 0, 9, pid="web", tid=5),
        event("C", "heap", 1, pid="web", args={"used": 3, "free": 4.5, "state": "ok"}),
        event("C", "loss", 2, pid="web", args={"value": 0.25}),
        event("C", "loss", 3, pid="web", id=7, args={"value": 1}),
        event("I", "saved", 4, pid="web", args={"Bytes": 5}),
    )
    assert rows(trace, "select pid, name, epoch_ns from processes") == [(None, "server", None)]
    assert rows(trace, "select tid, thread from spans") == [(5, "main")]
    assert rows(trace, "select name, time_ns, value from counters order by time_ns, name") == [
        ("heap free", US, 4.5),
        ("heap used", US, 3),
        ("loss", 2 * US, 0.25),
        ("loss value[7]", 3 * US, 1),
    ]
    assert rows(trace, "select name, time_ns, args from marks") == [
        ("saved", 4 * US, '{"Bytes":5}')
    ]
    assert health(trace) == {"bad_counter": 1}


def test_the_older_autograd_profilers_cuda_rows_are_kernels_of_their_operators():
    host, device = {"pid": "CPU functions"}, {"pid": "CUDA functions", "tid": 0}
    events = []
    for number, (name, ts, ran, dur) in enumerate([("addmm", 0, 50, 100), ("relu", 20, 170, 30)]):
        arrow = {"id": number, "cat": "cpu_to_cuda", "args": {}}
        events += [
            event("X", name, ts, 10, **host, args={}),
            event("s", name, ts, **host, **arrow),
            event("f", f"{name}_kernel", ran, **device, **arrow),
            event("X", f"{name}_kernel", ran, dur, **device, args={}),
        ]
    trace = load(*events)
    assert rows(trace, LINKS) == [
        ("launch", "addmm", "addmm_kernel"),
        ("launch", "relu", "relu_kernel"),
    ]
    assert rows(trace, "select distinct process, kind, device from spans order by kind") == [
        (0, "kernel", "cuda:0"),
        (0, "op", None),
    ]
    assert rows(trace, "select busy_ns, idle_ns from device_time") == [(130 * US, 20 * US)]
    assert health(trace) == {}


def test_a_merged_file_gives_each_program_its_own_device():
    events = []
    for pid, gpu in ((100, 0), (200, 1)):
        events += [
            event("X", "launch", 0, 1, cat="cuda_runtime", pid=pid, args={"correlation": pid}),
            event("X", "k", 5, 1, cat="kernel", pid=gpu, args={"correlation": pid}),
        ]
    found = rows(
        load(*events), "select pid, device from device_time join processes using (process)"
    )
    assert sorted(found) == [(100, "cuda:0"), (200, "cuda:1")]


def memory(ts, size, **more):
    return event(
        "i", "[memory]", ts, args={"Bytes": size, "Device Type": 1, "Device Id": 2, **more}
    )


def test_memory_from_before_the_trace_is_counted():
    trace = load(
        event("X", "aten::add", 0, 2, cat="cpu_op"),
        memory(1, 100, Addr=8, **{"Total Allocated": 1100}),
        memory(3, -100, Addr=8),
        memory(3, 50, Addr=8),
        memory(4, -300, Addr=16),
    )
    assert rows(trace, "select bytes, alloc_ns, free_ns, span_id from allocations order by 1") == [
        (50, 3 * US, None, None),
        (100, US, 3 * US, 0),
        (300, None, 4 * US, None),
        (700, None, None, None),
    ]
    peak = trace.memory().data["peak"]
    assert (peak["device"], peak["bytes"], health(trace)) == ("cuda:2", 1100, {})
    assert rows(trace, "from marks") == []


def test_frees_with_no_address_are_a_stated_guess():
    trace = load(memory(0, 64), memory(1, 64), memory(2, 32), memory(3, -64))
    assert column(trace, "select free_ns from allocations order by alloc_ns") == [
        None,
        3 * US,
        None,
    ]
    assert health(trace) == {"guessed_free": 1}


PROGRAM = """
    import sys, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(3, 4, 3, stride=2), nn.Linear(36, 5)

        def forward(self, x):  # forward
            return self.head(self.conv(x).relu().flatten(1))

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.randn(2, 3, 8, 8)).sum().backward()
        optimizer.step()
"""


@pytest.fixture(scope="module")
def profiled(tmp_path_factory, torch):
    """Three steps, from the installed torch's own profiler with every option."""
    folder = tmp_path_factory.mktemp("profiled")
    (folder / "net.py").write_text(textwrap.dedent(PROGRAM))
    step = runpy.run_path(str(folder / "net.py"))["step"]
    with torch.profiler.profile(
        record_shapes=True,
        profile_memory=True,
        with_stack=True,
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / "trace.json")),
    ) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    return tapeline.load(folder / "trace.json"), line_of(folder / "net.py", "forward")


def test_torch_profiler_output_has_steps_shapes_and_flops(profiled):
    trace, _ = profiled
    assert column(trace, "select step from steps") == [0, 1, 2]
    assert rows(trace, "select distinct shapes, dtypes from spans where name = 'aten::addmm'") == [
        ("[[5],[2,36],[36,5],[],[]]", '["float32","float32","float32",null,null]')
    ]
    linear, conv = 2 * 2 * 36 * 5, 2 * (2 * 3 * 3) * (4 * 3 * 3 * 3)
    # The input needs no gradient, so the convolution's backward pass does one product, not two.
    assert rows(trace, """
        select module, phase, sum(flops) from spans where step = 1 and flops > 0
        group by all order by all""") == [
        ("Conv2d_0", "backward", conv),
        ("Conv2d_0", "forward", conv),
        ("Linear_0", "backward", 2 * linear),
        ("Linear_0", "forward", linear),
    ]  # fmt: skip
    assert health(trace) == {}


def test_torch_profiler_output_has_lines_memory_and_backward_links(profiled):
    trace, forward = profiled
    assert rows(trace, """
        select distinct parse_filename(file), line, function, model from spans
        where name in ('aten::addmm', 'aten::mm')""") == [
        ("net.py", forward, "forward", "Net")
    ]  # fmt: skip
    links = rows(trace, LINKS)
    assert links.count(("backward", "aten::addmm", "AddmmBackward0")) == 3
    assert links.count(("backward", "aten::relu", "ReluBackward0")) == 3
    assert rows(trace, """
        select distinct bytes, free_ns > alloc_ns from allocations join spans on id = span_id
        where name = 'aten::addmm'""") == [(2 * 5 * 4, True)]  # fmt: skip


def test_sequence_numbers_link_a_file_that_has_no_arrows():
    def operator(name, ts, dur, number, forward_thread):
        args = {"Sequence number": number, "Fwd thread id": forward_thread, "Ev Idx": ts}
        return event("X", name, ts, dur, cat="cpu_op", args=args)

    trace = load(
        operator("aten::linear", 0, 5, 7, 0),
        operator("aten::addmm", 1, 3, 7, 0),
        operator("autograd::engine::evaluate_function: Custom", 10, 5, 7, 1),
        operator("Custom", 11, 3, 7, 1),
    )
    assert rows(trace, LINKS) == [("backward", "aten::addmm", "Custom")]


def test_a_recording_exported_and_loaded_again_is_the_same(script, torch):
    loop = """
    import tapeline
    for number in range(3):
        with tapeline.span("batch", number=number, note='"é"'):
            step()
        tapeline.counter("loss", number / 3)
        tapeline.mark("saved", to="disk")
    tapeline.push("never popped")
    """
    trace = record(script(PROGRAM + loop))
    again = tapeline.load(trace.export("run.json.gz"))
    spans = """
        select a.process, a.tid, a.thread, a.kind, a.category, a.name, a.start_ns, a.dur_ns,
            a.self_ns, a.finished, a.shapes, a.dtypes, a.args, a.flops, a.file, a.line, a.function,
            a.model, a.module, a.step, parent.name, parent.start_ns
        from spans a left join spans parent on a.parent_id = parent.id order by all"""
    assert value(trace, "select count(*) from spans where flops > 0 and module = 'head'") == 9
    for query in (
        spans,
        LINKS,
        "from marks",
        "from counters",
        "select pid, rank, host, name, epoch_ns from processes",
    ):
        assert rows(again, query) == rows(trace, query)
    assert health(again) == {}


def test_coroutines_that_share_a_thread_keep_their_parents_through_an_export():
    async def task(name, seconds):
        with tapeline.span(name):
            await asyncio.sleep(seconds)
            with tapeline.span(f"{name} step"):
                await asyncio.sleep(seconds)

    async def together():
        await asyncio.gather(task("slow", 0.02), task("quick", 0.001))

    with tapeline.profile("run.tape") as recording:
        asyncio.run(together())
    family = """
        select a.name, parent.name, a.self_ns from spans a
        left join spans parent on a.parent_id = parent.id where a.kind = 'user' order by all"""
    found = rows(tapeline.load(recording.trace.export("run.json")), family)
    assert found == rows(recording.trace, family)
    assert [row[:2] for row in found[:2]] == [("quick", None), ("quick step", "quick")]

    edited = json.loads(Path("run.json").read_text())
    edited["traceEvents"] = [e for e in edited["traceEvents"] if e["name"] != "slow step"]
    Path("run.json").write_text(json.dumps(edited))
    assert health(tapeline.load("run.json")) == {"guessed_nesting": 1}


def test_steps_with_holes_keep_their_numbers_through_an_export_and_a_selection():
    stated = {"steps": ["tapeline.step()", 1, [0, 10, 20, 50, 60]], "step_numbers": [4, 5, -1, 9]}
    events = [event("X", f"at {ts}", ts / US, 0.002) for ts in (1, 11, 30, 51)]
    events.append(event("M", "process_name", 0, args=stated))
    Path("trace.json").write_text(json.dumps({"tapeline": {}, "traceEvents": events}))
    trace = tapeline.load(tapeline.load("trace.json").export("again.json"))
    found = rows(trace, "select step, start_ns, dur_ns, warm_up from steps")
    assert found == [(4, 0, 10, False), (5, 10, 10, False), (9, 50, 10, False)]
    assert column(trace, "select step from spans order by id") == [4, 5, None, 9]
    for steps, names in (("5:", ["at 11", "at 51"]), ("-1", ["at 51"])):
        part = tapeline.load(trace.export("part.json", steps=steps, force=True))
        assert column(part, "select name from spans order by id") == names


def test_declared_steps_survive_an_export():
    with tapeline.profile("run.tape") as recording:
        for _ in range(3):
            with tapeline.span("work"):
                pass
            tapeline.step()
    again = tapeline.load(recording.trace.export("run.json"))
    assert column(again, "select step from spans where name = 'work' order by id") == [0, 1, 2]
    steps = "select step, start_ns, dur_ns from steps"
    assert rows(again, steps) == rows(recording.trace, steps)
    assert again.summary().data["steps"]["found_by"] == "tapeline.step()"
