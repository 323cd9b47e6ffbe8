"""What only a real GPU can show. torch's own profiler and allocator are the truth."""

import numpy as np
import pytest

from gpu.reading import Run, real_only

pytestmark = real_only

PROGRAM = """
    import triton, triton.language as tl

    @triton.jit
    def double(pointer):
        offsets = tl.arange(0, 128)
        tl.store(pointer + offsets, 2 * tl.load(pointer + offsets))

    with tapeline.profile("host.tape"):
        torch.ones(2).exp()
    facts["initialized_by_recording"] = torch.cuda.is_initialized()

    with tapeline.profile("lazy.tape"):
        x = torch.ones(128, device="cuda")  # first

    layer = torch.nn.TransformerEncoderLayer(1024, 8, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).cuda()
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(16, 512, 1024)

    def train():
        for _ in range(10):
            optimizer.zero_grad()
            model(batch.cuda()).square().mean().backward()
            optimizer.step()
        torch.cuda.synchronize()

    train(), train(), double[(1,)](x)
    torch.cuda.reset_peak_memory_stats()
    with tapeline.profile("train.tape", gpu="cupti"):
        train()
    facts["memory"] = torch.cuda.memory_stats()

    for mode in ("cupti", "events"):
        with tapeline.profile(f"graph-{mode}.tape", gpu=mode):
            x.fill_(1)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                x.add_(1).mul_(2)
            graph.replay()  # replay
            double[(1,)](x)  # triton
            facts[mode] = x[0].item()  # item
            try:
                torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                pass

    # Last, because torch never gives CUPTI back.
    with tapeline.profile("shared.tape"):
        with torch.profiler.profile() as theirs:
            train()
    theirs.export_chrome_trace("theirs.json")
    events = json.load(open("theirs.json"))["traceEvents"]
    facts["theirs"] = [[one["name"], one["dur"]] for one in events if one.get("cat") == "kernel"]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("hardware"), PROGRAM)


def test_recording_leaves_it_to_the_program_to_start_cuda(run):
    assert not run.facts["initialized_by_recording"]
    assert [span.kind for span in run.read("lazy.tape").at(run.line("first"))] == ["kernel"]


def test_kernels_equal_those_of_torchs_profiler(run):
    tape = run.read("train.tape")
    ours = [span for span in tape.work if span.kind == "kernel"]
    assert tape.health == {}
    assert len(ours) == len(run.facts["theirs"]) > 0
    theirs_ms = sum(us for _, us in run.facts["theirs"]) / 1000
    assert sum(span.ms for span in ours) == pytest.approx(theirs_ms, rel=0.02)
    assert {span.phase for span in ours} >= {"forward", "backward", "optimizer"}
    assert len(tape.named("Memcpy HtoD (Pageable -> Device)")) == 10


def test_events_take_over_while_torchs_profiler_runs(run):
    tape = run.read("shared.tape")
    assert list(tape.health) == ["events_fallback"]
    assert (
        sum(span.ms for span in tape.work) > 0.95 * sum(us for _, us in run.facts["theirs"]) / 1000
    )


def test_graphs_and_triton_land_on_their_lines(run):
    by_kernel, by_event = run.read("graph-cupti.tape"), run.read("graph-events.tape")
    assert run.facts["cupti"] == run.facts["events"] == 8
    assert [span.launcher.name for span in by_kernel.at(run.line("replay"))] == [
        "cudaGraphLaunch"
    ] * 2
    assert [span.name for span in by_kernel.at(run.line("triton"))] == ["double"]
    assert run.line("item") in [span.line for span in by_kernel.named("cudaStreamSynchronize")]
    assert [span.name for span in by_event.at(run.line("replay"))] == ["CUDA graph"]


def test_memory_equals_the_allocators_own_figures(run):
    tape = run.read("train.tape")
    blocks, freed = tape.events.allocations, tape.events.outcomes.free_ns
    on_gpu = blocks.device == tape.events.devices.index("cuda:0")
    is_freed = on_gpu & (freed >= 0)
    times = np.append(freed[is_freed], blocks.alloc_ns[on_gpu])
    changes = np.append(-blocks.bytes[is_freed], blocks.bytes[on_gpu])
    peak = changes[times.argsort(kind="stable")].cumsum().max()
    assert peak == run.facts["memory"]["requested_bytes.all.peak"]
    reserved = tape.points("cuda:0 reserved bytes")[-1].value
    assert reserved == run.facts["memory"]["reserved_bytes.all.current"]
    (failed,) = run.read("graph-cupti.tape").points("out of memory")
    assert failed.args["bytes"] == 1 << 42
