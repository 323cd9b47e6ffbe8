"""Rankings and findings on a device. A cost must be what the same program saves when mended."""

import collections
import functools

import numpy as np
import pytest
from device_support import US, Machine
from export_support import made, span
from hypothesis import given
from hypothesis import strategies as st
from support import MS, perfetto, rows, value

import tapeline
from tapeline.events import NONE, Frame, Label, Process, Samples, Thread, nesting
from tapeline.schema.layout import Origin

Found = collections.namedtuple("Found", "line module cost_ns message")
both_modes = pytest.mark.parametrize("has_calls", [True, False], ids=["cupti", "events"])
SHAPES = {"Input Dims": [[1000, 1000], [1000, 1000]]}


def findings_in(trace):
    found = rows(trace, "select code, line, module, cost_ns, message from findings")
    return {code: Found(*rest) for code, *rest in found}


def model(machine, sizes=(4000, 4000, 4000)):
    with machine.line(20), machine.module("Net_0"):
        for number, us in enumerate(sizes):
            with machine.module(f"Block_{number}"):
                machine.kernel(us, "aten::mm", **SHAPES)


def prepare(machine, us=5000):
    with machine.line(10), machine.span("user_annotation", "tokenize"):
        machine.python(us)


def healthy(machine, _):
    prepare(machine)
    machine.copy(300, "HtoD", "Pinned", blocking=False)
    model(machine)


def planted(faulty, has_calls=True, mended=healthy):
    """The findings, and what a step really saves without the fault."""
    machine = Machine(has_calls).run(faulty)
    return findings_in(machine.trace()), machine.step_ns - Machine().run(mended).step_ns


@both_modes
def test_a_busy_device_has_no_findings(has_calls):
    assert planted(healthy, has_calls)[0] == {}


@both_modes
def test_a_wait_that_starves_nothing_is_no_finding(has_calls):
    def step(machine, _):
        model(machine)
        machine.item()

    assert planted(step, has_calls)[0] == {}


@both_modes
def test_host_sync_costs_the_idle_time_and_not_the_wait(has_calls):
    def step(machine, number):
        healthy(machine, number)
        with machine.line(30):
            machine.item()

    found, saved = planted(step, has_calls)
    assert found["host_sync"].line == 30
    assert found["host_sync"].cost_ns == pytest.approx(saved, rel=0.02)
    assert saved == pytest.approx(5 * MS, rel=0.02)
    assert found["host_sync"].message.startswith("aten::item makes the host wait")
    assert not {"launch_bound", "pageable_copy"} & set(found)


def test_host_sync_saves_no_more_than_the_wait():
    def step(machine, _, waits=True):
        prepare(machine, 20_000)
        model(machine)
        if waits:
            with machine.line(31):
                machine.synchronize()

    found, saved = planted(step, mended=functools.partial(step, waits=False))
    assert (found["host_sync"].line, saved) == (31, pytest.approx(12 * MS, rel=0.02))
    assert found["host_sync"].cost_ns == pytest.approx(saved, rel=0.02)


def test_host_sync_names_the_layer_and_the_other_lines():
    def step(machine, number):
        healthy(machine, number)
        with machine.line(40), machine.module("Net_0"), machine.module("Head_0"):
            machine.item()
        with machine.line(41):
            machine.item()

    found = planted(step)[0]["host_sync"]
    assert found[:2] == (40, "Head_0")
    assert found.message.endswith("The host also waits at train.py:41.")


def test_a_final_synchronize_is_not_blamed_for_earlier_gaps():
    machine = Machine()
    for _ in range(3):
        prepare(machine, 20_000)
        model(machine)
    machine.synchronize()
    assert set(findings_in(machine.trace())) == {"device_idle"}


def test_work_on_the_host_that_outlasts_the_queue_is_no_sync():
    def step(machine, _):
        model(machine)
        with machine.span("cpu_op", "aten::to"):
            machine.python(25_000)

    assert set(planted(step, has_calls=False)[0]) == {"device_idle"}


@both_modes
def test_device_idle_says_what_the_host_was_doing(has_calls):
    def step(machine, _):
        prepare(machine, 20_000)
        machine.copy(300, "HtoD", "Pinned", blocking=False)
        model(machine)

    found, saved = planted(step, has_calls)
    assert set(found) == {"device_idle"}
    assert found["device_idle"].line == 10
    assert found["device_idle"].cost_ns == pytest.approx(saved, rel=0.02)
    assert "the host is in tokenize (7.7" in found["device_idle"].message


@both_modes
def test_launch_bound(has_calls):
    def step(machine, _, kernels=500):
        with machine.line(50), machine.module("Net_0"), machine.module("Cell_0"):
            for _ in range(kernels):
                machine.python(20)
                machine.kernel(2500 // kernels)

    found, saved = planted(step, has_calls, functools.partial(step, kernels=10))
    assert found["launch_bound"][:2] == (50, "Cell_0")
    assert found["launch_bound"].cost_ns == pytest.approx(saved, rel=0.02)
    assert "500 kernels per step, and the typical one takes 5.00 µs" in found["launch_bound"][3]
    assert "device_idle" not in found


def test_small_operators_are_no_finding_while_the_device_is_busy():
    def step(machine, _):
        with machine.line(50):
            for _ in range(300):
                machine.kernel(7)

    assert planted(step)[0] == {}


def test_pageable_copy():
    def step(machine, _):
        prepare(machine)
        with machine.line(11):
            machine.copy(3000, "HtoD", "Pageable")
        model(machine)

    def prefetched(machine, _):
        prepare(machine)
        model(machine)

    found, saved = planted(step, mended=prefetched)
    assert found["pageable_copy"].line == 11
    assert found["pageable_copy"].cost_ns == pytest.approx(saved, rel=0.02)
    assert "pin_memory=True" in found["pageable_copy"].message
    assert "host_sync" not in found


def test_a_large_copy_to_the_host_is_both_a_wait_and_pageable():
    def step(machine, number):
        healthy(machine, number)
        with machine.line(32):
            machine.copy(4000, "DtoH", "Pageable")

    found, saved = planted(step)
    assert found["pageable_copy"][::2] == (32, pytest.approx(4 * MS, rel=0.02))
    assert found["host_sync"][::2] == (32, pytest.approx(saved - 4 * MS, rel=0.02))


@pytest.mark.parametrize(("wait_us", "cost_ms"), [(10_000, None), (30_000, 18)])
def test_data_wait_counts_only_what_the_device_does_not_hide(wait_us, cost_ms):
    def step(machine, _):
        with machine.span("user_annotation", "enumerate(DataLoader)#Iter.__next__"):
            machine.python(wait_us)
        model(machine)

    found = planted(step)[0].get("data_wait")
    assert (found and round(found.cost_ns / MS)) == cost_ms


def test_a_step_that_waits_for_earlier_ones_is_not_slow():
    def step(machine, number):
        model(machine)
        if number % 6 == 5:
            machine.item()

    assert planted(step)[0] == {}


def test_hot_module_goes_by_device_time():
    def step(machine, _):
        with machine.line(20), machine.module("Net_0"):
            for number, us in enumerate([1000, 9000, 1000, 1000]):
                with machine.module(f"Block_{number}"):
                    machine.kernel(us)
                    if number == 3:
                        machine.item()

    assert planted(step)[0]["hot_module"][1:3] == ("Block_1", 8 * MS)


def test_spinning_in_synchronize_is_waiting_and_not_python():
    frames = [
        Frame(0, "train.py", "main", 5, Origin.USER),
        Frame(1, "/lib/torch/cuda/__init__.py", "synchronize", 9, Origin.RUNTIME),
    ]
    times = np.arange(50) * 4 * MS
    trace = made(
        [span(Label("op", "aten::mm"), 0, 10)],
        processes=[Process(0, pid=10, end_ns=200 * MS)],
        threads=[Thread(0, 10, "main")],
        frames=frames,
        samples=Samples.of(50, time_ns=times + 20, weight_ns=4 * MS, running=True, stack=2),
    )
    (line,) = trace.top("line").data
    assert (line["python_ns"], line["wait_ns"]) == (None, 200 * MS - 10)
    assert findings_in(trace) == {}


@pytest.fixture(params=[True, False], ids=["cupti", "events"])
def mixed(request):
    """What is slowest on the host is quickest on the device."""

    def step(machine, _):
        with machine.line(10), machine.span("cpu_op", "aten::add"):
            machine.python(900)
            machine.launch(10)
        with machine.line(5), machine.span("user_annotation", "layers"):
            model(machine, (1000, 3000))

    return Machine(request.param).run(step, 5).trace()


def device_times(trace, by, key):
    return [(row[key], row["device_ns"]) for row in trace.top(by).data if row["device_ns"]]


def test_every_ranking_leads_with_device_time(mixed):
    big, small = 20 * MS, 50 * US
    operators = [("aten::mm", big), ("aten::add", small)]
    assert device_times(mixed, "op", "name") == device_times(mixed, "shape", "name") == operators
    assert device_times(mixed, "line", "line") == [(20, big), (10, small)]
    assert device_times(mixed, "function", "function") == [("step20", big), ("step10", small)]
    modules = [("", big), ("Block_1", 15 * MS), ("Block_0", 5 * MS)]
    assert device_times(mixed, "module", "module") == modules
    assert set(device_times(mixed, "thread", "tid")) == {(7, big + small), (9, big + small)}
    assert {row["line"]: row["device_ns"] for row in mixed.lines().data} == {
        5: None,
        10: small,
        20: big,
    }
    for by in ("op", "shape", "line", "function", "module", "thread"):
        assert mixed.top(by).data[0]["device_ns"] >= big
        assert "device" in str(mixed.top(by)).split("\n")[0]
    assert str(mixed.lines()).split("\n")[1].split()[:2] == ["device", "host"]


def test_totals_include_what_children_and_callees_launched(mixed):
    assert {r["name"]: r["device_total_ns"] for r in mixed.top("op").data}["layers"] == 20 * MS
    assert {r["line"]: r["device_total_ns"] for r in mixed.top("function").data}[5] == 20 * MS


def test_a_rate_is_of_device_time(mixed):
    for by in ("op", "line", "module"):
        assert mixed.top(by).data[0]["flops_per_s"] == pytest.approx(2 * 2e9 / 4e-3)


def test_a_rate_uses_the_outer_operators_time_where_only_that_is_known():
    machine = Machine(has_calls=False)
    with machine.span("cpu_op", "aten::wrapper"):
        machine.launch(2000)
        with machine.span("cpu_op", "aten::mm", **SHAPES):
            pass
    rates = {row["name"]: row["flops_per_s"] for row in machine.trace().top("op").data}
    assert rates["aten::mm"] == pytest.approx(2e9 / 2e-3)


def test_the_summary_tells_that_the_device_sets_the_pace(mixed):
    summary = mixed.summary()
    (device,) = summary.data["devices"]
    assert (device["steps"], device["span_ns"], device["idle_ns"]) == (4, 4010 * US, 0)
    steps = summary.data["steps"]
    assert steps["mean_ns"] == steps["median_ns"] == sum(steps["parts_ns"].values()) == 4010 * US
    assert steps["parts_ns"]["device_lag"] > 3 * MS
    assert sum(summary.data["steps"]["device_parts_ns"].values()) == 4010 * US
    assert summary.data["lines"][0]["device_ns"] == 4 * MS
    assert "A step takes 4.01 ms" in str(summary)
    assert "The device sets the pace" in str(summary)
    assert max(map(len, str(summary).split("\n"))) <= 80


@pytest.mark.parametrize("name", ["out.json", "out.pftrace"])
def test_perfetto_draws_an_arrow_from_each_launch(shared, name):
    trace = tapeline.load(shared / "traces/hta/mi250_minitoy.json")
    (arrows,) = perfetto(
        shared,
        trace.export(name),
        """select a.category as source, b.ts from flow join slice a on a.id = slice_out
        join slice b on b.id = slice_in where b.category in ('kernel', 'gpu_memcpy')""",
    )
    work = rows(trace, "select start_ns from spans where kind in ('kernel', 'memcpy') order by 1")
    assert sorted((arrow["ts"],) for arrow in arrows) == work
    assert {arrow["source"] for arrow in arrows} == {"cuda_runtime"}


def test_an_export_keeps_the_launches_and_the_findings(mixed):
    again = tapeline.load(mixed.export("again.json"))
    assert rows(again, "from flows order by all") == rows(mixed, "from flows order by all")
    assert again.summary().data["devices"] == mixed.summary().data["devices"]


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("hta/v100_ns_resolution.json.gz", {"slow_path"}),
        ("tracelens/mi300_resnet_checkpointing.json.gz", set()),
        ("tracelens/mi300_torch_compile.json", set()),
        ("tracelens/mi210_gpu_only.json.gz", set()),
        ("tracelens/vllm_decode_graph.json.gz", set()),
        ("tracelens/h100_bert_small.json.gz", {"launch_bound"}),
        ("kineto/resnet50_2021_01.json.gz", {"pageable_copy"}),
        ("hta/a100_alexnet.json.gz", {"device_idle"}),
    ],
)
def test_real_traces(shared, name, codes):
    trace = tapeline.load(shared / "traces" / name)
    assert set(findings_in(trace)) == codes
    work = "select sum(dur_ns) from spans where kind in ('kernel', 'memcpy', 'memset')"
    assert sum(row["device_ns"] or 0 for row in trace.top("op").data) == value(trace, work)
    # No GPU of these does two PFLOP/s.
    assert all((row["flops_per_s"] or 0) < 2e15 for row in trace.top("op").data)


stretches = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)))


@given(stretches, stretches)
def test_intervals_intersect_and_subtract_as_sets_do(first, second):
    def intervals(pairs):
        start, length = np.array(pairs, np.int64).reshape(-1, 2).T
        return nesting.Intervals.merged(start, start + length)

    def moments(found):
        return [time for start, end in zip(*found, strict=True) for time in range(start, end)]

    a, b = intervals(first), intervals(second)
    assert moments(a.both(b)) == sorted({*moments(a)} & {*moments(b)})
    assert moments(a.without(b)) == sorted({*moments(a)} - {*moments(b)})


@given(st.lists(st.integers(1, 4), max_size=60))
def test_subtree_sums(distances):
    parent = [max(row - distance, NONE) for row, distance in enumerate(distances)]
    sums = list(distances)
    for row in reversed(range(len(parent))):
        if parent[row] != NONE:
            sums[parent[row]] += sums[row]
    found = nesting.subtree_sums(np.array(distances, np.int64), np.array(parent, np.int32))
    assert found.tolist() == sums


def test_work_that_was_queued_before_the_recording_belongs_to_no_step():
    machine = Machine()
    backlog = {"ph": "X", "cat": "kernel", "name": "earlier", "pid": 0, "tid": 7}
    machine._events += [backlog | {"ts": ms * 1000, "dur": 1000} for ms in range(50)]
    machine.device_free = 50_000
    with machine.span("user_annotation", "ProfilerStep#0"):
        machine.python(10_000)
        machine.kernel(20_000)
    trace = machine.trace()
    steps = trace.summary().data["steps"]
    assert (steps["mean_ns"], sum(steps["device_parts_ns"].values())) == (20 * MS, 20 * MS)
    assert trace.sql("select distinct step from spans where name = 'earlier'").fetchall() == [
        (None,)
    ]
