"""The stand-ins for torch's profilers, on a device."""

import json
import sys

import pytest

import tapeline
from gpu.reading import Run, simulated_only

pytestmark = [simulated_only, pytest.mark.alone]

PROGRAM = """
    from tapeline.compat import autograd, profiler
    from tapeline.compat.autograd import ProfilerState
    x, other = torch.ones(4, device="sim"), torch.ones(4, device="sim:1")

    def work():
        began = time.perf_counter()
        with profiler.record_function("range"):
            rig.work(x, 20)
            rig.work(x, 10)
        return began

    def note(name, prof, began):
        facts[name] = {"elapsed": (time.perf_counter() - began) * 1e6}
        for key, rows in ("quick", prof.key_averages()), ("slow", prof.events().key_averages()):
            facts[name][key] = [
                (r.key, r.device_type.name, r.count, r.self_device_time_total, r.device_time_total)
                for r in rows
            ]
        facts[name]["table"] = prof.key_averages().table("self_cuda_time_total", time_unit="us")
        prof.export_chrome_trace(f"{name}.json")

    def profiled(name, **options):
        with profiler.profile(**options) as prof:
            began = work()
        note(name, prof, began)

    facts["activities"] = sorted(one.name for one in profiler.supported_activities())
    profiled("events")
    profiled("cpu", activities=[profiler.ProfilerActivity.CPU])
    with tapeline.profile("outer.tape"):
        rig.work(x, 1)
        profiled("shared events")
        rig.work(x, 1)

    for state in (ProfilerState.CUDA, ProfilerState.KINETO_GPU_FALLBACK):
        autograd._enable_profiler(state)
        kind, began = autograd.profiler_type().name, work()
        rig.work(other, 1)
        (events,) = autograd._disable_profiler()
        ranges, opened = [], []
        for event in events:
            if event.kind() == "push":
                opened.append(event)
            elif event.kind() == "pop":
                push = opened.pop()
                ranges.append((push.name(), push.device(), push.cuda_elapsed_us(event)))
        marks = [event for event in events if event.kind() == "mark"]
        facts[state.name] = {
            "kind": kind,
            "ranges": ranges,
            "marks": [(mark.name(), mark.device()) for mark in marks],
            "elapsed": (time.perf_counter() - began) * 1e6,
        }
        if state is ProfilerState.CUDA:
            facts["since_start"] = marks[2].cuda_elapsed_us(events[-2])
            try:
                marks[1].cuda_elapsed_us(events[-2])
            except RuntimeError as error:
                facts["two_devices"] = str(error)

    autograd._enable_profiler(ProfilerState.NVTX)
    autograd._push_range("pushed")
    torch.zeros(())
    autograd._pop_range()
    facts["nvtx_lists"] = autograd._disable_profiler()
    with autograd.emit_nvtx(record_shapes=True):
        torch.ones(2, 3).exp()
    torch.ones(1).sin()

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    properties = {"name": "Stand-in", "total_memory": 1, "major": 9, "minor": 0}
    properties = type("Properties", (), {**properties, "multi_processor_count": 2})
    torch.cuda.get_device_properties = lambda number: properties
    torch.cuda.init()
    profiled("cupti")
    with tapeline.profile("outer cupti.tape", gpu="cupti"):
        profiled("shared cupti")
        rig.work(x, 1)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    launcher = (sys.executable, "-W", "error:The profile")
    return Run(tmp_path_factory.mktemp("compat"), PROGRAM, "cupti", "nvtx", launcher=launcher)


@pytest.mark.parametrize("name", ["events", "shared events", "cupti", "shared cupti"])
def test_device_columns_hold_the_planted_time(run, name):
    found = run.facts[name]
    quick, slow = ({row[0]: row[1:] for row in found[key]} for key in ("quick", "slow"))
    assert quick == {key: pytest.approx(row, abs=0.01) for key, row in slow.items()}
    _, count, own, total = quick["rig::work"]
    assert (count, own) == (2, total)
    assert 29_900 <= own <= found["elapsed"]
    assert quick["range"][2:] == [0, own]
    device, kernels = ("CUDA", ["CUDA"]) if "cupti" in name else ("SIM", [])
    assert [row[1] for row in found["quick"] if row[1] != "CPU"] == kernels
    assert found["table"].endswith(f"Self {device} time total: {own:.3f}us\n")


def test_the_cpu_activity_alone_has_no_device_columns(run):
    assert run.facts["activities"] in (["CPU", "PrivateUse1"], ["CPU", "SIM"])
    assert "rig::work" in run.facts["cpu"]["table"]
    assert "SIM" not in run.facts["cpu"]["table"]


def test_the_recording_around_a_profile_keeps_all_device_work(run):
    for name, count in (("outer.tape", 4), ("outer cupti.tape", 3)):
        recorded = run.read(name)
        assert [work.launcher.name for work in recorded.work] == ["rig::work"] * count


@pytest.mark.parametrize(("name", "launcher"), [("cupti", "cuda_runtime"), ("events", "cpu_op")])
def test_exported_kernels_lead_to_their_launches(run, name, launcher):
    path = run.folder / f"{name}.json"
    document = json.loads(path.read_text())
    events = [event for event in document["traceEvents"] if event["ph"] == "X"]
    kernels = [event for event in events if event["cat"] == "kernel"]
    assert len(kernels) == 2
    for kernel in kernels:
        args = kernel["args"]
        assert (kernel["pid"], kernel["tid"]) == (args["device"], args["stream"])
        same = {
            key: [e for e in events if e["args"].get(key) == args[key] and e is not kernel]
            for key in ("correlation", "External id")
        }
        assert [event["cat"] for event in same["correlation"]] == [launcher]
        assert same["External id"][0]["name"] == "rig::work"
    assert len(document["deviceProperties"]) == (name == "cupti")
    assert tapeline.load(path).sql("select count(*) from flows").fetchall() == [(2,)]


@pytest.mark.parametrize(("state", "kind"), [("CUDA", "LEGACY"), ("KINETO_GPU_FALLBACK", "KINETO")])
def test_low_level_events_have_device_times(run, state, kind):
    found = run.facts[state]
    starts = [["__cuda_start_event", device] for device in (0, 1)] * (state == "CUDA")
    assert found["kind"] == kind
    assert found["marks"] == [["__start_profile", -1], *starts, ["__stop_profile", -1]]
    planted = [("rig::work", 0, 20), ("rig::work", 0, 10), ("range", 0, 30), ("rig::work", 1, 1)]
    for (*place, us), (*expected, ms) in zip(found["ranges"], planted, strict=True):
        assert place == expected
        assert 990 * ms <= us <= found["elapsed"]


def test_device_time_is_within_one_device(run):
    assert run.facts["since_start"] >= 990
    assert "on two devices, 0 and 1" in run.facts["two_devices"]


def test_nvtx_gets_ranges_and_returns_no_lists(run):
    log = (run.folder / "nvtx.log").read_text()
    assert run.facts["nvtx_lists"] == []
    assert all(text in log for text in ("pushed", "aten::zeros", "aten::exp", "sizes = [[2, 3]]"))
    assert "aten::sin" not in log
