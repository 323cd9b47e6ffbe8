"""CUPTI and the caching allocator, through their stand-ins, and against NVIDIA's own files."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from support import MIB, MS, cli, cli_json, execute, refusal, rows

import tapeline
from gpu import build
from gpu.reading import Run, simulated_only

pytestmark = simulated_only

PROGRAM = """
    import ctypes
    cupti = lambda name: rig.setting(f"cupti_{name}")
    x = torch.ones(4, device="sim")

    with tapeline.profile("lazy.tape"):
        x.exp()
        facts["started_early"] = [torch.cuda.is_initialized(), cupti("is_subscribed").value]
        torch.cuda.init()
        x.sin()
    facts["calls_before_init"] = cupti("calls_before_init").value
    facts["left"] = [cupti("is_subscribed").value, cupti("finalized").value]

    with tapeline.profile("kinds.tape", gpu="cupti"):
        rig.work(x, 1)  # kernel
        rig.launch(2, "triton_poi_fused_0")  # triton
        rig.launch(3, "graph")  # graph
        torch.ones(100).to("sim:1")  # upload
        x.zero_()  # fill
        rig.work(x, 200)
        x[0].item()  # item

    with tapeline.profile("wrap.tape", gpu="cupti"):
        for work in (lambda: x.exp(), lambda: time.sleep(1.1) or x.sin()):
            rig.setting("cupti_correlation", ctypes.c_uint32).value = 2**32 - 5
            work()

    with tapeline.profile("losses.tape", gpu="cupti"):
        cupti("drops_next").value = 3
        for _ in range(200):
            rig.work(x, 0.01)
        rig.launch(1, "unseen")

    with tapeline.profile("ring.tape", gpu="cupti", ring="1MB"):
        for _ in range(12_000):
            rig.work(x, 0)
            if _ % 1000 == 0:
                ctypes.CDLL(None).cuptiActivityFlushAll(0)

    with tapeline.profile("history.tape", gpu="cupti", ring="1MB"):
        for step in range(1500):
            for _ in range(8):
                rig.work(x, 0)
            time.sleep(0.3 * (step in (20, 21)))
            ctypes.CDLL(None).cuptiActivityFlushAll(0)
            tapeline.step()

    with tapeline.profile("steps.tape", gpu="cupti", steps="2:4"):
        for step in range(6):
            rig.work(x, 1)
            tapeline.step()

    with tapeline.profile("every.tape", gpu="cupti", every=5):
        for step in range(20):
            held = torch.empty(1 << 20, dtype=torch.uint8, device="sim")
            rig.work(x, 1)
            tapeline.step()
        del held

    with tapeline.profile("fork.tape", gpu="cupti"):
        if not os.fork():
            tapeline.stop()
            os._exit(0)
        facts["child"] = os.wait()[1]
        x.exp()

    with tapeline.profile("shared.tape"):
        x.exp()
        with torch.autograd.profiler.profile():
            facts["held_from_torch"] = cupti("is_subscribed").value

    cupti("is_taken").value = 1
    with tapeline.profile("taken.tape"):
        x.exp()
    try:
        tapeline.start(gpu="cupti")
    except tapeline.Error as error:
        facts["refusal"] = str(error)
    cupti("is_taken").value = 0

    cupti("ticks_per_ns").value = 3
    with tapeline.profile("clock.tape"):
        x.exp()
    cupti("ticks_per_ns").value = 1

    os.environ["TEARDOWN_CUPTI"] = "1"
    with tapeline.profile(gpu="cupti"):
        pass
    facts["finalized_on_request"] = cupti("finalized").value
    del os.environ["TEARDOWN_CUPTI"]

    model = torch.nn.Linear(1024, 256, bias=False).to("sim")
    with tapeline.profile("memory.tape", gpu="cupti"):
        host = torch.empty(40 << 20, dtype=torch.uint8)
        kept = torch.empty(5 << 20, dtype=torch.uint8, device="sim")  # kept
        torch.empty(8 << 20, dtype=torch.uint8, device="sim")  # brief
        other = torch.empty(3 << 20, dtype=torch.uint8, device="sim:1")
        try:
            torch.empty(80 << 30, dtype=torch.uint8, device="sim")  # too much
        except torch.OutOfMemoryError:
            facts["reserved"] = ctypes.CDLL(None).allocator_reserved(0)

    tapeline.start("killed.tape", gpu="cupti")
    rig.work(x, 1)
    time.sleep(2.5)
    save_facts()
    threading.Timer(0.2, os.kill, (os.getpid(), 9)).start()
    rig.work(x, 60_000)
    rig.synchronize()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("cupti"), PROGRAM, "cupti", status=-9)


@pytest.fixture(scope="module")
def kinds(run):
    return run.read("kinds.tape")


def test_launches_are_kept_beside_a_process_that_used_kineto(run, torch):
    launches = """
        select launcher.name, work.name from flows
            join spans as launcher on launcher.id = from_id join spans as work on work.id = to_id
        where flows.kind = 'launch' order by all"""
    shutil.copytree(run.folder / "kinds.tape", "mixed.tape")
    alone = rows(tapeline.load("mixed.tape"), launches)
    program = "import torch; torch.ones(2).erf()"
    cli("run", "-q", "--append", "--engine=kineto", "-o", "mixed.tape", "-c", program)
    mixed = tapeline.load("mixed.tape")
    assert rows(mixed, "select count(*) from spans where name = 'aten::erf'") == [(1,)]
    assert rows(mixed, launches) == alone != []


def kernels(tape):
    return [span.name for span in tape.work if span.device.startswith("cuda")]


def test_cupti_starts_when_the_program_starts_cuda_and_not_before(run):
    assert run.facts["started_early"] == [False, 0]
    assert run.facts["calls_before_init"] == 0
    assert kernels(run.read("lazy.tape")) == ["sim_sin"]
    assert run.done.stdout == ""


def test_stopping_frees_cupti_and_finalizes_only_on_request(run):
    assert run.facts["left"] == [0, 0]
    assert run.facts["finalized_on_request"] > 0


def test_a_kernel_has_its_name_place_and_launch(run, kinds):
    (kernel,) = kinds.at(run.line("kernel"))
    assert (kernel.name, kernel.device, kernel.stream) == ("void spin<float>(float*)", "cuda:0", 7)
    assert kernel.args == {"grid": [4, 1, 1], "block": [128, 1, 1]}
    (call,) = [span for span in kinds.spans if span.parent is kernel.launcher]
    assert (call.kind, call.name, call.start_ns) == (
        "runtime",
        "cudaLaunchKernel",
        kernel.queued_ns,
    )
    assert not kinds.named("cudaGetDevice") + kinds.named("cuLaunchKernel")


@pytest.mark.parametrize(
    ("marker", "call", "times"),
    [("triton", "cuLaunchKernelEx", [2]), ("graph", "cudaGraphLaunch", [1, 1, 1])],
)
def test_work_outside_any_operator_flows_from_its_call(run, marker, call, times):
    trace = tapeline.load(run.folder / "kinds.tape")
    launched = f"""select work.dur_ns / 1e6, work.line = host.line, host.file like '%.py'
        from flows join spans work on work.id = to_id join spans host on host.id = from_id
        where host.name = '{call}'"""
    assert trace.sql(launched).fetchall() == [(ms, True, True) for ms in times]


def test_copies_and_fills_are_named_as_torch_names_them(run, kinds):
    (upload,), (fill,) = kinds.at(run.line("upload")), kinds.at(run.line("fill"))
    assert (upload.kind, upload.name) == ("memcpy", "Memcpy HtoD (Pageable -> Device)")
    assert (upload.device, upload.args, upload.launcher.name) == (
        "cuda:1",
        {"bytes": 400},
        "aten::_copy_from",
    )
    assert (fill.kind, fill.name) == ("memset", "Memset (Device)")


def test_a_call_that_blocks_the_host_is_a_span(run, kinds):
    (copy,) = kinds.at(run.line("item"))
    assert copy.name == "Memcpy DtoH (Device -> Pageable)"
    wait = kinds.named("cudaStreamSynchronize")[-1]
    assert wait.line == run.line("item")
    assert wait.start_ns < copy.start_ns < wait.end_ns + MS / 10


def test_a_correlation_id_that_comes_round_again_finds_its_own_launch(run):
    assert [span.launcher.name for span in run.read("wrap.tape").work] == ["aten::exp", "aten::sin"]


def test_dropped_records_and_unseen_launches_are_counted(run):
    tape = run.read("losses.tape")
    assert len(tape.work) == 200 - 3 + 1
    assert tape.work == sorted(tape.work, key=lambda span: span.start_ns)
    counts = {code: row.count for code, row in tape.health.items()}
    assert counts == {"device_records_dropped": 3, "no_launch": 1}


def test_a_ring_keeps_the_latest_work_with_its_names(run):
    tape = run.read("ring.tape")
    assert 0 < len(tape.work) < 12_000
    assert set(kernels(tape)) == {"void spin<float>(float*)"}
    assert tape.work[-1].launcher is tape.named("rig::work")[-1]


def test_a_slow_step_that_a_ring_keeps_has_its_work_once_and_with_its_launches(run):
    tape = run.read("history.tape")
    assert len({span.start_ns for span in tape.work}) == len(tape.work) < 12_000
    query = """select step, count(*), count(distinct from_id) from spans join flows on id = to_id
        where spans.kind = 'kernel' and step in (20, 21) group by all order by all"""
    assert tapeline.load(run.folder / "history.tape").sql(query).fetchall() == [
        (20, 8, 8),
        (21, 8, 8),
    ]


def test_only_steps_in_full_have_kernels_and_blocks(run):
    assert [span.launcher.name for span in run.read("every.tape").work] == ["rig::work"] * 5
    blocks = f"select free_ns is not null from allocations where bytes = {MIB} and alloc_ns > 0"
    assert rows(tapeline.load(run.folder / "every.tape"), blocks) == [(True,)] * 5


def test_only_the_chosen_steps_have_kernels(run):
    assert [span.launcher.name for span in run.read("steps.tape").work] == ["rig::work"] * 2


def test_a_forked_child_leaves_cupti_alone(run):
    assert run.facts["child"] == 0
    assert kernels(run.read("fork.tape")) == ["sim_exp"]


def test_cupti_is_handed_to_the_programs_own_profiler(run):
    tape = run.read("shared.tape")
    assert run.facts["held_from_torch"] == 0
    assert kernels(tape) == ["sim_exp"]
    assert "started torch.profiler" in tape.health["events_fallback"].message


def test_when_cupti_is_taken_auto_falls_back_and_asking_for_it_fails(run):
    tape = run.read("taken.tape")
    assert "another tool has CUPTI" in tape.health["events_fallback"].message
    assert [span.name for span in tape.work] == ["aten::exp"]
    assert "another tool has CUPTI" in run.facts["refusal"]


def test_cupti_is_not_used_on_another_tools_clock(run):
    tape = run.read("clock.tape")
    assert "changed CUPTI's clock" in tape.health["events_fallback"].message
    assert kernels(tape) == []


def test_a_kill_keeps_what_was_flushed_and_shows_the_wait(run):
    tape = run.read("killed.tape")
    assert [span.ms for span in tape.work] == [1]
    assert "cudaStreamSynchronize" in cli("where", run.folder / "killed.tape").stdout


def test_watch_has_the_devices_time_and_memory(run):
    for name in ("kinds", "steps"):
        trace = tapeline.load(run.folder / f"{name}.tape")
        lines = trace.watch().data["stretch"]["lines"]
        assert lines[0]["device_ns"] > 0
        assert lines == trace.summary().data["lines"]
    assert "of tensors on cuda:0" in cli("watch", run.folder / "memory.tape", "--once").stdout


def test_memory_shows_the_device_with_what_it_reserved(run):
    found = cli_json("memory", run.folder / "memory.tape")
    peak = found["peak"]
    assert (peak["device"], peak["resident_bytes"]) == ("cuda:0", None)
    assert peak["bytes"] == 14 * MIB + 16  # with the weights and x, which were there before
    assert peak["reserved_bytes"] == run.facts["reserved"]
    lines = {row["line"]: row["bytes"] for row in peak["by_line"]}
    assert (lines[run.line("kept")], lines[run.line("brief")]) == (5 * MIB, 8 * MIB)
    assert {"role": "parameter", "bytes": MIB} in peak["by_role"]
    assert found["end"]["bytes"] == 6 * MIB + 16
    assert [one["device"] for one in found["devices"]] == ["cpu", "cuda:0", "cuda:1"]

    trace = tapeline.load(run.folder / "memory.tape")
    assert trace.memory(device="CUDA:1").data["peak"]["bytes"] == 3 * MIB
    assert trace.memory(device="cpu").data["peak"]["bytes"] == 40 * MIB
    assert "Choose from cpu, cuda:0" in refusal("memory", trace.path, "--device", "tpu")


def test_memory_names_the_request_that_failed(run):
    answer = tapeline.load(run.folder / "memory.tape").memory()
    (failed,) = answer.data["out_of_memory"]
    assert (failed["bytes"], failed["free_bytes"]) == (80 << 30, 12345)
    assert (failed["line"], failed["allocated_bytes"]) == (run.line("too much"), 6 * MIB + 16)
    assert f"program.py:{run.line('too much')} asked for" in str(answer)


@pytest.mark.parametrize("library", ["libcupti.so.12", "libcupti.so.13"])
def test_the_declarations_agree_with_nvidias_headers(library):
    headers = build.nvidia(f"lib/{library}") / "include"
    text = (headers / "cupti_activity.h").read_text()
    types = {"KERNEL": "Kernel", "MEMCPY": "Memcpy", "PEER": "MemcpyPtoP", "MEMSET": "Memset"}
    newest = [
        f"-D{macro}=CUpti_Activity{name}"
        + str(max(map(int, re.findall(rf"}} CUpti_Activity{name}(\d+);", text))))
        for macro, name in types.items()
    ]
    folders = [
        headers,
        build.nvidia("include/cuda.h") / "include",
        build.HERE.parents[1] / "native",
    ]
    includes = [f"-I{folder}" for folder in folders]
    execute("c++", "-std=c++20", "-fsyntax-only", *newest, *includes, build.HERE / "layouts.cpp")


def test_the_real_cupti_without_a_driver_is_never_called(script):
    real = build.nvidia("lib/libcupti.so.13") / "lib" / "libcupti.so.13"
    program = script(f"""
        import ctypes, torch, tapeline
        ctypes.CDLL({str(real)!r})
        torch.version.cuda, torch.cuda._initialized = "13.0", True
        torch._C._cuda_getDeviceCount = lambda: 0
        with tapeline.profile("run.tape", memory=False):
            torch.ones(2).exp()
    """)
    execute(sys.executable, program)
    trace = tapeline.load(Path("run.tape"))
    ((code, message),) = trace.sql("select code, message from health").fetchall()
    assert (code, "no NVIDIA driver" in message) == ("events_fallback", True)
    assert trace.sql("from spans where name = 'aten::exp'").fetchall()
